//! Decides which incidents a full store gives up.
//!
//! - Background work's incidents go first, and a new one never displaces other work's.
//! - Otherwise the one with the highest age times rank goes. A cgroup's worst delay has rank 1, and
//!   each task's worst ranks before any task's second worst. So old evidence goes first, and a
//!   storm mostly displaces itself.
//! - A cgroup's worst delay goes last of its incidents. For a day, the worst of each task name
//!   stays while another name in the cgroup has several.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;

/// Added to every age, so that rank decides among incidents of the same minute.
const BASE_AGE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);

/// What the decision needs to know of an incident.
#[derive(Clone, Debug)]
pub struct Entry {
    pub id: u64,
    pub time: SystemTime,
    pub group: Option<String>,
    pub comm: Option<String>,
    pub tid: u32,
    pub delay_ns: u64,
    pub is_slow_call: bool,
    pub is_background: bool,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub incidents: usize,
    pub bytes: u64,
}

impl Entry {
    pub fn age(&self, now: SystemTime) -> Duration {
        // One from the future, after the clock was set back, must not stay for ever.
        now.duration_since(self.time).unwrap_or_else(|ahead| ahead.duration())
    }
}

/// The incidents to remove so that the rest, and `new`, fit. `None` if `new` cannot be given room.
pub fn plan(
    stored: &[Entry],
    new: Option<&Entry>,
    capacity: Capacity,
    now: SystemTime,
) -> Option<Vec<u64>> {
    let new_id = new.map(|new| new.id);
    let mut kept: Vec<_> = stored.iter().filter(|it| Some(it.id) != new_id).chain(new).collect();
    let mut evicted = Vec::new();
    while kept.len() > capacity.incidents
        || kept.iter().map(|entry| entry.bytes).sum::<u64>() > capacity.bytes
    {
        let mut id = choose(&kept, true, new_id, now);
        if id.is_none() && !new.is_some_and(|new| new.is_background) {
            id = choose(&kept, false, new_id, now);
        }
        let id = id?;
        kept.retain(|entry| entry.id != id);
        evicted.push(id);
    }
    Some(evicted)
}

/// The next to go among background work's incidents, or among the others.
fn choose(kept: &[&Entry], is_background: bool, new: Option<u64>, now: SystemTime) -> Option<u64> {
    let mut groups = FxHashMap::<_, Vec<_>>::default();
    for &entry in kept.iter().filter(|entry| entry.is_background == is_background) {
        groups.entry(&entry.group).or_default().push(entry);
    }
    let candidates = groups.into_values().flat_map(|group| score(group, now));
    let candidates = candidates.filter(|it| Some(it.id) != new);
    candidates.max_by_key(|it| (Reverse(it.protection), it.score, Reverse(it.id))).map(|it| it.id)
}

struct Candidate {
    id: u64,
    /// It goes only once nothing with less protection is left.
    protection: (bool, bool),
    score: u128,
}

/// Scores the incidents of one cgroup.
fn score(mut group: Vec<&Entry>, now: SystemTime) -> Vec<Candidate> {
    // A slow call's length is no delay, and is not compared with one.
    group.sort_by_key(|entry| (entry.is_slow_call, Reverse(entry.delay_ns), Reverse(entry.id)));
    let (mut of_task, mut of_name) = (FxHashMap::default(), FxHashMap::default());
    let mut ranked = Vec::new();
    for entry in &group {
        let in_task = of_task.entry((entry.tid, entry.is_slow_call)).or_insert(0);
        let in_name = of_name.entry((&entry.comm, entry.is_slow_call)).or_insert(0);
        ranked.push((*in_task, *in_name, entry));
        *in_task += 1;
        *in_name += 1;
    }
    ranked.sort_by_key(|&(in_task, in_name, _)| (in_task, in_name));
    let has_repeats = of_name.len() < group.len();
    let candidate = |((_, in_name, entry), rank): ((u32, u32, &&Entry), u128)| {
        let age = entry.age(now);
        let is_worst_of_several = rank == 1 && group.len() > 1;
        let is_recent_worst_of_name = in_name == 0 && has_repeats && age < DAY;
        Candidate {
            id: entry.id,
            protection: (is_worst_of_several, is_recent_worst_of_name),
            score: age.saturating_add(BASE_AGE).as_millis() * rank,
        }
    };
    ranked.into_iter().zip(1..).map(candidate).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn now() -> SystemTime {
        SystemTime::UNIX_EPOCH + 1000 * DAY
    }

    fn entry(id: u64, group: u64, tid: u32, delay_ns: u64, age: Duration) -> Entry {
        Entry {
            id,
            time: now() - age,
            group: Some(format!("/{group}")),
            comm: Some(format!("task{tid}")),
            tid,
            delay_ns,
            is_slow_call: false,
            is_background: false,
            bytes: 1,
        }
    }

    /// Adds an incident to a store that has no room for more.
    fn add(stored: &mut Vec<Entry>, new: Entry) -> Option<Vec<u64>> {
        let capacity = Capacity { incidents: stored.len(), bytes: u64::MAX };
        let evicted = plan(stored, Some(&new), capacity, now())?;
        stored.retain(|entry| !evicted.contains(&entry.id));
        stored.push(new);
        Some(evicted)
    }

    #[test]
    fn dead_pods_make_room_for_a_live_cgroup_oldest_first() {
        for age in [6 * DAY, DAY / 2, DAY / 24] {
            let dead = |id| entry(id, id, 1, 900, age - Duration::from_secs(id / 10));
            let mut stored: Vec<_> = (1..=1000).map(dead).collect();
            for n in 1..=20 {
                let live = entry(1000 + n, 0, 1, 60, Duration::ZERO);
                assert_eq!(add(&mut stored, live), Some(vec![n]));
            }
        }
    }

    #[test]
    fn a_storm_displaces_neither_its_worst_nor_a_quiet_task_nor_a_quiet_cgroup() {
        let (hour, minute) = (DAY / 24, DAY / 1440);
        let mut stored = vec![entry(1, 1, 1, 60, 10 * minute), entry(2, 2, 2, 60, 20 * hour)];
        stored.push(entry(3, 2, 3, 900, hour));
        stored.extend((4..30).map(|id| entry(id, 2, 3, 100 + id, minute)));
        for id in 30..200 {
            add(&mut stored, entry(id, 2, 3, 100 + id, Duration::ZERO)).unwrap();
        }
        assert_eq!(Vec::from_iter(stored[..3].iter().map(|it| it.id)), [1, 2, 3]);
    }

    #[test]
    fn a_slow_call_is_kept_and_so_is_its_cgroups_worst_delay() {
        let mut stored = vec![entry(1, 1, 1, 200, DAY / 2), entry(2, 1, 1, 60, DAY / 4)];
        for id in 3..10 {
            let call = Entry { is_slow_call: true, ..entry(id, 1, 1, 5000, Duration::ZERO) };
            assert_eq!(add(&mut stored, call), Some(vec![id - 1]));
        }
    }

    fn entries() -> impl Strategy<Value = Vec<Entry>> {
        let one = (0..4u64, 0..4u32, 1..1000u64, 0..200_000u64, any::<[bool; 3]>(), 1..5u64);
        prop::collection::vec(one, 2..40).prop_map(|all| {
            let make = |((group, tid, delay, age, [a, b, c], bytes), id): (
                (_, _, _, _, [bool; 3], _),
                _,
            )| Entry {
                is_background: a && b,
                is_slow_call: !a && b && c,
                bytes,
                ..entry(id, group, tid, delay, Duration::from_secs(age))
            };
            all.into_iter().zip(1..).map(make).collect()
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_rest_fits_and_holds_the_new_one(mut stored in entries(), bytes in 4..80u64) {
            let (new, capacity) = (stored.pop().unwrap(), Capacity { incidents: 20, bytes });
            let Some(evicted) = plan(&stored, Some(&new), capacity, now()) else {
                prop_assert!(new.is_background);
                return Ok(());
            };
            prop_assert!(!evicted.contains(&new.id));
            let rest = Vec::from_iter(stored.iter().filter(|it| !evicted.contains(&it.id)));
            let size = new.bytes + rest.iter().map(|it| it.bytes).sum::<u64>();
            prop_assert!(rest.len() < 20 && size <= bytes);
            // The last one had to go.
            if let Some(last) = stored.iter().find(|it| Some(&it.id) == evicted.last()) {
                prop_assert!(rest.len() == 19 || size + last.bytes > bytes);
            }
        }

        #[test]
        fn background_work_changes_nothing_for_other_work(all in entries(), bytes in 4..40u64) {
            let survivors = |arrivals: Vec<Entry>| {
                let (mut stored, capacity) = (Vec::new(), Capacity { incidents: 10, bytes });
                for new in arrivals {
                    if let Some(evicted) = plan(&stored, Some(&new), capacity, now()) {
                        stored.retain(|it| !evicted.contains(&it.id));
                        stored.push(new);
                    }
                }
                Vec::from_iter(stored.iter().filter(|it| !it.is_background).map(|it| it.id))
            };
            let alone = all.iter().filter(|it| !it.is_background).cloned().collect();
            prop_assert_eq!(survivors(all), survivors(alone));
        }

        #[test]
        fn a_cgroups_worst_delay_goes_after_its_others(mut stored in entries()) {
            stored.retain(|it| !it.is_background);
            while !stored.is_empty() {
                let capacity = Capacity { incidents: stored.len() - 1, bytes: u64::MAX };
                let id = plan(&stored, None, capacity, now()).unwrap()[0];
                let gone = stored.remove(stored.iter().position(|it| it.id == id).unwrap());
                let rest = Vec::from_iter(stored.iter().filter(|it| it.group == gone.group));
                let has_worse = rest.iter().any(|it| !it.is_slow_call && it.delay_ns >= gone.delay_ns);
                prop_assert!(gone.is_slow_call || rest.is_empty() || has_worse);
            }
        }
    }
}
