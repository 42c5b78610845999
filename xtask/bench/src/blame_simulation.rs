//! How the accounting's cost and accuracy go with the number of CPUs, on a simulated scheduler that
//! knows who delayed whom. The cost leaves out reading the kernel's maps.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use runlag_blame::{
    Accountant, Delay, Interval, Names, RECORDS_PER_SECOND, TaskKey, Total, Workload, limit_per_cpu,
};
use runlag_capture::Cause;
use runlag_incident::blame_history::MINUTE_DETAIL;

use crate::blame::{CGROUPS, draws};

const SECOND_NS: u64 = 1_000_000_000;
const SECONDS: u64 = 60;
const TASKS_PER_CPU: u32 = 8;

/// Nanoseconds by the cgroups of the victim and the blocker.
type Pairs = HashMap<[u32; 2], u64>;

pub fn run(_: &Path) -> Result<()> {
    println!(
        "| CPUs | Switches a second | Read | Cost | Delay under the wrong blocker: in a second | In a minute |"
    );
    println!("|--:|--:|--:|--:|--:|--:|");
    for (cpus, rate_per_cpu) in [(2, 10_000), (8, 10_000), (16, 10_000), (64, 10_000), (64, 50_000)]
    {
        simulate(cpus, rate_per_cpu);
    }
    Ok(())
}

fn key(tid: u32) -> TaskKey {
    TaskKey { cgroup: tid % CGROUPS as u32, ..TaskKey::default() }
}

struct Numbered;

impl Names for Numbered {
    fn workload(&mut self, task: TaskKey) -> Workload {
        Workload { cgroup: Some(task.cgroup.to_string().into()), ..Workload::default() }
    }

    fn cause(&mut self, _: TaskKey, _: TaskKey) -> Option<Cause> {
        Some(Cause::OtherCgroup)
    }

    fn quota(&mut self, _: TaskKey) -> Option<Workload> {
        None
    }

    fn is_under(&mut self, _: TaskKey, _: &Workload) -> bool {
        false
    }
}

struct Switch {
    time: u64,
    cpu: u32,
    prev: u32,
    next: u32,
    delay_ns: u64,
}

/// One task runs and two wait. Now and then, for about half a second, the CPU's first task takes
/// time slices eight times as long as the others'.
struct Cpu {
    id: u32,
    now: u64,
    /// The running task and the waiting ones, each with its delay behind each of the CPU's tasks.
    queue: VecDeque<(u32, [u64; TASKS_PER_CPU as usize])>,
    is_noisy: bool,
    phase_end: u64,
}

impl Cpu {
    fn tid(&self, task: u32) -> u32 {
        1 + self.id * TASKS_PER_CPU + task
    }

    fn run_until(
        &mut self,
        end: u64,
        rate: u64,
        draw: &mut impl FnMut(u64) -> u64,
        truth: &mut Pairs,
    ) -> Vec<Switch> {
        let (mut switches, mut times) =
            (Vec::new(), [[0; TASKS_PER_CPU as usize]; TASKS_PER_CPU as usize]);
        while self.now < end {
            if self.now >= self.phase_end {
                (self.is_noisy, self.phase_end) = (!self.is_noisy, self.now + draw(SECOND_NS));
            }
            let running = self.queue[0].0;
            let length = 1 + draw(SECOND_NS * 3 / 2 / rate)
                * if self.is_noisy && running == 0 { 8 } else { 1 };
            self.now += length;
            self.queue
                .iter_mut()
                .skip(1)
                .for_each(|(_, behind)| behind[running as usize] += length);
            let mut woken = (draw(TASKS_PER_CPU.into()) as u32, [0; _]);
            while self.queue.iter().any(|&(task, _)| task == woken.0) {
                woken.0 = draw(TASKS_PER_CPU.into()) as u32;
            }
            woken.1[running as usize] = draw(length);
            self.queue.push_back(woken);
            self.queue.pop_front();
            let (next, behind) = self.queue[0];
            times[next as usize].iter_mut().zip(behind).for_each(|(sum, time)| *sum += time);
            let (prev, next, delay_ns) = (self.tid(running), self.tid(next), behind.iter().sum());
            switches.push(Switch { time: self.now, cpu: self.id, prev, next, delay_ns });
        }
        for (victim, times) in (0..).zip(times) {
            for (blocker, time) in (0..).zip(times) {
                *truth.entry([victim, blocker].map(|it| key(self.tid(it)).cgroup)).or_default() +=
                    time;
            }
        }
        switches
    }
}

/// What the agent does with one second's switches, given each victim's exact total.
fn account(
    accountant: &mut Accountant,
    switches: &[Switch],
    truth: &Pairs,
    is_sampled: bool,
) -> Interval {
    for &Switch { time, cpu, prev, next, delay_ns } in switches {
        let delay = Delay { length_ns: delay_ns, throttled_ns: 0, follows_wakeup: true };
        accountant.switch((cpu, time), (prev, key(prev)), next, Some(delay));
    }
    let mut interval = Interval::new(&accountant.take(0), &Default::default(), &mut Numbered);
    let mut totals = [0; CGROUPS as usize];
    truth.iter().for_each(|([victim, _], time)| totals[*victim as usize] += time);
    let totals = (0..).zip(totals).map(|(cgroup, delay_ns)| Total {
        victim: Numbered.workload(key(cgroup)),
        cause: Cause::OtherCgroup,
        delay_ns,
    });
    interval.reconcile(totals.collect(), is_sampled);
    interval
}

/// The percentage of all delay that is not under its true pair.
fn error(found: &Pairs, truth: &Pairs) -> f64 {
    let right: u64 =
        truth.iter().map(|(pair, &time)| time.min(*found.get(pair).unwrap_or(&0))).sum();
    100.0 - 100.0 * right as f64 / truth.values().sum::<u64>() as f64
}

fn simulate(cpus: u32, rate: u64) {
    let (mut draw, mut accountant) = (draws(1), Accountant::default());
    let queue = VecDeque::from([0, 1].map(|task| (task, [0; _])));
    let cpu = |id| Cpu { id, now: 0, queue: queue.clone(), is_noisy: id % 2 == 0, phase_end: 0 };
    let mut cpus = Vec::from_iter((0..cpus).map(cpu));
    let [mut all_found, mut all_truth] = [Pairs::new(), Pairs::new()];
    let (mut written, mut read, mut cost, mut errors) = (0, 0, Duration::ZERO, 0.0);
    for second in 1..=SECONDS {
        let (mut truth, mut switches) = (Pairs::new(), Vec::new());
        let rings = cpus
            .iter_mut()
            .map(|cpu| cpu.run_until(second * SECOND_NS, rate, &mut draw, &mut truth));
        let rings = Vec::from_iter(rings);
        let backlogs = Vec::from_iter(rings.iter().map(|ring| ring.len() as u64));
        let limit = limit_per_cpu(&backlogs, RECORDS_PER_SECOND);
        for (cpu, mut ring) in (0..).zip(rings) {
            let (all, kept) = (ring.len(), ring.len().min(limit as usize));
            if kept < all {
                accountant.lose(cpu, ring[all - kept].time);
            }
            accountant.set_weight(cpu, (kept < all).then(|| all as f64 / kept as f64));
            switches.extend(ring.drain(all - kept..));
            (written, read) = (written + all, read + kept);
        }
        switches.sort_by_key(|switch| switch.time);

        let start = Instant::now();
        let interval = account(&mut accountant, &switches, &truth, limit != u64::MAX);
        let profile = interval.finish(0, Vec::new()).build(MINUTE_DETAIL);
        cost += start.elapsed();

        let mut found = Pairs::new();
        for (account, time) in profile.delays() {
            let number = |workload: &Workload| workload.cgroup.as_ref()?.parse().ok();
            let blocker = account.blocker.workload().and_then(|it| number(it));
            let pair = [number(account.victim), blocker].map(|it| it.unwrap_or(u32::MAX));
            *found.entry(pair).or_default() += time;
        }
        errors += error(&found, &truth);
        for (sums, pairs) in [(&mut all_found, found), (&mut all_truth, truth)] {
            pairs.into_iter().for_each(|(pair, time)| *sums.entry(pair).or_default() += time);
        }
    }
    println!(
        "| {} | {} | {:.0}% | {:.2}% | {:.1}% | {:.1}% |",
        cpus.len(),
        written as u64 / SECONDS / 1000 * 1000,
        100.0 * read as f64 / written as f64,
        100.0 * cost.as_secs_f64() / SECONDS as f64,
        errors / SECONDS as f64,
        error(&all_found, &all_truth),
    );
}
