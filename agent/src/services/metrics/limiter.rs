//! Shares a limited number of slots in the metrics among cgroups.
//!
//! Everything collected is exported exactly once: under its own label if that has a slot at the
//! next scrape, and otherwise under "other". No series ever goes back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use runlag_capture::{Causes, CgroupUsage, Distribution};
use rustc_hash::FxHashSet;

use super::grouping::Grouping;

pub const OTHER: &str = "other";

/// How long a removed cgroup is kept, for a scrape to catch or its service to restart.
const LINGER: Duration = Duration::from_secs(3);
const HALF_LIFE: Duration = Duration::from_secs(60);
/// Every new series costs Prometheus memory for hours, so a slot goes to another cgroup only
/// if that has clearly more delay.
const HYSTERESIS_FACTOR: f64 = 2.0;
const HYSTERESIS_NS: f64 = 1e6;

#[derive(Default)]
pub struct Usage {
    pub run_ns: u128,
    pub delay: Distribution,
    pub causes_ns: [u128; Causes::NAMES.len()],
}

impl Usage {
    fn add(&mut self, more: &Self) {
        self.run_ns += more.run_ns;
        self.delay.add(&more.delay);
        self.causes_ns.iter_mut().zip(more.causes_ns).for_each(|(total, more)| *total += more);
    }
}

#[derive(Default)]
struct Group {
    members: FxHashSet<u32>,
    empty_since: Option<Instant>,
    /// Collected since the last scrape.
    fresh: Usage,
    exported: Usage,
    /// Nanoseconds of delay, decaying.
    recent_delay: f64,
    has_slot: bool,
}

impl Group {
    fn priority(&self) -> (bool, f64) {
        let raised = self.recent_delay * HYSTERESIS_FACTOR + HYSTERESIS_NS;
        (!self.members.is_empty(), if self.has_slot { raised } else { self.recent_delay })
    }
}

pub struct SeriesLimiter {
    grouping: Grouping,
    groups: BTreeMap<String, Group>,
    other: Usage,
    scraped_at: Instant,
}

impl SeriesLimiter {
    pub fn new(grouping: Grouping, now: Instant) -> Self {
        Self { grouping, groups: BTreeMap::new(), other: Usage::default(), scraped_at: now }
    }

    /// Takes in the usage of some cgroups, and forgets the groups that have been empty for a while.
    pub fn add(&mut self, cgroups: Vec<CgroupUsage>, now: Instant) {
        for CgroupUsage { id, path, run_ns, delay, causes, is_removed } in cgroups {
            let usage = Usage { run_ns: run_ns.into(), delay, causes_ns: causes.0.map(u128::from) };
            let Some(label) = path.and_then(|path| self.grouping.label(&path)) else {
                self.other.add(&usage);
                continue;
            };
            let group = self.groups.entry(label).or_default();
            group.fresh.add(&usage);
            group.empty_since = None;
            if is_removed {
                group.members.remove(&id);
            } else {
                group.members.insert(id);
            }
        }
        self.groups.retain(|_, group| {
            let is_kept =
                !group.members.is_empty() || now < *group.empty_since.get_or_insert(now) + LINGER;
            if !is_kept {
                self.other.add(&group.fresh);
            }
            is_kept
        });
    }

    /// Takes in the usage of every cgroup, and gives `slots` of them series of their own.
    pub fn scrape(&mut self, all: Vec<CgroupUsage>, slots: usize, now: Instant) {
        // A renamed cgroup leaves its old group without saying so.
        self.groups.values_mut().for_each(|group| group.members.clear());
        self.add(all, now);

        let decay = decay(now - self.scraped_at);
        self.scraped_at = now;
        let mut ranked: Vec<_> = self.groups.values_mut().collect();
        for group in &mut ranked {
            group.recent_delay = group.recent_delay * decay + group.fresh.delay.sum_ns as f64;
        }
        ranked.sort_by(|a, b| {
            b.priority().partial_cmp(&a.priority()).unwrap_or(std::cmp::Ordering::Equal)
        });
        for (rank, group) in ranked.into_iter().enumerate() {
            group.has_slot = rank < slots;
            let fresh = std::mem::take(&mut group.fresh);
            if group.has_slot {
                group.exported.add(&fresh);
            } else {
                self.other.add(&fresh);
            }
        }
    }

    /// The labels that have a slot, and then "other".
    pub fn series(&self) -> impl Iterator<Item = (&str, &Usage)> {
        let with_slot = self.groups.iter().filter(|(_, group)| group.has_slot);
        with_slot
            .map(|(label, group)| (label.as_str(), &group.exported))
            .chain([(OTHER, &self.other)])
    }

    /// Whether a label's cgroups exist, or did a moment ago.
    pub fn knows(&self, label: &str) -> bool {
        self.groups.contains_key(label)
    }

    /// How many labels found no slot.
    pub fn without_slot(&self) -> usize {
        self.groups.values().filter(|group| !group.has_slot).count()
    }
}

/// What is left of recent delay after so long.
pub fn decay(elapsed: Duration) -> f64 {
    0.5f64.powf(elapsed.div_duration_f64(HALF_LIFE))
}

/// How many cgroups get series of their own, when `fixed` series are taken already.
pub fn slots(max_series: usize, fixed: usize, per_cgroup: usize) -> usize {
    // The count of cgroups without a slot takes a series, and "other" takes a slot.
    (max_series.saturating_sub(fixed + 1) / per_cgroup).saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use runlag_host::CgroupLevel;

    use super::*;

    const MS: u64 = 1_000_000;

    fn limiter(start: Instant) -> SeriesLimiter {
        SeriesLimiter::new(Grouping::new(CgroupLevel::Workload, &[], &[]), start)
    }

    fn usage(id: u32, delay_ns: u64, is_removed: bool) -> CgroupUsage {
        let delay = Distribution { counts: vec![1], sum_ns: delay_ns.into() };
        CgroupUsage {
            id,
            path: Some(format!("/{id}").into()),
            run_ns: 1,
            delay,
            causes: Causes::default(),
            is_removed,
        }
    }

    fn labels(limiter: &SeriesLimiter) -> Vec<&str> {
        limiter.series().map(|(label, _)| label).collect()
    }

    #[test]
    fn only_a_clearly_more_delayed_cgroup_takes_a_slot() {
        let now = Instant::now();
        let mut limiter = limiter(now);
        limiter.scrape(vec![usage(1, 10 * MS, false), usage(2, 9 * MS, false)], 1, now);
        limiter.scrape(vec![usage(1, 0, false), usage(2, 5 * MS, false)], 1, now);
        assert_eq!(labels(&limiter), ["/1", OTHER]);
        limiter.scrape(vec![usage(1, 0, false), usage(2, 50 * MS, false)], 1, now);
        assert_eq!(labels(&limiter), ["/2", OTHER]);
    }

    #[test]
    fn a_removed_cgroup_yields_at_once_and_is_soon_forgotten() {
        let now = Instant::now();
        let mut limiter = limiter(now);
        limiter.scrape(vec![usage(1, 900 * MS, false)], 1, now);
        limiter.scrape(vec![usage(1, 0, true), usage(2, 0, false)], 1, now);
        assert_eq!(labels(&limiter), ["/2", OTHER]);
        limiter.scrape(vec![usage(2, 0, false)], 9, now + LINGER);
        assert_eq!(labels(&limiter), ["/2", OTHER]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn everything_is_exported_once_and_no_series_goes_back(
            rounds in prop::collection::vec(
                prop::collection::btree_map(0..12u32, (0..20 * MS, prop::bool::weighted(0.2)), 0..12),
                1..30,
            )
        ) {
            let mut now = Instant::now();
            let mut limiter = limiter(now);
            let (mut collected, mut exported) = (0, 0);
            let mut last = BTreeMap::<String, u128>::new();
            for round in rounds {
                now += Duration::from_secs(2);
                collected += round.len() as u128;
                let all = round.into_iter().map(|(id, (delay, gone))| usage(id, delay, gone));
                limiter.scrape(all.collect(), 4, now);
                last.retain(|label, _| label == OTHER || limiter.groups.contains_key(label));
                prop_assert!(limiter.series().count() <= 5);
                for (label, usage) in limiter.series() {
                    let before = last.insert(label.into(), usage.run_ns).unwrap_or(0);
                    prop_assert!(usage.run_ns >= before);
                    exported += usage.run_ns - before;
                }
                prop_assert_eq!(exported, collected);
            }
        }
    }

    #[test]
    fn the_slots_fill_the_budget_and_never_pass_it() {
        assert_eq!([130, 131, 50].map(|max_series| slots(max_series, 100, 10)), [1, 2, 0]);
    }
}
