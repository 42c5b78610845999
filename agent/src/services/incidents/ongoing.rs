//! Keeps incidents from saying "still waiting" for ever.
//!
//! The kernel side reports the end of a delay that is being watched. But it never sees the end of
//! one that began before the agent, its notice can be lost, and the agent can stop first.

use std::time::Duration;

use runlag_capture::{Capture, Cause, NotableDelay};
use rustc_hash::{FxHashMap, FxHashSet};

/// The longest period of a CPU quota. Until then, a throttled task is about to be let go.
const QUOTA_PERIOD_NS: u64 = 1_000_000_000;

const IDLE_SCAN_INTERVAL: Duration = Duration::from_secs(4);

/// A delay's task and start.
type Key = (u32, u64);

/// While every runnable task has a CPU, only a throttled one can be waiting, and that is less urgent.
pub fn is_worth_a_scan(
    runnable_tasks: Option<u32>,
    busy_cpus: usize,
    since_last: Duration,
) -> bool {
    runnable_tasks.is_none_or(|tasks| tasks as usize > busy_cpus)
        || since_last >= IDLE_SCAN_INTERVAL
}

/// The delays that are going on and deserve an incident. The kernel side will report their ends.
pub fn scan(capture: &Capture, threshold_ns: u64) -> Vec<NotableDelay> {
    let mut delays = capture.ongoing_delays(threshold_ns);
    delays.retain(|delay| {
        let (total, throttled) = (delay.causes.total(), delay.causes[Cause::Throttled]);
        total - throttled >= threshold_ns || total >= QUOTA_PERIOD_NS
    });
    for delay in &delays {
        capture.watch(delay.task.tid);
    }
    delays
}

/// Finds the delays that have ended without a notice.
#[derive(Default)]
pub struct LostEnds {
    /// Over at the last look, when their notices may still have been on the way.
    over: FxHashSet<Key>,
}

impl LostEnds {
    /// Removes from `open` what is over now and was at the last call too, and returns it.
    pub fn take<T>(
        &mut self,
        open: &mut FxHashMap<Key, T>,
        is_waiting: impl Fn(Key) -> bool,
    ) -> Vec<T> {
        let over: FxHashSet<_> = open.keys().copied().filter(|&key| !is_waiting(key)).collect();
        let lost = over.intersection(&self.over).filter_map(|key| open.remove(key)).collect();
        self.over = over;
        lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_with_no_queue_is_scanned_seldom_but_not_never() {
        let (soon, late) = (Duration::from_millis(500), Duration::from_secs(5));
        assert!(!is_worth_a_scan(Some(2), 2, soon) && is_worth_a_scan(Some(2), 2, late));
        assert!(is_worth_a_scan(Some(2), 1, soon) && is_worth_a_scan(None, 2, soon));
    }

    #[test]
    fn an_end_is_lost_only_once_its_notice_has_had_time_to_come() {
        let mut open =
            FxHashMap::from_iter([((1, 0), "waiting"), ((2, 0), "late"), ((3, 0), "lost")]);
        let (mut ends, is_waiting) = (LostEnds::default(), |(tid, _)| tid == 1);
        assert!(ends.take(&mut open, is_waiting).is_empty());
        open.remove(&(2, 0));
        assert_eq!(ends.take(&mut open, is_waiting), ["lost"]);
        assert_eq!(open.len(), 1);
    }
}
