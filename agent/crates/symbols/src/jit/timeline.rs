//! Which function had an address at what time. A runtime frees code, and puts other code in its place.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// Past this, the older half is forgotten. Each takes about 60 bytes.
pub(super) const MAX_FUNCTIONS: usize = 64 << 10;
const MAX_REPLACED: usize = 1024;

#[derive(Clone, Copy)]
struct Function {
    end: u64,
    /// Where its record is in the file.
    record: u64,
    /// The time from which it was there for certain; 0 if nothing was there before.
    since: u64,
}

#[derive(Default)]
pub(super) struct Timeline {
    /// By start. None overlaps another.
    current: BTreeMap<u64, Function>,
    /// Each with its start, and the time until which it was there for certain.
    replaced: VecDeque<(u64, Function, u64)>,
    /// Any address may have had other code that is no longer listed.
    has_forgotten: bool,
}

impl Timeline {
    pub fn len(&self) -> usize {
        self.current.len()
    }

    pub fn records(&self) -> impl Iterator<Item = u64> {
        self.current.values().map(|function| function.record)
    }

    pub fn clear(&mut self) {
        *self = Self { has_forgotten: true, ..Self::default() };
    }

    /// The function came at some time in `came`.
    pub fn add(&mut self, addresses: Range<u64>, record: u64, came: Range<u64>) {
        if addresses.is_empty() {
            return;
        }
        let mut since = if self.has_forgotten { came.end } else { 0 };
        while let Some((&start, &old)) = self.current.range(..addresses.end).next_back()
            && old.end > addresses.start
        {
            self.current.remove(&start);
            if self.replaced.len() == MAX_REPLACED {
                self.replaced.pop_front();
            }
            self.replaced.push_back((start, old, came.start));
            since = came.end;
            // What is left of its addresses stays marked as used.
            for rest in [start..addresses.start, addresses.end..old.end] {
                if !rest.is_empty() {
                    self.current
                        .insert(rest.start, Function { end: rest.end, since: u64::MAX, ..old });
                }
            }
        }
        self.current.insert(addresses.start, Function { end: addresses.end, record, since });
        if self.current.len() > MAX_FUNCTIONS {
            let mut records = Vec::from_iter(self.current.values().map(|it| it.record));
            let middle = *records.select_nth_unstable(MAX_FUNCTIONS / 2).1;
            self.current.retain(|_, function| function.record > middle);
            self.has_forgotten = true;
        }
    }

    /// The record of the function that was at `address` at `time` for certain.
    pub fn record_at(&self, address: u64, time: u64) -> Option<u64> {
        let holds = |start: u64, function: &Function| {
            (start..function.end).contains(&address)
                && function.since <= time
                && function.since != u64::MAX
        };
        let current = self.current.range(..=address).next_back();
        if let Some((_, function)) = current.filter(|&(&start, function)| holds(start, function)) {
            return Some(function.record);
        }
        let mut replaced = self.replaced.iter();
        let found =
            replaced.find(|(start, function, until)| time < *until && holds(*start, function));
        found.map(|(_, function, _)| function.record)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), ..ProptestConfig::default() })]

        /// Function `n` comes at time `10 * n + 5`, and is read with the others of its batch.
        #[test]
        fn a_sample_never_gets_a_function_that_replaced_its_own_or_was_replaced(
            functions in prop::collection::vec((0..40_u64, 1..12_u64), 1..30),
            batch in 1..5_u64,
        ) {
            let (mut timeline, mut alive) = (Timeline::default(), Vec::<(u64, Range<u64>)>::new());
            let mut samples = Vec::new();
            for (number, &(start, len)) in (0..).zip(&functions) {
                let batch_start = number / batch * batch * 10;
                timeline.add(start..start + len, number, batch_start..batch_start + batch * 10 - 5);
                alive.retain(|(_, old)| old.end <= start || start + len <= old.start);
                alive.push((number, start..start + len));
                samples.push((number * 10 + 7, alive.clone()));
            }
            for (time, alive) in samples {
                for (number, addresses) in alive {
                    for address in addresses {
                        let found = timeline.record_at(address, time);
                        prop_assert!(found.is_none_or(|found| found == number));
                    }
                }
            }
            for (number, addresses) in alive {
                prop_assert_eq!(timeline.record_at(addresses.start, 1000), Some(number));
            }
        }
    }

    #[test]
    fn a_flood_of_functions_keeps_the_latest() {
        let (mut timeline, count) = (Timeline::default(), 3 * MAX_FUNCTIONS as u64);
        (0..count).for_each(|number| timeline.add(number..number + 1, number, 0..0));
        assert!(timeline.len() <= MAX_FUNCTIONS);
        assert_eq!([0, count - 1].map(|it| timeline.record_at(it, 1)), [None, Some(count - 1)]);
    }
}
