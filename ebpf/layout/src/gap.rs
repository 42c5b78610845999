//! Checks a delay against the kernel's own records, because a kernel can skip a hook.
//!
//! `sched_info.last_queued` would refute true delays: it starts later than the wakeup, by as long
//! as a hypervisor stalls the waker, and starts again at a migration.

use crate::{Stamp, State};

/// The scheduler's clock can be about a tick old when a hook reads it.
const CLOCK_SLACK_NS: u64 = 5_000_000;

/// A delay as the hooks saw it.
#[derive(Clone, Copy)]
pub struct Claim {
    pub delay: u64,
    pub left: Stamp,
    pub switch_count: u32,
}

/// The same task as the kernel sees it.
#[derive(Clone, Copy)]
pub struct KernelView {
    pub switch_count: u32,
    /// `None` without `sched_info`.
    pub since_last_run: Option<u64>,
}

/// Whether the task has had a CPU during the delay, by switches that were skipped.
#[inline(always)]
pub fn ran_unseen(claim: Claim, kernel: KernelView) -> bool {
    if claim.left.state() == State::Unseen as u64 {
        // There is no count to compare with yet.
        return kernel.since_last_run.is_some_and(|span| 2 * span + CLOCK_SLACK_NS < claim.delay);
    }
    claim.switch_count != kernel.switch_count
}
