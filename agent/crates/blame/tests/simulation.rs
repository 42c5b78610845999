//! A simulated scheduler that knows the truth, against the accounts that come of its switches.

use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use runlag_blame::*;
use runlag_layout::Cause;
use runlag_sched::Name;

const TASKS: u32 = 6;
const SLICE_NS: u64 = 100_000;

/// Each task is in a cgroup of its own.
struct Host;

impl Names for Host {
    fn workload(&mut self, task: TaskKey) -> Workload {
        let cgroup = Some(format!("/{}", task.cgroup).into());
        Workload { cgroup, pod: None, comm: Some(task.name.text().into()) }
    }

    fn cause(&mut self, _: TaskKey, _: TaskKey) -> Option<Cause> {
        Some(Cause::OtherCgroup)
    }

    fn quota(&mut self, _: TaskKey) -> Option<Workload> {
        Some(Workload { cgroup: Some("/pod".into()), ..Workload::default() })
    }

    fn is_under(&mut self, task: TaskKey, _: &Workload) -> bool {
        task.cgroup <= 2
    }
}

/// A sample's function is named after its time's parity.
fn finish(interval: Interval) -> ProfileBuilder {
    let stack =
        |sample: SampleId| vec![["even", "odd"][sample.time as usize % 2].into(), "main".into()];
    let stacks = interval.samples().into_iter().map(|sample| (sample, stack(sample))).collect();
    interval.finish(1_000_000, stacks)
}

fn key(tid: u32) -> TaskKey {
    TaskKey { cgroup: tid, name: Name::new(b"task") }
}

/// By the cgroups of the victim and the blocker.
type Delays = BTreeMap<(String, String), u64>;

fn delays_of(profile: &Profile) -> Delays {
    let mut delays = Delays::new();
    for entry in profile.entries() {
        let name = |workload: &Workload| workload.cgroup.as_deref().unwrap().to_owned();
        let blocker = entry.account.blocker.workload().map_or("?".into(), |it| name(it));
        *delays.entry((name(entry.account.victim), blocker)).or_default() += entry.delay_ns;
    }
    delays
}

const WHOLE: Detail = Detail { accounts: 1000, stacks: 1000 };

fn interval(accountant: &mut Accountant) -> Interval {
    Interval::new(&accountant.take(0), &Default::default(), &mut Host)
}

/// Busy tasks share two CPUs. At each step one CPU switches, or the other takes a task from its queue.
fn simulate(steps: &[(usize, bool)]) -> (Accountant, Delays) {
    let (mut accountant, mut truth) = (Accountant::default(), Delays::new());
    let mut running = [1, 2];
    let mut queues = [VecDeque::from_iter(3..=TASKS), VecDeque::new()];
    // For each waiting task, who has had its CPU so far.
    let mut waits = BTreeMap::<u32, Vec<u32>>::new();
    accountant.assume_running(0, SLICE_NS, || Some(1));
    accountant.assume_running(1, SLICE_NS, || Some(2));
    let mut now = SLICE_NS;
    for &(cpu, is_migration) in steps {
        now += SLICE_NS;
        for (queue, blocker) in queues.iter().zip(running) {
            queue.iter().for_each(|&tid| waits.entry(tid).or_default().push(blocker));
        }
        let Some(next) = queues[cpu].pop_front() else { continue };
        if is_migration {
            queues[1 - cpu].push_back(next);
            accountant.migrate(now, next, cpu as u32);
            continue;
        }
        let blockers = waits.remove(&next).unwrap();
        let delay = Delay { length_ns: blockers.len() as u64 * SLICE_NS, ..Delay::default() };
        for blocker in blockers {
            *truth.entry((format!("/{next}"), format!("/{blocker}"))).or_default() += SLICE_NS;
        }
        let prev = std::mem::replace(&mut running[cpu], next);
        queues[cpu].push_back(prev);
        accountant.switch((cpu as u32, now), (prev, key(prev)), next, Some(delay));
    }
    for (cpu, tid) in accountant.running_tasks() {
        accountant.ran_until((cpu, now), tid, key(tid));
    }
    (accountant, truth)
}

fn steps() -> impl Strategy<Value = Vec<(usize, bool)>> {
    prop::collection::vec((0..2usize, prop::bool::weighted(0.2)), 1..300)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_blocker_gets_its_true_time_through_migrations(steps in steps()) {
        let (mut accountant, truth) = simulate(&steps);
        let profile = finish(interval(&mut accountant)).build(WHOLE);
        prop_assert_eq!(delays_of(&profile), truth);
    }

    #[test]
    fn less_detail_loses_no_victims_time(steps in steps(), accounts in 1..30usize) {
        let (mut accountant, truth) = simulate(&steps);
        let builder = finish(interval(&mut accountant));
        let profile = builder.build(Detail { accounts, stacks: 1 });
        let by_victim = |delays: Delays| {
            let mut totals = BTreeMap::<_, u64>::new();
            delays.into_iter().for_each(|((victim, _), time)| *totals.entry(victim).or_default() += time);
            totals
        };
        prop_assert!(profile.is_consistent());
        prop_assert!(profile.delays().count() <= accounts.max(accounts / 2 + TASKS as usize));
        prop_assert_eq!(by_victim(delays_of(&profile)), by_victim(truth));
    }
}

/// Task 1 waits 30 ms for task 2 and then 10 ms for task 3, which is sampled each millisecond.
fn one_delay(throttled_ns: u64) -> Interval {
    const MS: u64 = 1_000_000;
    let mut accountant = Accountant::default();
    accountant.assume_running(0, MS, || Some(2));
    for sample in 0..8 {
        accountant.sample(SampleId { cpu: 0, time: (32 + sample) * MS + u64::from(sample < 6) }, 3);
    }
    accountant.switch((0, 31 * MS), (2, key(2)), 3, None);
    let delay = Delay { length_ns: 40 * MS, throttled_ns, follows_wakeup: true };
    accountant.switch((0, 41 * MS), (3, key(3)), 1, Some(delay));
    accountant.switch((0, 51 * MS), (1, key(1)), 0, None);
    interval(&mut accountant)
}

fn milliseconds(interval: Interval) -> Vec<(String, u64)> {
    let delays = delays_of(&finish(interval).build(WHOLE));
    delays.into_iter().map(|((_, blocker), time)| (blocker, time / 1_000_000)).collect()
}

#[test]
fn what_was_not_seen_is_unknown_unless_it_was_skipped_on_purpose() {
    let reconciled = |exact_ms: u64, is_sampled| {
        let mut interval = one_delay(0);
        let victim = Host.workload(key(1)).without_comm();
        let total = Total { victim, cause: Cause::OtherCgroup, delay_ns: exact_ms * 1_000_000 };
        interval.reconcile(vec![total], is_sampled);
        milliseconds(interval)
    };
    assert_eq!(reconciled(80, false), [("/2".into(), 30), ("/3".into(), 10), ("?".into(), 40)]);
    assert_eq!(reconciled(80, true), [("/2".into(), 60), ("/3".into(), 20)]);
    assert_eq!(reconciled(20, false), [("/2".into(), 15), ("/3".into(), 5)]);
}

#[test]
fn interrupted_time_comes_out_of_the_blocker_that_was_interrupted() {
    const MS: u64 = 1_000_000;
    let mut accountant = Accountant::default();
    accountant.assume_running(0, MS, || Some(2));
    accountant.switch((0, 31 * MS), (2, key(2)), 3, None);
    accountant.set_interrupted_share(0, 170);
    let delay = Delay { length_ns: 60 * MS, ..Delay::default() };
    accountant.switch((0, 61 * MS), (3, key(3)), 1, Some(delay));
    accountant.switch((0, 71 * MS), (1, key(1)), 0, None);
    let mut interval = interval(&mut accountant);
    let total = |cause, delay_ns| Total { victim: Host.workload(key(1)), cause, delay_ns };
    interval.reconcile(
        vec![total(Cause::OtherCgroup, 42 * MS), total(Cause::Interrupt, 18 * MS)],
        false,
    );
    let nobody = interval.times().filter(|(account, _)| account.blocker == Blocker::Nobody);
    assert_eq!(nobody.map(|(_, time)| time.total_ns).sum::<u64>(), 18 * MS);
    assert_eq!(milliseconds(interval), [("/2".into(), 30), ("/3".into(), 12), ("?".into(), 18)]);
}

#[test]
fn a_task_whose_switch_was_skipped_is_not_blamed_for_what_followed() {
    const MS: u64 = 1_000_000;
    let mut accountant = Accountant::default();
    accountant.assume_running(0, MS, || Some(2));
    accountant.switch((0, 11 * MS), (2, key(2)), 3, None);
    let delay = Delay { length_ns: 60 * MS, ..Delay::default() };
    accountant.switch((0, 61 * MS), (4, key(4)), 1, Some(delay));
    accountant.switch((0, 71 * MS), (1, key(1)), 0, None);
    assert_eq!(milliseconds(interval(&mut accountant)), [("/2".into(), 10), ("?".into(), 50)]);
}

#[test]
fn throttled_time_goes_to_those_who_spent_the_quota() {
    assert_eq!(milliseconds(one_delay(40_000_000)), [("/1".into(), 10), ("/2".into(), 30)]);
}

#[test]
fn samples_share_their_own_blockers_time_and_no_others() {
    let profile = finish(one_delay(0)).build(WHOLE);
    let entries = profile.entries();
    let rows = rows(&entries, By::Function);
    let rows = Vec::from_iter(rows.iter().map(|row| (row.function, row.delay_ns, row.samples)));
    assert_eq!(
        rows,
        [(None, 30_000_000, 0), (Some("odd"), 7_500_000, 6), (Some("even"), 2_500_000, 2)]
    );
}

/// Or each merge would cut it down again, and in vain.
#[test]
fn a_sum_with_one_stack_for_each_account_is_within_bounds() {
    let mut sum = ProfileBuilder::default();
    for cgroup in 0..20 {
        let victim = sum.workload(&Host.workload(key(cgroup)));
        let account = Account { victim, cause: None, blocker: Blocker::Workload(0), quota: None };
        let (account, stack) = (sum.add_delay(account, 1), sum.stack(&["leaf".into()]));
        sum.add_samples(account, stack, Samples { count: 1, weight_ns: 1 });
    }
    let before = sum.build(WHOLE);
    sum.bound(Detail { accounts: 10, stacks: 1 });
    assert_eq!(sum.build(WHOLE), before);
}
