//! Time that a hypervisor took from this machine's CPUs.

use std::time::Duration;

use anyhow::{Context, Result};

/// Since boot, over all CPUs, in steps of 10 ms.
pub fn total() -> Result<Duration> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks: u64 = stat.split_whitespace().nth(8).context("/proc/stat has no steal")?.parse()?;
    Ok(Duration::from_millis(10 * ticks))
}
