//! The agent's settings. Each is a flag, and a key of the same name in the configuration file.

mod file;
pub mod values;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use runlag_capture::{MAX_BOUNDS, MAX_CGROUP_BOUNDS};

pub use file::Layered;
pub use values::Bounds;

use crate::incidents::DEFAULT_STATE_DIR;
use crate::live::DEFAULT_SOCKET;
use crate::metrics::CgroupLevel;

const BUCKETS: &str = "1us,2us,5us,10us,20us,50us,100us,200us,500us,\
                       1ms,2ms,5ms,10ms,20ms,50ms,100ms,200ms,500ms,1s,2s,5s,10s";

#[derive(clap::Args, Debug)]
pub struct Settings {
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:17865")]
    #[arg(value_parser = values::address)]
    pub listen: SocketAddr,

    #[command(flatten)]
    pub tls: crate::daemon::TlsSettings,

    /// The Unix socket that live commands connect to
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// Give up every privilege beyond this tier, once started [default: keep all]
    #[arg(long, value_name = "TIER")]
    pub tier: Option<crate::tier::Tier>,

    /// Where incidents and each cgroup's history are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,

    /// A delay this long becomes an incident
    #[arg(long, value_name = "DUR", default_value = "50ms", value_parser = values::threshold)]
    pub incident_threshold: Duration,

    /// The most that the state directory holds; a quarter is for the history
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = values::store_size)]
    pub store_size: u64,

    /// How long incidents are kept; the history is kept for a day at most
    #[arg(long, value_name = "DUR", default_value = "7d", value_parser = humantime::parse_duration)]
    pub store_age: Duration,

    /// Stack samples per second on each CPU, to name blockers' functions; 0 for none
    #[arg(long, value_name = "HZ", default_value_t = 49, value_parser = value_parser!(u32).range(..=1000))]
    pub sample_rate: u32,

    /// The most series to export; the least delayed cgroups share cgroup="other"
    #[arg(long, value_name = "N", default_value_t = 2500)]
    #[arg(value_parser = value_parser!(u32).range(400..=1_000_000))]
    pub max_series: u32,

    /// Upper bounds of the host-wide histograms' buckets
    #[arg(long, value_name = "DUR,...", default_value = BUCKETS)]
    #[arg(value_parser = Bounds::parse::<MAX_BOUNDS>)]
    pub buckets: Bounds,

    /// Upper bounds of each cgroup's buckets, or "none" to keep only its counters
    #[arg(long, value_name = "DUR,...", default_value = "100us,500us,2ms,10ms,50ms,200ms,1s")]
    #[arg(value_parser = Bounds::parse::<MAX_CGROUP_BOUNDS>)]
    pub cgroup_buckets: Bounds,

    /// What counts as one cgroup in the metrics
    #[arg(long, value_name = "LEVEL", default_value = "workload")]
    pub cgroup_level: CgroupLevel,

    /// Give series only to cgroups that match, such as '/kubepods*'; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub cgroup_include: Vec<String>,

    /// Give no series to cgroups that match; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub cgroup_exclude: Vec<String>,

    #[command(flatten)]
    pub kubernetes: crate::pods::KubeSettings,

    /// Memory for all the flight recorder's rings [default: 4MiB per CPU, at most 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub recorder_memory: Option<u64>,

    /// Threads to make room for [default: 4096 per CPU, from 32768 to 262144]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(16..=1 << 22))]
    pub max_tasks: Option<u32>,

    /// Cgroups with running tasks to make room for [default: 4095]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub max_cgroups: Option<u32>,

    #[command(flatten)]
    pub trace: crate::hwtrace::TraceSettings,

    /// The least severe messages to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = values::log_level)]
    pub log_level: log::LevelFilter,
}

impl Settings {
    pub fn capture(&self) -> runlag_capture::Settings {
        let level = self.cgroup_level;
        runlag_capture::Settings {
            group_of: Some(std::sync::Arc::new(move |path| level.group(path))),
            incident_ns: Some(self.incident_threshold.as_nanos() as u64),
            bounds: self.buckets.0.clone(),
            cgroup_bounds: self.cgroup_buckets.0.clone(),
            recorder_bytes: self.recorder_memory,
            max_tasks: self.max_tasks,
            max_cgroups: self.max_cgroups,
        }
    }
}
