//! The series that say which cgroup delays which, within a fixed number of series.
//!
//! As with cgroups, all time is exported exactly once, under its pair or under "other", and no series
//! ever goes back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::family::{Family, seconds};
use super::limiter::{OTHER, decay};
use crate::services::blame::BlockerTimes;

/// A pair gets a series with this much recent delay, and keeps it down to the second figure. That
/// takes a quarter of an hour without any.
const ENTER_NS: f64 = 50e6;
const LEAVE_NS: f64 = 1e3;
/// A pair with a series gives way only to one with this many times its recent delay.
const HYSTERESIS_FACTOR: f64 = 4.0;
/// Past this, pairs without a series are not followed.
const MAX_FOLLOWED: usize = 20_000;

#[derive(Default)]
struct Pair {
    fresh_ns: u64,
    exported_ns: u128,
    recent_ns: f64,
    has_series: bool,
}

/// Time that a scrape has yet to file, under its cgroup or under "other".
#[derive(Default)]
struct Counter {
    fresh_ns: u64,
    exported_ns: u128,
}

impl Counter {
    fn file(&mut self, has_series: bool, other: &mut Self) {
        let fresh_ns = std::mem::take(&mut self.fresh_ns);
        let counter = if has_series { self } else { other };
        counter.exported_ns += u128::from(fresh_ns);
    }
}

#[derive(Default)]
struct Cgroup {
    /// Its own delay, by blockers that have no series with it.
    by_others: Counter,
    after_wakeup: Counter,
    inflicted: Counter,
}

#[derive(Default)]
pub struct BlockerSeries {
    /// By victim and blocker.
    pairs: BTreeMap<[Arc<str>; 2], Pair>,
    cgroups: BTreeMap<Arc<str>, Cgroup>,
    /// The cgroups with series of their own at the last scrape, and "other".
    victims: BTreeSet<Arc<str>>,
    scraped_at: Option<Instant>,
}

impl BlockerSeries {
    pub fn add(&mut self, times: BlockerTimes) {
        for ([victim, blocker], time) in times {
            let [victim, blocker] = [victim, blocker].map(|it| it.unwrap_or_else(|| OTHER.into()));
            self.cgroup(&blocker).inflicted.fresh_ns += time.after_wakeup_ns;
            self.cgroup(&victim).after_wakeup.fresh_ns += time.after_wakeup_ns;
            let key = [victim, blocker];
            if &*key[1] != OTHER
                && (self.pairs.len() < MAX_FOLLOWED || self.pairs.contains_key(&key))
            {
                self.pairs.entry(key).or_default().fresh_ns += time.total_ns;
            } else {
                self.cgroup(&key[0]).by_others.fresh_ns += time.total_ns;
            }
        }
    }

    fn cgroup(&mut self, label: &Arc<str>) -> &mut Cgroup {
        let has_room = self.cgroups.len() < MAX_FOLLOWED || self.cgroups.contains_key(label);
        self.cgroups.entry(if has_room { label.clone() } else { OTHER.into() }).or_default()
    }

    /// Chooses the pairs, so that they and their blockers' series number `max_series` at most.
    ///
    /// `victims` have series of their own. Those that `is_known` may get them again.
    pub fn scrape<'a>(
        &mut self,
        victims: impl Iterator<Item = &'a str>,
        is_known: impl Fn(&str) -> bool,
        max_series: usize,
        now: Instant,
    ) {
        self.victims = victims.map(Arc::from).collect();
        let decay = decay(now - self.scraped_at.replace(now).unwrap_or(now));
        self.choose_pairs(decay, max_series);

        let mut unpaired = Vec::new();
        self.pairs.retain(|[victim, _], pair| {
            let fresh_ns = std::mem::take(&mut pair.fresh_ns);
            if pair.has_series {
                pair.exported_ns += u128::from(fresh_ns);
            } else if fresh_ns > 0 {
                unpaired.push((victim.clone(), fresh_ns));
            }
            pair.recent_ns >= LEAVE_NS && is_known(victim)
        });
        for (victim, fresh_ns) in unpaired {
            self.cgroup(&victim).by_others.fresh_ns += fresh_ns;
        }

        let (blockers, mut other) =
            (self.blockers(), self.cgroups.remove(OTHER).unwrap_or_default());
        self.cgroups.retain(|label, cgroup| {
            let (is_victim, is_blocker) = (self.victims.contains(label), blockers.contains(label));
            cgroup.by_others.file(is_victim, &mut other.by_others);
            cgroup.after_wakeup.file(is_victim, &mut other.after_wakeup);
            cgroup.inflicted.file(is_victim || is_blocker, &mut other.inflicted);
            is_victim || is_blocker || is_known(label)
        });
        for counter in [&mut other.by_others, &mut other.after_wakeup, &mut other.inflicted] {
            counter.file(true, &mut Counter::default());
        }
        self.cgroups.insert(OTHER.into(), other);
    }

    fn choose_pairs(&mut self, decay: f64, mut series_left: usize) {
        let mut ranked = Vec::from_iter(&mut self.pairs);
        for (_, pair) in &mut ranked {
            pair.recent_ns = pair.recent_ns * decay + pair.fresh_ns as f64;
        }
        let priority =
            |it: &Pair| it.recent_ns * if it.has_series { HYSTERESIS_FACTOR } else { 1.0 };
        ranked.sort_by(|(_, one), (_, other)| priority(other).total_cmp(&priority(one)));
        let mut named = BTreeSet::new();
        for ([victim, blocker], pair) in ranked {
            // A blocker with no series of its own needs one for its names, and one for what it inflicts.
            let is_named = self.victims.contains(blocker) || named.contains(blocker);
            let needed = if is_named { 1 } else { 3 };
            pair.has_series = self.victims.contains(victim)
                && pair.recent_ns >= if pair.has_series { LEAVE_NS } else { ENTER_NS }
                && needed <= series_left;
            if pair.has_series {
                series_left -= needed;
                named.insert(blocker);
            }
        }
    }

    /// Those that a pair names, and that have no series of their own.
    pub fn blockers(&self) -> BTreeSet<Arc<str>> {
        let named =
            self.pairs.iter().filter(|(_, pair)| pair.has_series).map(|([_, blocker], _)| blocker);
        named.filter(|blocker| !self.victims.contains(*blocker)).cloned().collect()
    }

    /// Each victim, blocker and time.
    fn delays(&self) -> impl Iterator<Item = (&str, &str, u128)> {
        let pairs = self.pairs.iter().filter(|(_, pair)| pair.has_series);
        let pairs =
            pairs.map(|([victim, blocker], pair)| (&**victim, &**blocker, pair.exported_ns));
        let by_others_ns =
            |victim| self.cgroups.get(victim).map_or(0, |it| it.by_others.exported_ns);
        pairs.chain(self.victims.iter().map(move |victim| (&**victim, OTHER, by_others_ns(victim))))
    }

    /// Each cgroup with series of its own has one in each.
    pub fn families(&self) -> [Family; 3] {
        let mut delay = Family::new(
            "runlag_cgroup_delay_blocker_seconds_total",
            "The other_cgroup part of the delay, by the cgroup that had the CPU.",
        );
        for (victim, blocker, time) in self.delays() {
            delay = delay.counter(&[("cgroup", victim), ("blocker", blocker)], seconds(time));
        }
        let mut inflicted = Family::new(
            "runlag_cgroup_delay_inflicted_seconds_total",
            "How long this cgroup has held up tasks of other cgroups that had just woken.",
        );
        for label in self.victims.iter().chain(&self.blockers()) {
            let time = self.cgroups.get(label).map_or(0, |cgroup| cgroup.inflicted.exported_ns);
            inflicted = inflicted.counter(&[("cgroup", label)], seconds(time));
        }
        let mut after_wakeup = Family::new(
            "runlag_cgroup_delay_after_wakeup_seconds_total",
            "How long this cgroup's tasks, just woken, were held up by other cgroups.",
        );
        for label in &self.victims {
            let time = self.cgroups.get(label).map_or(0, |cgroup| cgroup.after_wakeup.exported_ns);
            after_wakeup = after_wakeup.counter(&[("cgroup", label)], seconds(time));
        }
        [delay, after_wakeup, inflicted]
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use runlag_blame::Time;

    use super::*;

    const MS: u64 = 1_000_000;

    fn add(series: &mut BlockerSeries, victim: u8, blocker: u8, total_ns: u64) {
        let key = [victim, blocker].map(|number| Some(number.to_string().into()));
        series.add(
            [(key, Time { total_ns, after_wakeup_ns: total_ns, interrupted_ns: 0 })]
                .into_iter()
                .collect(),
        );
    }

    #[test]
    fn a_pair_that_matters_is_named_and_outlasts_a_quiet_spell() {
        let (mut series, start) = (BlockerSeries::default(), Instant::now());
        add(&mut series, 0, 1, 900 * MS);
        add(&mut series, 0, 2, 10 * MS);
        let mut blockers_after = |minutes: u64| {
            let now = start + Duration::from_secs(60 * minutes);
            series.scrape(["0", OTHER].into_iter(), |_| true, 10, now);
            Vec::from_iter(series.blockers().iter().map(|it| it.to_string()))
        };
        assert_eq!([blockers_after(0), blockers_after(10)], [["1"], ["1"]]);
        assert!(blockers_after(30).is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn everything_is_exported_once_within_the_budget_and_no_series_goes_back(
            rounds in prop::collection::vec(prop::collection::vec((0..4u8, 0..8u8, 0..200 * MS), 0..12), 1..30)
        ) {
            let (mut series, mut now) = (BlockerSeries::default(), Instant::now());
            let (mut added, mut exported, mut last) = (0, 0, BTreeMap::new());
            for round in rounds {
                for (victim, blocker, time) in round {
                    add(&mut series, victim, blocker, time);
                    added += u128::from(time);
                }
                now += Duration::from_secs(2);
                series.scrape(["0", "1", "2", OTHER].into_iter(), |_| true, 7, now);
                prop_assert!(series.delays().count() - 4 + 2 * series.blockers().len() <= 7);
                for (victim, blocker, time) in series.delays() {
                    let before = last.insert((victim.to_owned(), blocker.to_owned()), time).unwrap_or(0);
                    prop_assert!(time >= before);
                    exported += time - before;
                }
                prop_assert_eq!(exported, added);
            }
        }
    }
}
