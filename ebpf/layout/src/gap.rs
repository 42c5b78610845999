//! Checks a delay against the kernel's own records, because a kernel can skip a hook.
//!
//! `sched_info` only ever refutes a delay. It starts when the task is queued, later than the
//! wakeup, starts again at a migration, and from Linux 6.12 can include part of a sleep.

use crate::{Loss, Stamp, State};

/// The scheduler's clock can be about a tick old when a hook reads it.
const CLOCK_SLACK_NS: u64 = 5_000_000;

/// A delay as the hooks saw it.
#[derive(Clone, Copy)]
pub struct Claim {
    pub delay: u64,
    pub left: Stamp,
    pub woken: u64,
    pub switch_count: u32,
}

/// The same task as the kernel sees it. The times are `None` without `sched_info`.
#[derive(Clone, Copy)]
pub struct KernelView {
    pub switch_count: u32,
    pub since_last_run: Option<u64>,
    pub since_queued: Option<u64>,
}

/// Which hook must have been skipped, if the kernel's records rule the delay out.
#[inline(always)]
pub fn find_gap(claim: Claim, kernel: KernelView) -> Option<Loss> {
    let Claim { delay, left, woken, .. } = claim;
    let is_too_short = |span: u64| 2 * span + CLOCK_SLACK_NS < delay;
    if left.state() == State::Unseen as u64 {
        // There is no count to compare with yet.
        return if kernel.since_last_run.is_some_and(is_too_short) {
            Some(Loss::Switch)
        } else {
            None
        };
    }
    if claim.switch_count != kernel.switch_count {
        return Some(Loss::Switch);
    }
    // A wakeup before the switch-out either raced it, or only cancelled an earlier sleep.
    let is_ambiguous = left.state() > State::Waking as u64 && woken < left.time();
    if is_ambiguous && is_too_short(kernel.since_queued.unwrap_or(0)) {
        return Some(Loss::Wakeup);
    }
    None
}
