//! The ways to read an AUX ring.

use std::time::Duration;

use crate::Plan;

const SHORTEST_PACE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    /// All the trace is taken, and the kernel wakes the reader in time for that.
    Streamed,
    /// The same for TRBE, which stops for each wakeup and so loses trace. It has to stop at the
    /// ring's end anyway, so that is the only wakeup, and the reader keeps up by the clock.
    Paced,
    /// The kernel writes new trace over old.
    Overwritten,
    /// The reader drops all but the newest half. On cores with TRBE's errata, the driver cannot
    /// restart a ring that it overwrites.
    Trimmed,
}

impl Reading {
    pub fn new(plan: &Plan, overwrites: bool) -> Self {
        match (overwrites, plan.has_trbe()) {
            (false, false) => Self::Streamed,
            (false, true) => Self::Paced,
            (true, false) => Self::Overwritten,
            (true, true) => Self::Trimmed,
        }
    }

    pub fn watermark(self, size: usize) -> usize {
        match self {
            Self::Streamed | Self::Trimmed => size / 4,
            Self::Paced => size,
            Self::Overwritten => 0,
        }
    }

    /// How long a quarter of the ring lasts, if `written` bytes took `passed_ns`.
    pub fn pace(self, size: u64, written: u64, passed_ns: u64) -> Option<Duration> {
        if self != Self::Paced {
            return None;
        }
        let ns = (u128::from(passed_ns) * u128::from(size / 4)).checked_div(written.into())?;
        Some(Duration::from_nanos(ns.try_into().ok()?).max(SHORTEST_PACE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_with_no_wakeup_is_read_by_the_time_that_a_quarter_is_used() {
        let pace = |written| Reading::Paced.pace(4000, written, 100_000_000);
        let ms = |it| Some(Duration::from_millis(it));
        assert_eq!([0, 500, 4000, 1 << 40].map(pace), [None, ms(200), ms(25), ms(1)]);
        assert_eq!(Reading::Streamed.pace(4000, 4000, 100_000_000), None);
    }
}
