//! Which series the agent exports.

use clap::value_parser;
use runlag_capture::{MAX_BOUNDS, MAX_CGROUP_BOUNDS};
use runlag_host::CgroupLevel;

use crate::support::values::Bounds;

const BUCKETS: &str = "1us,2us,5us,10us,20us,50us,100us,200us,500us,\
                       1ms,2ms,5ms,10ms,20ms,50ms,100ms,200ms,500ms,1s,2s,5s,10s";

#[derive(clap::Args, Debug)]
pub struct MetricsSettings {
    /// The most series to export; the least delayed cgroups share cgroup="other"
    #[arg(long, value_name = "N", default_value_t = 3500)]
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
}
