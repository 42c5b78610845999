//! How long each thread has waited for a CPU, from the scheduler's events and on their clock.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// A call's start and end are both asked about sooner than this.
const HISTORY_NS: u64 = 2_000_000_000;

/// A thread's running totals. Only the difference between two means anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WaitTotals {
    waited: u64,
    /// Delays of unknown length, and gaps in the events.
    unknowns: u64,
}

impl WaitTotals {
    pub fn waited_since(self, earlier: Self) -> Option<u64> {
        self.waited.checked_sub(earlier.waited).filter(|_| self.unknowns == earlier.unknowns)
    }
}

/// Totals, each with the time from which it holds.
#[derive(Default)]
struct History(VecDeque<(u64, WaitTotals)>);

impl History {
    fn add(&mut self, time: u64, delay: Option<u64>) {
        let WaitTotals { waited, unknowns } =
            self.0.back().map_or(WaitTotals::default(), |(_, totals)| *totals);
        while self.0.get(1).is_some_and(|(since, _)| since + HISTORY_NS < time) {
            self.0.pop_front();
        }
        let (waited, unknowns) =
            (waited + delay.unwrap_or(0), unknowns + u64::from(delay.is_none()));
        self.0.push_back((time, WaitTotals { waited, unknowns }));
    }

    fn at(&self, time: u64) -> WaitTotals {
        let begun = self.0.partition_point(|(since, _)| *since <= time);
        begun.checked_sub(1).map_or(WaitTotals::default(), |last| self.0[last].1)
    }
}

#[derive(Default)]
pub struct Waits {
    threads: FxHashMap<u32, History>,
    gaps: History,
}

impl Waits {
    /// `tid` got a CPU at `time`, having been ready for `delay`.
    pub fn arrive(&mut self, tid: u32, time: u64, delay: Option<u64>) {
        self.threads.entry(tid).or_default().add(time, delay);
    }

    /// Events are missing from `from` until `to`.
    pub fn lose(&mut self, from: u64, to: u64) {
        self.gaps.add(from.max(self.gaps.0.back().map_or(0, |(time, _)| *time)), None);
        self.gaps.add(to, None);
    }

    pub fn forget(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    /// The thread must be on a CPU at `time`.
    pub(crate) fn totals(&self, tid: u32, time: u64) -> WaitTotals {
        let own = self.threads.get(&tid).map_or(WaitTotals::default(), |history| history.at(time));
        WaitTotals { unknowns: own.unknowns + self.gaps.at(time).unknowns, ..own }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_known_only_if_every_delay_in_it_is() {
        let mut waits = Waits::default();
        for (time, delay) in
            [(10, Some(5)), (30, Some(7)), (50, Some(2)), (70, None), (90, Some(1))]
        {
            waits.arrive(1, time, delay);
        }
        waits.lose(100, 110);
        let between = |from, to| waits.totals(1, to).waited_since(waits.totals(1, from));
        assert_eq!(
            [between(11, 55), between(11, 12), between(75, 95)],
            [Some(9), Some(0), Some(1)]
        );
        assert_eq!([between(55, 75), between(95, 105), between(105, 115)], [None; 3]);
    }

    #[test]
    fn totals_outlast_the_history_that_they_came_from() {
        let mut waits = Waits::default();
        let start = waits.totals(1, 0);
        (1..=100).for_each(|second| waits.arrive(1, second * 1_000_000_000, Some(3)));
        assert_eq!(waits.totals(1, u64::MAX).waited_since(start), Some(300));
        assert!(waits.threads[&1].0.len() < 6);
    }
}
