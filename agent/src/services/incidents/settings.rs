//! Which delays become incidents, and where they are kept.

use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use runlag_incident::DEFAULT_STATE_DIR;

use crate::support::values;

#[derive(clap::Args, Debug)]
pub struct IncidentSettings {
    /// Where incidents and each cgroup's history are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,

    /// A scheduling delay at least this long becomes an incident
    #[arg(long, value_name = "DUR", default_value = "50ms", value_parser = values::threshold)]
    pub incident_threshold: Duration,

    /// The size limit of the state directory: half for incidents, and half for the histories
    #[arg(long, value_name = "SIZE", default_value = "384MiB", value_parser = values::store_size)]
    pub store_size: u64,

    /// How long incidents and each hour's blame are kept; each minute's history lasts a day at most
    #[arg(long, value_name = "DUR", default_value = "7d", value_parser = humantime::parse_duration)]
    pub store_age: Duration,

    /// Stack samples per second on each CPU, to name the functions that delay other tasks; 0 for none
    #[arg(long, value_name = "HZ", default_value_t = 49, value_parser = value_parser!(u32).range(..=1000))]
    pub sample_rate: u32,

    /// Copy the top of each sampled stack into the agent, to find callers in code without frame pointers
    #[arg(long, value_name = "on|off", default_value = "on", hide_possible_values = true)]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    pub copy_stacks: bool,
}
