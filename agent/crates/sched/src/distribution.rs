//! Percentiles of durations, in bounded memory.

use crate::tracker::slot;

/// Up to this many values are kept as they are.
const EXACT: usize = 128;
/// Each doubling has 32 buckets, whose middles are within 1.6% of their values.
const FINE_BITS: u32 = 5;
const UNIT: u64 = 1000;
/// Buckets count in steps of 125/128 ns, which puts an edge on each doubling of a microsecond.
const STEPS: (u64, u64) = (128, 125);

#[derive(Clone, Debug, Default)]
pub struct Distribution {
    exact: Vec<u64>,
    /// The counts of the buckets from `first_bucket` on, once there are too many values.
    counts: Vec<u64>,
    first_bucket: usize,
}

impl Distribution {
    #[inline]
    pub fn add(&mut self, value: u64) {
        if self.counts.is_empty() && self.exact.len() < EXACT {
            return self.exact.push(value);
        }
        self.count(bucket_of(value), 1);
    }

    pub fn merge(&mut self, other: &Self) {
        other.exact.iter().for_each(|&value| self.add(value));
        for (bucket, &count) in (other.first_bucket..).zip(&other.counts) {
            self.count(bucket, count);
        }
    }

    /// The least value that `percent` of all do not exceed.
    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let mut values: Vec<_> = self.values().collect();
        values.sort_unstable();
        let rank = (values.iter().map(|(_, count)| count).sum::<u64>() * percent).div_ceil(100);
        let mut seen = 0;
        values.into_iter().find_map(|(value, count)| {
            seen += count;
            (seen >= rank.max(1)).then_some(value)
        })
    }

    /// Element `n` counts the values below 2ⁿ microseconds that no earlier element counts.
    pub fn by_doublings(&self) -> Vec<u64> {
        let mut counts = Vec::new();
        for (value, count) in self.values() {
            *slot(&mut counts, (value / UNIT).checked_ilog2().map_or(0, |log| log as usize + 1)) +=
                count;
        }
        counts
    }

    /// Each value, or its bucket's middle, and how often it occurs.
    fn values(&self) -> impl Iterator<Item = (u64, u64)> {
        let buckets = self.counts.iter().zip(self.first_bucket..);
        let exact = self.exact.iter().map(|&value| (value, 1));
        exact.chain(buckets.map(|(&count, bucket)| (middle_of(bucket), count)))
    }

    #[inline]
    fn count(&mut self, bucket: usize, count: u64) {
        match self.counts.get_mut(bucket.wrapping_sub(self.first_bucket)) {
            Some(total) => *total += count,
            None => self.widen(bucket, count),
        }
    }

    #[cold]
    fn widen(&mut self, bucket: usize, count: u64) {
        let known = if self.counts.is_empty() { bucket } else { self.first_bucket };
        let first = known.min(bucket);
        let mut counts = vec![0; (known + self.counts.len()).max(bucket + 1) - first];
        counts[known - first..][..self.counts.len()].copy_from_slice(&self.counts);
        counts[bucket - first] += count;
        (self.counts, self.first_bucket) = (counts, first);
        for value in std::mem::take(&mut self.exact) {
            self.count(bucket_of(value), 1);
        }
    }
}

#[inline]
fn bucket_of(value: u64) -> usize {
    let steps = value.saturating_mul(STEPS.0) / STEPS.1;
    let shift = (steps | 1).ilog2().saturating_sub(FINE_BITS);
    ((shift as usize) << FINE_BITS) + (steps >> shift) as usize
}

fn middle_of(bucket: usize) -> u64 {
    let shift = (bucket >> FINE_BITS).saturating_sub(1);
    let steps = (((bucket - (shift << FINE_BITS)) as u64) << shift) + ((1 << shift) >> 1);
    steps.saturating_mul(STEPS.1).div_ceil(STEPS.0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn percentiles_are_exact_for_few_values_and_close_for_many(
            values in prop::collection::vec((any::<u64>(), 8..64), 1..400),
            split in any::<prop::sample::Index>(),
            percent in 1..=100_u64,
        ) {
            let mut values: Vec<u64> = values.iter().map(|(value, shift)| value >> shift).collect();
            let (mut all, mut rest) = (Distribution::default(), Distribution::default());
            let (front, back) = values.split_at(split.index(values.len()));
            front.iter().for_each(|&value| all.add(value));
            back.iter().for_each(|&value| rest.add(value));
            all.merge(&rest);

            values.sort_unstable();
            let truth = values[(values.len() * percent as usize).div_ceil(100) - 1];
            let slack = if values.len() <= EXACT { 0 } else { truth / 63 + 2 };
            prop_assert!(all.percentile(percent).unwrap().abs_diff(truth) <= slack);
        }
    }
}
