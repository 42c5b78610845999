//! Decides which long delays become incidents, so that a storm keeps its worst cases and leaves
//! room for other victims.
//!
//! The host and each cgroup have a token bucket, whose last tokens are reserved for the delays that
//! tell most. Background work has buckets of its own.

use std::time::{Duration, Instant};

use runlag_incident::minute::Delay;
use rustc_hash::FxHashMap;

use crate::support::token_bucket::TokenBucket;

/// How long an incident counts in later decisions.
const WINDOW: Duration = Duration::from_secs(600);
/// The same thread gets no second incident this soon, unless it is worse.
const REPEAT: Duration = Duration::from_secs(30);
const HOST_TOKENS: f64 = 60.0;
const GROUP_TOKENS: f64 = 8.0;

/// What a delay adds to its cgroup's recent incidents.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Novelty {
    FirstOfCgroup,
    WorstOfCgroup,
    /// The first or the worst of the tasks of its name.
    WorstOfName,
    WorstOfThread,
    Ordinary,
    Repeat,
}

struct Admitted {
    time: Instant,
    tid: u32,
    comm: Option<String>,
    delay_ns: u64,
}

fn novelty(delay: Delay, recent: &[Admitted], now: Instant) -> Novelty {
    let is_worse = |than: &Admitted| delay.delay_ns >= than.delay_ns + than.delay_ns.div_ceil(20);
    let mut of_thread = recent.iter().filter(|it| it.tid == delay.tid);
    if recent.is_empty() {
        Novelty::FirstOfCgroup
    } else if recent.iter().all(is_worse) {
        Novelty::WorstOfCgroup
    } else if recent.iter().filter(|it| it.comm.as_deref() == delay.comm).all(is_worse) {
        Novelty::WorstOfName
    } else if of_thread.clone().all(is_worse) {
        Novelty::WorstOfThread
    } else if of_thread.any(|it| now - it.time < REPEAT) {
        Novelty::Repeat
    } else {
        Novelty::Ordinary
    }
}

/// How many tokens of the host's, and of the cgroup's, a delay must leave to others.
/// `None` if it is not kept however many there are.
fn reserve(novelty: Novelty, earlier_of_name: usize) -> Option<(f64, f64)> {
    match novelty {
        Novelty::FirstOfCgroup => Some((0.0, 0.0)),
        // A name whose delays keep growing must not take the last tokens, one after the other.
        Novelty::WorstOfName if earlier_of_name < 3 => Some((15.0, 0.0)),
        Novelty::WorstOfName | Novelty::WorstOfThread => Some((30.0, 2.0)),
        Novelty::Ordinary => Some((30.0, 3.0)),
        Novelty::WorstOfCgroup | Novelty::Repeat => None,
    }
}

struct Group {
    tokens: TokenBucket,
    recent: Vec<Admitted>,
}

struct Buckets {
    host: TokenBucket,
    /// Only those with a recent incident, so the host's bucket bounds how fast they can grow.
    groups: FxHashMap<String, Group>,
}

pub struct Admission {
    /// For ordinary work, and for background work.
    buckets: [Buckets; 2],
}

impl Admission {
    pub fn new(now: Instant) -> Self {
        let buckets = [1.0 / 3.0, 1.0 / 30.0].map(|per_second| Buckets {
            host: TokenBucket::new(HOST_TOKENS, per_second, now),
            groups: FxHashMap::default(),
        });
        Self { buckets }
    }

    pub fn has_incidents(&self, group: &str, is_background: bool) -> bool {
        self.buckets[usize::from(is_background)].groups.contains_key(group)
    }

    /// Whether to keep this delay, which then counts in later decisions.
    pub fn admit(&mut self, path: &str, delay: Delay, now: Instant) -> bool {
        let Buckets { host, groups } = &mut self.buckets[usize::from(delay.is_background)];
        let (path, mut group) = groups.remove_entry(path).unwrap_or_else(|| {
            let tokens = TokenBucket::new(GROUP_TOKENS, 1.0 / 30.0, now);
            (path.into(), Group { tokens, recent: Vec::new() })
        });
        group.recent.retain(|it| now - it.time <= WINDOW);
        let novelty = novelty(delay, &group.recent, now);
        let of_name = group.recent.iter().filter(|it| it.comm.as_deref() == delay.comm).count();
        let is_paid = reserve(novelty, of_name).is_some_and(|(of_host, of_group)| {
            host.left(now) >= of_host + 1.0 && group.tokens.left(now) >= of_group + 1.0
        });
        if is_paid {
            host.spend(1.0);
            group.tokens.spend(1.0);
        }
        // A new worst needs no token: each is 5% above the last, so there cannot be many.
        let is_admitted = is_paid || novelty == Novelty::WorstOfCgroup;
        if is_admitted {
            let Delay { tid, comm, delay_ns, .. } = delay;
            group.recent.push(Admitted { time: now, tid, comm: comm.map(String::from), delay_ns });
        }
        if !group.recent.is_empty() {
            groups.insert(path, group);
        }
        is_admitted
    }

    /// Forgets the cgroups that have had no incident lately.
    pub fn expire(&mut self, now: Instant) {
        for buckets in &mut self.buckets {
            buckets.groups.retain(|_, group| group.recent.iter().any(|it| now - it.time <= WINDOW));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn seeded() -> ProptestConfig {
        let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
        ProptestConfig { rng_seed, failure_persistence: None, ..Default::default() }
    }

    fn delay(comm: &str, tid: u32, delay_ns: u64) -> Delay<'_> {
        Delay { tid, comm: Some(comm), delay_ns, is_background: false }
    }

    #[test]
    fn a_storm_is_thinned_and_leaves_room_for_a_quiet_cgroup() {
        let start = Instant::now();
        let mut admission = Admission::new(start);
        let at = |tick: u32| start + Duration::from_millis(tick.into());
        let kept = (0..60_000).filter(|&tick| {
            admission.admit(&format!("/storm{}", tick % 20), delay("job", tick, 100), at(tick))
        });
        assert_eq!(kept.count(), 49);
        assert!(admission.admit("/quiet", delay("api", 1, 60), at(60_000)));
    }

    #[test]
    fn a_new_worst_is_kept_when_the_host_has_no_token_left() {
        let now = Instant::now();
        let mut admission = Admission::new(now);
        assert!(admission.admit("/api", delay("api", 1, 67), now));
        let storm =
            (0..100).filter(|n| admission.admit(&format!("/{n}"), delay("job", 2, 99), now));
        assert_eq!(storm.count(), 59);
        assert!(admission.admit("/api", delay("api", 1, 244), now));
        assert!(!admission.admit("/api", delay("api", 1, 250), now));
    }

    /// Seconds since the one before, cgroup, tid, length, and whether it is background work.
    fn arrivals() -> impl Strategy<Value = Vec<(u64, u32, u32, u64, bool)>> {
        let pause = prop_oneof![20 => Just(0), 3 => 0..10u64, 1 => 0..400u64];
        prop::collection::vec((pause, 0..30u32, 0..6u32, 50..5000u64, any::<bool>()), 1..600)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn five_percent_above_the_recent_worst_is_always_kept(arrivals in arrivals()) {
            let mut now = Instant::now();
            let (mut admission, mut kept) = (Admission::new(now), Vec::new());
            for (pause, group, tid, length, _) in arrivals {
                now += Duration::from_secs(pause);
                kept.retain(|&(time, _, _)| now - time <= WINDOW);
                let worst = kept.iter().filter(|it| it.1 == group).map(|it| it.2).max();
                if admission.admit(&group.to_string(), delay("task", tid, length), now) {
                    kept.push((now, group, length));
                } else {
                    prop_assert!(worst.is_none_or(|worst| length * 100 < worst * 105));
                }
            }
        }

        #[test]
        fn background_work_changes_nothing_for_other_work(arrivals in arrivals()) {
            let mut now = Instant::now();
            let (mut mixed, mut alone) = (Admission::new(now), Admission::new(now));
            for (pause, group, tid, length, is_background) in arrivals {
                now += Duration::from_secs(pause);
                let delay = Delay { is_background, ..delay("task", tid, length) };
                let is_kept = mixed.admit(&group.to_string(), delay, now);
                if !is_background {
                    prop_assert_eq!(is_kept, alone.admit(&group.to_string(), delay, now));
                }
            }
        }

        #[test]
        fn a_noisy_pool_leaves_room_for_the_server_beside_it(arrivals in arrivals()) {
            let mut now = Instant::now();
            let mut admission = Admission::new(now);
            for (pause, _, tid, length, _) in arrivals {
                now += Duration::from_secs(pause);
                admission.admit("/", delay("pool", tid, 1000 + length), now);
            }
            prop_assert!(admission.admit("/", delay("api", 99, 60), now));
            prop_assert!(admission.admit("/", delay("api", 99, 200), now));
        }
    }
}
