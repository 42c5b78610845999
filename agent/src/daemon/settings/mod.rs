//! The agent's settings. Each is a flag, and a key of the same name in the configuration file.

mod file;

use std::net::SocketAddr;
use std::path::PathBuf;

use runlag_api::DEFAULT_SOCKET;
use runlag_host::tier::Tier;

pub use self::file::Layered;
use super::api::ApiSettings;
use super::tls::TlsSettings;
use crate::services::blame::BlameSettings;
use crate::services::events::RecorderSettings;
use crate::services::incidents::IncidentSettings;
use crate::services::metrics::MetricsSettings;
use crate::services::pods::KubeSettings;
use crate::services::reports::ReportSettings;
use crate::services::tracer::TraceSettings;
use crate::support::values;

#[derive(clap::Args, Debug)]
pub struct Settings {
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:17865")]
    #[arg(value_parser = values::address)]
    pub listen: SocketAddr,

    #[command(flatten)]
    pub tls: TlsSettings,

    #[command(flatten)]
    pub api: ApiSettings,

    /// The Unix socket that live commands connect to
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// Give up every privilege beyond this tier, once started [default: keep all]
    #[arg(long, value_name = "TIER")]
    pub tier: Option<Tier>,

    #[command(flatten)]
    pub incidents: IncidentSettings,

    #[command(flatten)]
    pub blame: BlameSettings,

    #[command(flatten)]
    pub reports: ReportSettings,

    #[command(flatten)]
    pub metrics: MetricsSettings,

    #[command(flatten)]
    pub kubernetes: KubeSettings,

    #[command(flatten)]
    pub recorder: RecorderSettings,

    #[command(flatten)]
    pub trace: TraceSettings,

    /// The least severe messages to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = values::log_level)]
    pub log_level: log::LevelFilter,
}

impl Settings {
    pub fn capture(&self) -> runlag_capture::Settings {
        let level = self.metrics.cgroup_level;
        runlag_capture::Settings {
            group_of: Some(std::sync::Arc::new(move |path| level.group(path))),
            incident_ns: Some(self.incidents.incident_threshold.as_nanos() as u64),
            skips_stack_copies: !self.incidents.copy_stacks || self.incidents.sample_rate == 0,
            bounds: self.metrics.buckets.0.clone(),
            cgroup_bounds: self.metrics.cgroup_buckets.0.clone(),
            recorder_bytes: self.recorder.recorder_memory,
            max_tasks: self.recorder.max_tasks,
            max_cgroups: self.recorder.max_cgroups,
            skips_softirqs: !self.recorder.softirq_hooks,
        }
    }
}
