//! How often each function ran, and for how long.

use rustc_hash::FxHashMap;

use crate::{Call, Function};

/// Each power of two is split into 2^this buckets, so a percentile is within 1% of the truth.
const PRECISION: u32 = 6;

/// Durations by function, in memory that does not grow with the number of calls.
#[derive(Default)]
pub struct Profile {
    /// The calls during which the clock did not move. They are most calls, so they are kept apart.
    instant: Vec<u64>,
    rows: Vec<Row>,
    buckets: FxHashMap<u64, u64>,
}

#[derive(Clone, Copy, Default)]
struct Row {
    calls: u64,
    partial: u64,
    total: u64,
    own: u64,
    off_cpu: u64,
    /// Of the whole calls that took any time, inverted so that the default is no bound.
    not_min: u64,
    max: u64,
    /// One bucket is kept here, as a coarse clock gives most calls the same duration.
    bucket: u32,
    pending: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FunctionTimes {
    pub function: Function,
    /// Calls whose entry the trace shows.
    pub count: u64,
    /// Calls that a gap or an end of the trace cut. What was seen of them counts in the sums.
    pub partial: u64,
    pub total: u64,
    pub own: u64,
    pub off_cpu: u64,
    /// These three are of whole calls only.
    pub p50: Option<u64>,
    pub p99: Option<u64>,
    pub max: Option<u64>,
}

impl Profile {
    /// Adds a whole call during which the thread stayed on its CPU.
    #[inline(always)]
    pub(crate) fn add_plain(&mut self, function: Function, duration: u64, elsewhere: u64) {
        match self.instant.get_mut(function.index()) {
            Some(count) if duration == 0 => *count += 1,
            _ => self.add_whole(function, duration, duration.saturating_sub(elsewhere)),
        }
    }

    #[inline(never)]
    fn add_whole(&mut self, function: Function, duration: u64, own: u64) {
        let row = self.row(function.index());
        if duration == 0 {
            self.instant[function.index()] += 1;
            return;
        }
        row.merge(&Row {
            calls: 1,
            total: duration,
            own,
            not_min: !duration,
            max: duration,
            ..Row::default()
        });
        let bucket = bucket(duration) as u32;
        if bucket == row.bucket && row.pending < u32::MAX {
            row.pending += 1;
        } else if row.pending == 0 {
            (row.bucket, row.pending) = (bucket, 1);
        } else {
            *self
                .buckets
                .entry((function.index() as u64) << 16 | u64::from(bucket))
                .or_default() += 1;
        }
    }

    pub fn add(&mut self, call: &Call) {
        let mut rest = Row { off_cpu: call.off_cpu, ..Row::default() };
        let total = call.end - call.start;
        if call.is_whole {
            self.add_whole(call.function, total, call.own);
        } else {
            rest = Row { calls: call.saw_entry.into(), partial: 1, total, own: call.own, ..rest };
        }
        self.row(call.function.index()).merge(&rest);
    }

    /// Calls that took no time, by [`Function::index`]. The unknown function's is scratch.
    #[inline(always)]
    pub(crate) fn instant_counts(&mut self) -> &mut [u64] {
        &mut self.instant
    }

    /// Makes sure that `function` has an instant count.
    #[inline(always)]
    pub(crate) fn make_room(&mut self, function: Function) {
        self.row(function.index());
    }

    #[inline(always)]
    fn row(&mut self, index: usize) -> &mut Row {
        if index >= self.rows.len() {
            self.rows.resize(index + 1, Row::default());
            self.instant.resize(index + 1, 0);
        }
        &mut self.rows[index]
    }

    /// Counts by function and bucket. A key may come twice.
    fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let in_rows = (0_u64..).zip(&self.rows).filter(|(_, row)| row.pending > 0);
        let in_rows =
            in_rows.map(|(index, row)| (index << 16 | u64::from(row.bucket), row.pending.into()));
        in_rows.chain(self.buckets.iter().map(|(&key, &count)| (key, count)))
    }

    pub fn merge(&mut self, other: &Self) {
        for (index, (row, instant)) in other.rows.iter().zip(&other.instant).enumerate() {
            self.row(index).merge(row);
            self.instant[index] += instant;
        }
        for (key, count) in other.buckets() {
            *self.buckets.entry(key).or_default() += count;
        }
    }

    /// Every function that ran, in no particular order.
    pub fn functions(&self) -> Vec<FunctionTimes> {
        let mut buckets: Vec<_> = self.buckets().collect();
        buckets.sort_unstable();
        let mut rest = &buckets[..];
        let mut functions = Vec::new();
        for (index, (row, &instant)) in self.rows.iter().zip(&self.instant).enumerate() {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|(key, _)| key >> 16 == index as u64));
            let whole = instant + own.iter().map(|(_, count)| count).sum::<u64>();
            if whole + row.partial == 0 || index == Function::UNKNOWN.index() {
                continue;
            }
            let percentile = |percent: u64| {
                let rank = (whole * percent).div_ceil(100);
                let mut seen = instant;
                if rank <= seen {
                    return (whole > 0).then_some(0);
                }
                let (key, _) = own.iter().find(|(_, count)| {
                    seen += count;
                    seen >= rank
                })?;
                let is_last = rank == whole;
                Some(if is_last {
                    row.max
                } else {
                    middle(key & 0xffff).clamp(!row.not_min, row.max)
                })
            };
            functions.push(FunctionTimes {
                function: Function::from_index(index),
                count: row.calls + instant,
                partial: row.partial,
                total: row.total,
                own: row.own,
                off_cpu: row.off_cpu,
                p50: percentile(50),
                p99: percentile(99),
                max: percentile(100),
            });
        }
        functions
    }
}

impl Row {
    #[inline(always)]
    fn merge(&mut self, other: &Self) {
        self.calls += other.calls;
        self.partial += other.partial;
        self.total = self.total.saturating_add(other.total);
        self.own = self.own.saturating_add(other.own);
        self.off_cpu = self.off_cpu.saturating_add(other.off_cpu);
        self.not_min = self.not_min.max(other.not_min);
        self.max = self.max.max(other.max);
    }
}

fn bucket(duration: u64) -> u64 {
    let dropped = (duration | 1).ilog2().saturating_sub(PRECISION);
    (u64::from(dropped) << PRECISION) + (duration >> dropped)
}

fn middle(bucket: u64) -> u64 {
    let dropped = (bucket >> PRECISION).saturating_sub(1);
    ((bucket - (dropped << PRECISION)) << dropped) + (1 << dropped >> 1)
}
