//! The flags of hardware trace, which the agent and the commands share.

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use runlag_api::Selection;
use runlag_api::hardware_trace::{Hardware, TraceRequest};
use runlag_pmu::Spec;
use runlag_sched::NumberList;

use crate::support::values;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Trace only while a command such as `tail --calls` asks for it
    #[default]
    Off,
    /// Trace in short windows within the CPU budget, and keep recent trace of each CPU that has had an incident
    Sample,
    /// Trace and decode continuously
    Stream,
    /// Keep the latest trace in ring buffers, and decode it when an incident happens
    Snapshot,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// How to trace.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Eq)]
pub struct HardwareArgs {
    /// The trace event in perf's syntax, such as intel_pt/cyc=1/u or cs_etm/@tmc_etr0/u; give one
    /// of each for a mixed fleet [default: user code, with the default terms]
    #[arg(long, value_name = "EVENT")]
    pub hw_trace_event: Vec<Spec>,
    /// Trace only these addresses, in perf's syntax, such as 'filter serve @ /usr/bin/api'
    #[arg(long, value_name = "FILTER")]
    pub hw_trace_filter: Option<String>,
    /// The size of each trace ring buffer [default: 4MiB; 1MiB for sample mode's windows]
    #[arg(long, value_name = "SIZE", value_parser = buffer_size)]
    pub hw_trace_buffer: Option<u64>,
}

impl From<HardwareArgs> for Hardware {
    fn from(args: HardwareArgs) -> Self {
        Self {
            events: args.hw_trace_event,
            filter: args.hw_trace_filter,
            buffer_bytes: args.hw_trace_buffer,
        }
    }
}

/// What to trace, and how.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    #[command(flatten)]
    pub hardware: HardwareArgs,
    /// Trace only these processes
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub hw_trace_pid: Vec<u32>,
    /// Trace only this cgroup and those below it
    #[arg(long, value_name = "PATH")]
    pub hw_trace_cgroup: Option<OsString>,
    /// Trace only these CPUs, such as 0,4-7
    #[arg(long, value_name = "LIST")]
    pub hw_trace_cpu: Option<NumberList>,
}

impl Target {
    /// A request for no function's calls.
    pub fn request(&self) -> TraceRequest {
        let selection = Selection {
            pid: self.hw_trace_pid.clone(),
            cgroup: Vec::from_iter(self.hw_trace_cgroup.clone()),
            cpu: self.hw_trace_cpu.clone(),
            ..Selection::default()
        };
        TraceRequest {
            selection,
            hardware: self.hardware.clone().into(),
            ..TraceRequest::default()
        }
    }
}

#[derive(clap::Args, Debug)]
pub struct TraceSettings {
    /// When to use Intel PT or CoreSight
    #[arg(long, value_name = "MODE", default_value = "off")]
    pub hw_trace: Mode,
    #[command(flatten)]
    pub target: Target,
    /// Export the durations of functions that match, such as 'api::*' or 'malloc@libc*'; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub hw_trace_function: Vec<String>,
    /// The CPU budget of tracing, in percent of one core; in sample mode it covers the whole agent [default: 1 in sample mode, otherwise 100]
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    pub hw_trace_budget: Option<f64>,
    /// How long sample mode traces at a time; it cannot time a longer call
    #[arg(long, value_name = "DUR", default_value = "50ms", value_parser = window)]
    pub hw_trace_window: Duration,
}

fn buffer_size(text: &str) -> Result<u64, String> {
    let size = Some(values::size(text)?).filter(|size| (64 << 10..=256 << 20).contains(size));
    size.ok_or_else(|| "expected a size from 64KiB to 256MiB".into())
}

fn percent(text: &str) -> Result<f64, String> {
    let percent = text.trim_end_matches('%').trim().parse().ok();
    let percent = percent.filter(|percent| (0.1..=6400.0).contains(percent));
    percent.ok_or_else(|| "expected a percentage from 0.1 to 6400".into())
}

fn window(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(10);
    let window = humantime::parse_duration(text).ok().filter(|window| allowed.contains(window));
    window.ok_or_else(|| "expected a duration from 1ms to 10s".into())
}
