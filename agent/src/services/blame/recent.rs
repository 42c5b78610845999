//! The accounts that the agent holds in memory: each recent interval, so that a question about the
//! last minutes is answered to the second, and the minutes that may not be on disk yet.

use std::collections::VecDeque;
use std::sync::Arc;

use runlag_blame::{Profile, ProfileBuilder};
use runlag_incident::blame_history::MINUTE_DETAIL;

const SECOND_NS: u64 = 1_000_000_000;
const MINUTE_NS: u64 = 60 * SECOND_NS;
const INTERVALS_KEPT_NS: u64 = 16 * MINUTE_NS;
const MAX_INTERVAL_BYTES: usize = 4 << 20;
/// The minute in progress is saved this often, once it holds so much delay that is not saved.
const SAVE_INTERVAL_NS: u64 = 2 * SECOND_NS;
const NOTABLE_DELAY_NS: u64 = 50_000_000;

/// What a search takes from memory.
#[derive(Default)]
pub struct Held {
    /// They replace the saved minutes that start when they do.
    pub profiles: Vec<Arc<Profile>>,
    /// Whether they reach back far enough to need no files.
    pub is_enough: bool,
}

#[derive(Default)]
pub struct Recent {
    intervals: VecDeque<Arc<Profile>>,
    interval_bytes: usize,
    minute: ProfileBuilder,
    last_minute: Option<Arc<Profile>>,
    saved_until_ns: u64,
    unsaved_delay_ns: u64,
}

impl Recent {
    /// Takes the next interval, and gives the minute if that is due to be saved, and whether it is
    /// complete.
    pub fn add(&mut self, interval: Profile, is_last: bool) -> Option<(Arc<Profile>, bool)> {
        let end_ns = interval.period.end_ns;
        self.minute.merge(&interval);
        self.minute.bound(MINUTE_DETAIL);
        self.unsaved_delay_ns += interval.delays().map(|(_, delay_ns)| delay_ns).sum::<u64>();
        self.interval_bytes += interval.bytes();
        self.intervals.push_back(Arc::new(interval));
        while let Some(oldest) = self.intervals.pop_front_if(|oldest| {
            self.interval_bytes > MAX_INTERVAL_BYTES
                || oldest.period.end_ns + INTERVALS_KEPT_NS < end_ns
        }) {
            self.interval_bytes -= oldest.bytes();
        }

        let is_over = self.minute.period.start_ns / MINUTE_NS != end_ns / MINUTE_NS;
        let is_due = self.unsaved_delay_ns >= NOTABLE_DELAY_NS
            && end_ns.abs_diff(self.saved_until_ns) >= SAVE_INTERVAL_NS;
        if !is_over && !is_due && !is_last {
            return None;
        }
        (self.saved_until_ns, self.unsaved_delay_ns) = (end_ns, 0);
        let minute = Arc::new(self.minute.build(MINUTE_DETAIL));
        if is_over {
            (self.minute, self.last_minute) = (ProfileBuilder::default(), Some(minute.clone()));
        }
        Some((minute, is_over || is_last))
    }

    pub fn held_for(&self, since_ns: u64) -> Held {
        if self.intervals.front().is_some_and(|oldest| oldest.period.start_ns <= since_ns) {
            return Held { profiles: self.intervals.iter().cloned().collect(), is_enough: true };
        }
        let minute = Arc::new(self.minute.build(MINUTE_DETAIL));
        Held {
            profiles: self.last_minute.iter().cloned().chain([minute]).collect(),
            is_enough: false,
        }
    }
}
