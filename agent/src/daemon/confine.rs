//! The agent enters its tier, and gives up every other privilege for good.

use std::fs;

use anyhow::{Context, Result, ensure};
use runlag_capture::{Capture, host};
use runlag_host::tier::{Tier, TierStatus, confine};

use super::settings::Settings;
use crate::services::incidents::Sampler;

/// Starts the stack sampler, the last step that may take more privilege than the tier keeps.
///
/// Capabilities belong to a thread, so this must come before any other starts.
pub fn enter(capture: &Capture, sampler: &Sampler, settings: &Settings) -> Result<TierStatus> {
    let mut status = TierStatus::of_this_process(settings.tier)?;
    if settings.incidents.sample_rate > 0
        && host::try_perf_event().is_ok()
        && let Err(error) = sampler.follow_cpus(capture)
    {
        let lack = format!("a working sampler ({:#})", anyhow::Error::new(error));
        status.add_lack(Tier::Stacks, lack);
    }
    if let Some(tier) = settings.tier {
        ensure!(
            fs::read_dir("/proc/self/task")?.count() == 1,
            "cannot apply --tier, because another thread has started and would keep its privileges"
        );
        confine(tier).context("cannot give up the privileges beyond --tier")?;
    }
    let wants_more = settings.tier.is_some() || settings.incidents.sample_rate > 0;
    let level =
        if wants_more && status.is_below_wanted() { log::Level::Warn } else { log::Level::Info };
    log::log!(level, "tier {status}");
    Ok(status)
}
