//! Turns the accountant's charges for one interval into named accounts that add up to the kernel's
//! exact totals.

use runlag_layout::Cause;
use runlag_symbols::Function;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::account::{Account, Blocker};
use crate::accountant::{Charges, SampleId, Time};
use crate::builder::ProfileBuilder;
use crate::profile::Samples;
use crate::task::{Occupant, TaskKey, Workload};

/// What only the source of the events can say.
pub trait Names {
    fn workload(&mut self, task: TaskKey) -> Workload;
    /// The cause when `blocker` has the CPU that `victim` waits for.
    fn cause(&mut self, victim: TaskKey, blocker: TaskKey) -> Option<Cause>;
    /// The cgroup whose quota throttled this task.
    fn quota(&mut self, victim: TaskKey) -> Option<Workload>;
    fn is_under(&mut self, task: TaskKey, quota: &Workload) -> bool;
}

/// A cgroup's delay of one cause, as the kernel side counted it.
pub struct Total {
    pub victim: Workload,
    pub cause: Cause,
    pub delay_ns: u64,
}

/// The accounts of one interval.
#[derive(Default)]
pub struct Interval {
    builder: ProfileBuilder,
    workloads: Vec<Workload>,
    numbers: FxHashMap<TaskKey, u32>,
    times: FxHashMap<Account<u32>, Time>,
    /// With the number of sampling periods that each stands for.
    samples: Vec<(Account<u32>, SampleId, f64)>,
}

impl Interval {
    /// `earlier_run_ns` is from the interval before, in which a quota may have been spent.
    pub fn new(
        charges: &Charges,
        earlier_run_ns: &FxHashMap<TaskKey, u64>,
        names: &mut impl Names,
    ) -> Self {
        let mut interval = Self::default();
        for (&(victim, occupant), &time) in &charges.delays {
            let account = interval.account(victim, occupant, names);
            *interval.times.entry(account).or_default() += time;
        }
        for it in &charges.blocking_samples {
            let account = interval.account(it.victim, Occupant::Task(it.blocker), names);
            interval.samples.push((account, it.sample, it.weight));
        }
        let mut spenders = FxHashMap::default();
        for (&victim, &time) in &charges.throttled {
            let quota = names.quota(victim);
            let spenders = spenders.entry(quota.clone()).or_insert_with(|| {
                let of = |quota| spenders_of(quota, charges, earlier_run_ns, names);
                quota.as_ref().map(of).unwrap_or_default()
            });
            let quota = quota.map(|quota| interval.number_of(quota));
            let victim = interval.number(victim, names);
            let account =
                Account { victim, cause: Some(Cause::Throttled), blocker: Blocker::Unknown, quota };
            interval.share_throttling(account, time, spenders, names);
        }
        interval
    }

    /// Makes each cgroup's delay of each cause what the kernel side counted. What was not seen is
    /// filed as unknown, unless `is_sampled` says that only a part was looked at on purpose.
    pub fn reconcile(&mut self, totals: Vec<Total>, is_sampled: bool) {
        let mut groups = FxHashMap::<_, (u64, Vec<&mut Time>)>::default();
        for (account, time) in &mut self.times {
            let cgroup = self.workloads[account.victim as usize].cgroup.clone();
            groups.entry((cgroup, account.cause)).or_default().1.push(time);
        }
        for total in &totals {
            groups.entry((total.victim.cgroup.clone(), Some(total.cause))).or_default().0 +=
                total.delay_ns;
        }
        let mut unexplained = FxHashMap::default();
        for (key, (exact_ns, mut times)) in groups {
            unexplained.insert(key, fit(&mut times, exact_ns, is_sampled));
        }
        for Total { victim, cause, .. } in totals {
            let key = (victim.cgroup.clone(), Some(cause));
            let Some(total_ns @ 1..) = unexplained.remove(&key) else { continue };
            let blocker = match cause {
                Cause::IdleCpu | Cause::Interrupt | Cause::Steal => Blocker::Nobody,
                Cause::OwnCgroup | Cause::OtherCgroup | Cause::KernelThread | Cause::Throttled => {
                    Blocker::Unknown
                }
            };
            let account = Account {
                victim: self.number_of(victim),
                cause: Some(cause),
                blocker,
                quota: None,
            };
            *self.times.entry(account).or_default() += Time { total_ns, ..Time::default() };
        }
        self.times.retain(|_, time| time.total_ns > 0);
    }

    pub fn times(&self) -> impl Iterator<Item = (Account<&Workload>, Time)> {
        let named = |number: u32| &self.workloads[number as usize];
        self.times.iter().map(move |(account, &time)| (account.map(named), time))
    }

    /// The samples that speak for some delay, and so are worth naming.
    pub fn samples(&self) -> FxHashSet<SampleId> {
        self.samples.iter().map(|&(_, sample, _)| sample).collect()
    }

    /// `stacks` are innermost first, and `period_ns` is the time between two samples of a CPU.
    pub fn finish(
        mut self,
        period_ns: u64,
        stacks: Vec<(SampleId, Vec<Function>)>,
    ) -> ProfileBuilder {
        for (&account, time) in &self.times {
            self.builder.add_delay(account, time.total_ns);
        }
        let stacks: FxHashMap<_, _> = stacks
            .iter()
            .map(|(sample, functions)| (sample, self.builder.stack(functions)))
            .collect();
        for (account, sample, periods) in &self.samples {
            if let (Some(&stack), true) = (stacks.get(sample), self.times.contains_key(account)) {
                let weight_ns = (periods * period_ns as f64) as u64;
                let account = self.builder.add_delay(*account, 0);
                self.builder.add_samples(account, stack, Samples { count: 1, weight_ns });
            }
        }
        self.builder
    }

    fn account(
        &mut self,
        victim: TaskKey,
        occupant: Occupant,
        names: &mut impl Names,
    ) -> Account<u32> {
        let (cause, blocker) = match occupant {
            Occupant::Task(task) => {
                (names.cause(victim, task), Blocker::Workload(self.number(task, names)))
            }
            Occupant::Idle => (Some(Cause::IdleCpu), Blocker::Nobody),
            Occupant::Unknown => (None, Blocker::Unknown),
        };
        Account { victim: self.number(victim, names), cause, blocker, quota: None }
    }

    /// Shares throttled time among those who spent the quota, by their time on a CPU.
    fn share_throttling(
        &mut self,
        account: Account<u32>,
        time: Time,
        spenders: &FxHashMap<TaskKey, Spender>,
        names: &mut impl Names,
    ) {
        if spenders.is_empty() {
            *self.times.entry(account).or_default() += time;
        }
        let spent_ns = spenders.values().map(|spender| spender.run_ns).sum();
        for (&task, spender) in spenders {
            let account =
                Account { blocker: Blocker::Workload(self.number(task, names)), ..account };
            let part = time.scaled(spender.run_ns, spent_ns);
            *self.times.entry(account).or_default() += part;
            let periods = part.total_ns as f64 / spender.sampled_ns.max(1) as f64;
            self.samples.extend(spender.samples.iter().map(|&sample| (account, sample, periods)));
        }
    }

    fn number(&mut self, task: TaskKey, names: &mut impl Names) -> u32 {
        if let Some(&number) = self.numbers.get(&task) {
            return number;
        }
        let number = self.number_of(names.workload(task));
        self.numbers.insert(task, number);
        number
    }

    fn number_of(&mut self, workload: Workload) -> u32 {
        let number = self.builder.workload(&workload);
        if number as usize == self.workloads.len() {
            self.workloads.push(workload);
        }
        number
    }
}

/// A task that ran under a quota.
#[derive(Default)]
struct Spender {
    /// In this interval and the one before.
    run_ns: u64,
    /// In this interval, which its samples are from.
    sampled_ns: u64,
    samples: Vec<SampleId>,
}

fn spenders_of(
    quota: &Workload,
    charges: &Charges,
    earlier_run_ns: &FxHashMap<TaskKey, u64>,
    names: &mut impl Names,
) -> FxHashMap<TaskKey, Spender> {
    let mut spenders = FxHashMap::<TaskKey, Spender>::default();
    for (&task, &run_ns) in earlier_run_ns.iter().chain(&charges.run_ns) {
        if run_ns > 0 && names.is_under(task, quota) {
            let spender = spenders.entry(task).or_default();
            spender.run_ns += run_ns;
            spender.sampled_ns = charges.run_ns.get(&task).copied().unwrap_or(0);
        }
    }
    for (task, sample) in &charges.running_samples {
        if let Some(spender) = spenders.get_mut(task) {
            spender.samples.push(*sample);
        }
    }
    spenders
}

impl Time {
    fn scaled(self, numerator: u64, denominator: u64) -> Self {
        let scale = |time| {
            (u128::from(time) * u128::from(numerator) / u128::from(denominator.max(1))) as u64
        };
        Self {
            total_ns: scale(self.total_ns),
            after_wakeup_ns: scale(self.after_wakeup_ns),
            interrupted_ns: scale(self.interrupted_ns),
        }
    }
}

/// Scales the times that were seen to their exact total, and returns what they cannot stand for.
///
/// The total leaves interrupts and steal out, so those who were interrupted give up time first.
fn fit(times: &mut [&mut Time], exact_ns: u64, is_sampled: bool) -> u64 {
    let sum = |times: &[&mut Time]| {
        let mut sum = Time::default();
        times.iter().for_each(|time| sum += **time);
        sum
    };
    let seen = sum(times);
    let mut explained_ns = explained_part(seen.total_ns, exact_ns, is_sampled);
    let unexplained_ns = exact_ns - explained_ns;
    // A part of the switches says little about how much is too much.
    let excess_ns = if is_sampled { u64::MAX } else { seen.total_ns.saturating_sub(exact_ns) };
    // Something has to be left to scale.
    let taken_ns = excess_ns.min(seen.interrupted_ns).min(seen.total_ns - seen.total_ns / 256);
    for time in times.iter_mut() {
        let own_ns = time.scaled(taken_ns, seen.interrupted_ns).interrupted_ns;
        **time = time.scaled(time.total_ns - own_ns, time.total_ns);
    }
    // By how much is still to be shared, so that rounding leaves nothing over.
    let mut left_ns = sum(times).total_ns;
    for time in times {
        let scaled = time.scaled(explained_ns, left_ns);
        left_ns -= time.total_ns;
        explained_ns -= scaled.total_ns;
        **time = scaled;
    }
    unexplained_ns + explained_ns
}

/// How much of an exact total may be shared like the part that was seen.
fn explained_part(seen_ns: u64, exact_ns: u64, is_sampled: bool) -> u64 {
    // Read in full, the two differ only by rounding and by the delays that end between two readings.
    let most = if is_sampled { seen_ns.saturating_mul(4) } else { seen_ns + seen_ns / 50 };
    if exact_ns <= most { exact_ns } else { seen_ns }
}
