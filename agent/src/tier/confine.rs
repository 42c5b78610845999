//! The agent enters its tier, and gives up every other privilege for good.

use std::sync::OnceLock;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use runlag_capture::{Capture, host};
use rustix::thread::{CapabilitySet as Caps, CapabilitySets, capabilities, set_capabilities};

use super::{Tier, TierStatus};
use crate::settings::Settings;

static AGENT: OnceLock<TierStatus> = OnceLock::new();

/// Starts the stack sampler, the last step that may take more privilege than the tier keeps.
///
/// Capabilities belong to a thread, so this must come before any other starts.
pub fn enter(capture: &Capture, settings: &Settings) -> Result<()> {
    let held = capabilities(None)?.effective;
    let mut status = TierStatus::new(held, settings.tier);
    status.require_perf_events(held);
    status.require_host_pids();
    if settings.sample_rate > 0
        && host::try_perf_event().is_ok()
        && let Err(error) = capture.sample_stacks(settings.sample_rate)
    {
        let lack = format!("a working sampler ({:#})", anyhow::Error::new(error));
        status.lacks.push((Tier::Stacks, lack));
    }
    if let Some(tier) = settings.tier {
        ensure!(
            fs::read_dir("/proc/self/task")?.count() == 1,
            "cannot apply --tier, because another thread has started and would keep its privileges"
        );
        confine(tier, held).context("cannot give up the privileges beyond --tier")?;
    }
    let wants_more = settings.tier.is_some() || settings.sample_rate > 0;
    let level =
        if wants_more && status.is_below_wanted() { log::Level::Warn } else { log::Level::Info };
    log::log!(level, "tier {}", AGENT.get_or_init(|| status));
    Ok(())
}

fn confine(tier: Tier, held: Caps) -> io::Result<()> {
    let hold = |effective, permitted| {
        set_capabilities(None, CapabilitySets { effective, permitted, inheritable: Caps::empty() })
    };
    let mut kept = tier.uses(held);
    hold(kept, held)?;
    // Tracing opens its events on demand, long after the start.
    if tier == Tier::Trace && host::try_perf_event().is_err() {
        kept |= held & Caps::SYS_ADMIN;
    }
    hold(kept, kept)?;
    // Or root would have them all again after an exec.
    Ok(rustix::thread::set_no_new_privs(true)?)
}

pub fn of_agent() -> Result<&'static TierStatus> {
    AGENT.get().context("the agent is still starting")
}

/// CAP_PERFMON alone can start the trace hardware, so capabilities do not hold a lower tier back.
pub fn allow_trace() -> Result<()> {
    match AGENT.get().and_then(|status| status.ceiling) {
        Some(tier) if tier < Tier::Trace => {
            bail!("the agent runs with --tier {tier}, and hardware trace needs --tier trace")
        }
        _ => Ok(()),
    }
}
