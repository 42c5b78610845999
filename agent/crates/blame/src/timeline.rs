//! What one CPU has been running.
//!
//! Two things keep memory and time bounded at any rate of switches, and both leave every task its
//! expected share. Old time slices are merged, and one that is drawn in proportion to its length
//! stands for them. And when many delays each span many slices, a few instants stand for a delay.

use std::ops::Range;

use crate::task::Occupant;

/// The latest slices, which are never merged.
const EXACT_SLICES: usize = 512;
/// A merged slice is no longer than its age divided by this.
const AGE_PER_LENGTH: u64 = 32;
/// Each slice pays for so many visits by delays, and so many can be saved up.
const VISITS_PER_SLICE: usize = 4;
const MAX_SAVED_VISITS: usize = 8192;
/// The instants that stand for a delay when the visits are used up.
const INSTANTS: u64 = 2;

#[derive(Clone, Copy)]
struct Slice {
    /// It starts where the one before it ends.
    end: u64,
    occupant: Occupant,
    /// How much of it went to interrupts and steal, out of 255.
    interrupted_share: u8,
}

pub struct Timeline {
    /// The first slice starts at time 0, and is unknown.
    slices: Vec<Slice>,
    merge_at: usize,
    saved_visits: usize,
    draws: Draws,
}

impl Default for Timeline {
    fn default() -> Self {
        Self {
            slices: vec![Slice { end: 0, occupant: Occupant::Unknown, interrupted_share: 0 }],
            merge_at: 2 * EXACT_SLICES,
            saved_visits: MAX_SAVED_VISITS,
            draws: Draws(0),
        }
    }
}

impl Timeline {
    /// The time up to which the CPU's slices are here.
    #[inline]
    pub fn end(&self) -> u64 {
        self.slices[self.slices.len() - 1].end
    }

    /// Says that `occupant` had the CPU from [`Self::end`] until `end`.
    #[inline]
    pub fn extend(&mut self, end: u64, occupant: Occupant, interrupted_share: u8) {
        self.saved_visits = MAX_SAVED_VISITS.min(self.saved_visits + VISITS_PER_SLICE);
        match self.slices.last_mut() {
            Some(last) if end <= last.end => {}
            Some(last)
                if last.interrupted_share == interrupted_share && last.occupant == occupant =>
            {
                last.end = end
            }
            _ => self.slices.push(Slice { end, occupant, interrupted_share }),
        }
        if self.slices.len() == self.merge_at {
            self.merge_old_slices();
        }
    }

    /// Shares `span` among its occupants. It must be neither empty nor reach past [`Self::end`].
    /// `charge` gets each part's length, and the share of it that was interrupted.
    #[inline]
    pub fn share(&mut self, span: Range<u64>, mut charge: impl FnMut(Occupant, u64, u8)) {
        let last = self.index_at(span.end - 1);
        let first = self.index_at(span.start);
        if let Some(saved) = self.saved_visits.checked_sub(last - first) {
            self.saved_visits = saved;
            let mut start = span.start;
            for slice in &self.slices[first..=last] {
                let end = slice.end.min(span.end);
                charge(slice.occupant, end - start, slice.interrupted_share);
                start = end;
            }
            return;
        }
        let mut start = span.start;
        for parts_left in (1..=INSTANTS).rev() {
            let length = (span.end - start) / parts_left;
            let instant = start + self.draws.below(length);
            let slice = &self.slices[self.index_at(instant)];
            charge(slice.occupant, length, slice.interrupted_share);
            start += length;
        }
    }

    /// Most delays lie within the last few slices.
    #[inline]
    fn index_at(&self, time: u64) -> usize {
        let recent = self.slices.iter().rev().take(4).position(|slice| slice.end <= time);
        match recent {
            Some(from_end) => self.slices.len() - from_end,
            None => self.slices.partition_point(|slice| slice.end <= time),
        }
    }

    #[cold]
    fn merge_old_slices(&mut self) {
        let (now, old) = (self.end(), self.slices.len() - EXACT_SLICES);
        let mut kept = 1;
        for index in 2..old {
            let (start, next) = (self.slices[kept - 1].end, self.slices[index]);
            if (next.end - start).saturating_mul(AGE_PER_LENGTH) > now - next.end {
                kept += 1;
            } else if start + self.draws.below(next.end - start) < self.slices[kept].end {
                self.slices[kept].end = next.end;
                continue;
            }
            self.slices[kept] = next;
        }
        self.slices.drain(kept + 1..old);
        self.merge_at = self.slices.len() + EXACT_SLICES;
    }
}

/// A fixed sequence of pseudo-random numbers, so that a recording always gives the same answer.
struct Draws(u64);

impl Draws {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
        ((u128::from(self.0) * u128::from(limit)) >> 64) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::TaskKey;

    fn task(cgroup: u32) -> Occupant {
        Occupant::Task(TaskKey { cgroup, ..TaskKey::default() })
    }

    /// Two tasks take turns, 3 to 1, and after each turn a delay of this many turns ends.
    fn share_of_the_first(turns_per_delay: u64, delay_every: u64) -> f64 {
        let (mut timeline, mut times) = (Timeline::default(), [0, 0]);
        for turn in 0..200_000 {
            timeline.extend(4000 * turn + 3000, task(1), 0);
            timeline.extend(4000 * turn + 4000, task(2), 0);
            if turn >= turns_per_delay && turn % delay_every == 0 {
                let (span, before) = (4000 * turns_per_delay, times[0] + times[1]);
                timeline.share(timeline.end() - span..timeline.end(), |occupant, time, _| {
                    times[usize::from(occupant == task(2))] += time;
                });
                assert_eq!(times[0] + times[1], before + span);
            }
            assert!(timeline.slices.len() < 2000);
        }
        times[0] as f64 / (times[0] + times[1]) as f64
    }

    #[test]
    fn shares_are_exact_while_that_is_cheap() {
        assert_eq!(share_of_the_first(2, 1), 0.75);
        assert_eq!(share_of_the_first(200, 1000), 0.75);
    }

    #[test]
    fn shares_stay_true_among_many_long_delays_and_over_a_merged_past() {
        assert!((0.745..0.755).contains(&share_of_the_first(100, 1)));
        assert!((0.72..0.78).contains(&share_of_the_first(5000, 2000)));
    }
}
