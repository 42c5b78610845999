//! A profile cut down to what the page shows. Whatever is left out is added up, never dropped.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::time::Duration;

use runlag_api::Selection;
use runlag_blame::{Blocker, By, Entry, Row, Step, Workload, rows};
use runlag_capture::Cause;
use runlag_incident::percent;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::folded;
use super::text::{self, main_function, total_ns};

const MAX_BARS: u32 = 90;
const MAX_ROWS: usize = 100;
const MAX_STACKS: usize = 1500;
const SMALLER_STACKS: &str = "[smaller stacks]";

type Group<'a> = Vec<&'a Entry<'a>>;

#[derive(Serialize)]
pub struct Summary<'a> {
    total_ns: u64,
    bars: Vec<Value>,
    victims: Table,
    blockers: Table,
    stacks: Vec<(Vec<&'a str>, u64)>,
}

#[derive(Serialize)]
struct Table {
    rows: Vec<Value>,
    other_rows: usize,
    other_ns: u64,
}

/// Each cause's name and meaning, in the order of a [`Step`]'s delays.
pub fn causes() -> Value {
    let causes = Cause::ALL.map(Some).into_iter().chain([None]).map(|cause| {
        let (victim, blocker, entries) = (Workload::default(), Blocker::Nobody, Vec::new());
        let (quota, function) = (None, None);
        let row = Row { victim, cause, blocker, quota, function, delay_ns: 0, samples: 0, entries };
        json!({ "name": cause.map_or("unknown", Cause::name), "meaning": text::reason(&row) })
    });
    causes.collect()
}

impl<'a> Summary<'a> {
    /// `asked` is the length of the period, and `selection` the victims.
    pub fn new(
        entries: &'a [Entry<'a>],
        steps: &[Step],
        asked: Duration,
        selection: &Selection,
    ) -> Self {
        let bars = Step::join(steps, (asked / MAX_BARS).as_nanos().try_into().unwrap_or(u64::MAX));
        let bar = |step: &Step| json!({ "period": step.period, "delays_ns": step.delays_ns[..] });
        Self {
            total_ns: entries.iter().map(|entry| entry.delay_ns).sum(),
            bars: bars.iter().map(bar).collect(),
            victims: victims(entries, selection),
            blockers: blockers(entries),
            stacks: largest_stacks(entries),
        }
    }
}

/// A row for each of the largest groups of entries that have the same key.
fn table<'a, K: Hash + Ord>(
    entries: &'a [Entry<'a>],
    key: impl Fn(&'a Entry<'a>) -> K,
    row: impl Fn(&K, &Group<'a>) -> Value,
) -> Table {
    let mut groups = FxHashMap::<K, Group>::default();
    entries.iter().for_each(|entry| groups.entry(key(entry)).or_default().push(entry));
    let mut groups =
        Vec::from_iter(groups.iter().map(|(key, it)| (Reverse(total_ns(it)), key, it)));
    groups.sort_by_key(|&(delay_ns, key, _)| (delay_ns, key));
    let (shown, rest) = groups.split_at(groups.len().min(MAX_ROWS));
    Table {
        rows: shown.iter().map(|(_, key, group)| row(key, group)).collect(),
        other_rows: rest.len(),
        other_ns: rest.iter().map(|(delay_ns, ..)| delay_ns.0).sum(),
    }
}

/// By cgroup, or by name where selecting the cgroup would narrow nothing down.
fn victims<'a>(entries: &'a [Entry<'a>], selection: &Selection) -> Table {
    let cgroup_of = |entry: &'a Entry<'a>| entry.account.victim.cgroup.as_deref();
    let is_one_cgroup = entries.iter().all(|entry| cgroup_of(entry) == cgroup_of(&entries[0]));
    let is_split = |cgroup: &str| {
        is_one_cgroup || cgroup == "/" || selection.cgroup.iter().any(|typed| typed == cgroup)
    };
    let key = |entry: &'a Entry<'a>| {
        let comm = entry.account.victim.comm.as_deref();
        (cgroup_of(entry), comm.filter(|_| cgroup_of(entry).is_some_and(is_split)))
    };
    table(entries, key, |&(cgroup, comm), group| {
        let mut sum = Step::default();
        group.iter().for_each(|entry| sum.add(entry.account.cause, entry.delay_ns));
        let main = text::main_workload(group, |entry| Some(entry.account.victim));
        let largest = &rows(group.iter().copied(), By::Comm)[0];
        let share = percent(largest.delay_ns, total_ns(group));
        json!({
            "cgroup": cgroup,
            "pod": group.iter().find_map(|entry| entry.account.victim.pod.as_deref()),
            "comm": comm,
            "main_comm": main.and_then(|it| it.comm),
            "delay_ns": total_ns(group),
            "delays_ns": sum.delays_ns[..],
            "largest_part": format!("{share} {}", text::reason(largest)),
        })
    })
}

/// By cause, cgroup and name, whoever the victim was.
fn blockers<'a>(entries: &'a [Entry<'a>]) -> Table {
    let key = |entry: &'a Entry<'a>| {
        let account = entry.account.map(|it| (it.cgroup.as_deref(), it.comm.as_deref()));
        (account.cause, account.blocker, account.quota)
    };
    table(entries, key, |&(cause, blocker, quota), group| {
        let function = main_function(group);
        let pod = |entry: &&'a Entry<'a>| entry.account.blocker.workload()?.pod.as_deref();
        json!({
            "cause": cause.map_or("unknown", Cause::name),
            "cgroup": blocker.workload().and_then(|it| it.0),
            "comm": blocker.workload().and_then(|it| it.1),
            "pod": group.iter().find_map(pod),
            "quota_cgroup": quota.and_then(|it| it.0),
            "frames": folded::roots(group[0]),
            "delay_ns": total_ns(group),
            "samples": group.iter().map(|entry| entry.samples).sum::<u64>(),
            "function": function.map(|it| it.0),
            "function_share": function.map(|it| it.1),
        })
    })
}

/// Smaller stacks keep their cause and blocker, and the smallest only their cause.
fn largest_stacks<'a>(entries: &[Entry<'a>]) -> Vec<(Vec<&'a str>, u64)> {
    let mut sums = FxHashMap::<Vec<&str>, u64>::default();
    entries.iter().for_each(|it| *sums.entry(folded::frames(it)).or_default() += it.delay_ns);
    let mut stacks = Vec::from_iter(sums);
    for (limit, depth) in [(MAX_STACKS, 3), (2 * MAX_STACKS, 1)] {
        stacks.sort_unstable_by(|one, other| other.1.cmp(&one.1).then_with(|| one.0.cmp(&other.0)));
        let mut smaller = BTreeMap::<_, u64>::new();
        for (mut frames, delay_ns) in stacks.split_off(limit.min(stacks.len())) {
            if frames.len() > depth {
                frames.truncate(depth);
                frames.push(SMALLER_STACKS);
            }
            *smaller.entry(frames).or_default() += delay_ns;
        }
        stacks.extend(smaller);
    }
    stacks
}

#[cfg(test)]
mod tests {
    use runlag_blame::{Account, Detail, ProfileBuilder, Samples};

    use super::*;

    #[test]
    fn every_part_of_a_large_profile_adds_up_to_the_same_delay() {
        let mut builder = ProfileBuilder::default();
        for number in 1..=5000 {
            let [victim, blocker] = [number % 500, number].map(|it| {
                let cgroup = Some(format!("/{it}").into());
                builder.workload(&Workload { cgroup, ..Workload::default() })
            });
            let (cause, blocker) = (Some(Cause::OtherCgroup), Blocker::Workload(blocker));
            let weight_ns = if number == 7 { 1 << 20 } else { number };
            let account = Account { victim, cause, blocker, quota: None };
            let (account, stack) =
                (builder.add_delay(account, weight_ns), builder.stack(&["f".into()]));
            builder.add_samples(account, stack, Samples { count: 9, weight_ns });
        }
        let profile = builder.build(Detail { accounts: 5000, stacks: 5000 });
        let entries = profile.entries();
        let summary = Summary::new(&entries, &[], Duration::ZERO, &Selection::default());
        for table in [&summary.victims, &summary.blockers] {
            let shown: u64 = table.rows.iter().flat_map(|row| row["delay_ns"].as_u64()).sum();
            assert_eq!(shown + table.other_ns, summary.total_ns);
            assert!(table.rows[0]["cgroup"] == "/7" && table.other_rows > 0);
        }
        assert_eq!(summary.stacks.len(), 2 * MAX_STACKS + 1);
        assert_eq!(summary.stacks.iter().map(|it| it.1).sum::<u64>(), summary.total_ns);
    }
}
