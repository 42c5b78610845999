//! Follows switches and migrations in time order, and charges each delay to whoever had the CPU.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::task::{Occupant, TaskKey};
use crate::timeline::Timeline;

/// Each CPU remembers as many stack samples as the kernel side does.
const MAX_SAMPLES: usize = 512;
/// A task that has moved and not been seen to run since is forgotten after this long.
const MIGRATION_MEMORY_NS: u64 = 60_000_000_000;
/// Like the kernel side, a delay shorter than this is charged on the CPU that ends it.
const BRIEF_NS: u64 = 50_000;
const MAX_MIGRATIONS_PER_DELAY: usize = 256;

/// The delay that a task ends by getting a CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delay {
    pub length_ns: u64,
    /// The part that a CPU quota caused.
    pub throttled_ns: u64,
    /// False if the task had been preempted.
    pub follows_wakeup: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub total_ns: u64,
    /// The part in delays that followed a wakeup. A CPU hog has little, and a server much.
    pub after_wakeup_ns: u64,
    /// Roughly the part in which the blocker had the CPU in name only, because of interrupts or steal.
    pub interrupted_ns: u64,
}

impl Time {
    #[inline]
    fn weighted(time_ns: u64, weight: f64, follows_wakeup: bool) -> Self {
        let total_ns = weighted(time_ns, weight);
        Self {
            total_ns,
            after_wakeup_ns: if follows_wakeup { total_ns } else { 0 },
            interrupted_ns: 0,
        }
    }
}

#[inline]
fn weighted(time_ns: u64, weight: f64) -> u64 {
    if weight == 1.0 { time_ns } else { (time_ns as f64 * weight) as u64 }
}

impl std::ops::AddAssign for Time {
    #[inline]
    fn add_assign(&mut self, more: Self) {
        self.total_ns += more.total_ns;
        self.after_wakeup_ns += more.after_wakeup_ns;
        self.interrupted_ns += more.interrupted_ns;
    }
}

/// A stack sample, by where and when it was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SampleId {
    pub cpu: u32,
    pub time: u64,
}

/// A stack sample that was taken while `victim` waited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockingSample {
    pub victim: TaskKey,
    pub blocker: TaskKey,
    pub sample: SampleId,
    pub weight: f64,
}

/// What has been charged since the last [`Accountant::take`].
#[derive(Default)]
pub struct Charges {
    /// By victim, and by what had its CPU. Throttled time is not here.
    pub delays: FxHashMap<(TaskKey, Occupant), Time>,
    pub throttled: FxHashMap<TaskKey, Time>,
    pub blocking_samples: Vec<BlockingSample>,
    /// Time on a CPU, and the samples of it, for finding who spent a quota.
    pub run_ns: FxHashMap<TaskKey, u64>,
    pub running_samples: Vec<(TaskKey, SampleId)>,
}

#[derive(Clone, Copy)]
struct Migration {
    time: u64,
    from: u32,
}

struct Running {
    tid: u32,
    /// Charged when the task's name and cgroup are known, which a switch gives as it leaves.
    delay: Option<Delay>,
    migrations: Vec<Migration>,
}

/// The part of a delay that was spent on one CPU.
struct Wait {
    victim: TaskKey,
    span: Range<u64>,
    follows_wakeup: bool,
    weight: f64,
}

struct Sample {
    time: u64,
    tid: u32,
    task: Option<TaskKey>,
}

#[derive(Default)]
struct Cpu {
    timeline: Timeline,
    running: Option<Running>,
    /// Of tasks that have moved away from behind the running one.
    waits: Vec<Wait>,
    samples: VecDeque<Sample>,
    /// How many of the last samples lie past the timeline's end.
    new_samples: usize,
    /// Only one in this many of the CPU's switches is being read, if that is known to be so.
    weight: Option<f64>,
    /// Of the latest time slice, out of 255.
    interrupted_share: u8,
}

#[derive(Default)]
pub struct Accountant {
    cpus: Vec<Cpu>,
    migrations: FxHashMap<u32, Vec<Migration>>,
    charges: Charges,
}

impl Accountant {
    /// `prev` is the task that leaves, and `next_delay` that of the one that comes. Tid 0 is idle.
    #[inline]
    pub fn switch(
        &mut self,
        (cpu, time): (u32, u64),
        (prev_tid, prev): (u32, TaskKey),
        next_tid: u32,
        next_delay: Option<Delay>,
    ) {
        self.ran_until((cpu, time), prev_tid, prev);
        let migrations = match self.migrations.is_empty() {
            true => Vec::new(),
            false => self.migrations.remove(&next_tid).unwrap_or_default(),
        };
        self.cpu(cpu).running = Some(Running { tid: next_tid, delay: next_delay, migrations });
    }

    /// Says who the task is that has had a CPU since its last switch.
    #[inline]
    pub fn ran_until(&mut self, (cpu, time): (u32, u64), tid: u32, task: TaskKey) {
        let state = self.cpu(cpu);
        let since = state.timeline.end();
        // Another tid means that a switch is missing.
        let Some(running) = state.running.as_mut().filter(|running| running.tid == tid) else {
            return self.lose(cpu, time);
        };
        if tid == 0 {
            return self.extend(cpu, time, tid, Occupant::Idle);
        }
        let weight = state.weight.unwrap_or(1.0);
        if let Some(delay) = running.delay.take() {
            let migrations = std::mem::take(&mut running.migrations);
            self.charge_delay(task, delay, (cpu, since), &migrations, weight);
        }
        *self.charges.run_ns.entry(task).or_default() +=
            weighted(time.saturating_sub(since), weight);
        self.extend(cpu, time, tid, Occupant::Task(task));
    }

    pub fn migrate(&mut self, time: u64, tid: u32, from: u32) {
        let migrations = self.migrations.entry(tid).or_default();
        if migrations.len() < MAX_MIGRATIONS_PER_DELAY {
            migrations.push(Migration { time, from });
        }
    }

    /// Says that nothing is known of a CPU from its last switch until `time`.
    pub fn lose(&mut self, cpu: u32, time: u64) {
        self.cpu(cpu).running = None;
        self.extend(cpu, time, 0, Occupant::Unknown);
    }

    /// Asks which task has a CPU at `time`, if no switch has said so.
    pub fn assume_running(&mut self, cpu: u32, time: u64, find_tid: impl FnOnce() -> Option<u32>) {
        if self.cpu(cpu).running.is_none()
            && let Some(tid) = find_tid()
        {
            self.lose(cpu, time);
            self.cpu(cpu).running = Some(Running { tid, delay: None, migrations: Vec::new() });
        }
    }

    /// Says that from now on one in `weight` of a CPU's switches is read, or with `None` all.
    pub fn set_weight(&mut self, cpu: u32, weight: Option<f64>) {
        self.cpu(cpu).weight = weight;
    }

    /// Says how much of the time slice that ends next went to interrupts and steal, out of 255.
    #[inline]
    pub fn set_interrupted_share(&mut self, cpu: u32, share: u8) {
        self.cpu(cpu).interrupted_share = share;
    }

    /// A CPU's samples must come in order, and before the switches that follow them.
    pub fn sample(&mut self, SampleId { cpu, time }: SampleId, tid: u32) {
        let state = self.cpu(cpu);
        if state.samples.len() == MAX_SAMPLES {
            state.samples.pop_front();
        }
        state.samples.push_back(Sample { time, tid, task: None });
        state.new_samples = state.samples.len().min(state.new_samples + 1);
    }

    /// Each CPU's running task, for [`Self::ran_until`]. What it waited, and what others waited
    /// behind it, is not charged before that or its next switch.
    pub fn running_tasks(&self) -> Vec<(u32, u32)> {
        let cpus = (0..).zip(&self.cpus);
        cpus.filter_map(|(cpu, state)| Some((cpu, state.running.as_ref()?.tid))).collect()
    }

    pub fn take(&mut self, now: u64) -> Charges {
        // An offline CPU has no next switch.
        for cpu in 0..self.cpus.len() {
            if self.cpus[cpu].running.is_none() {
                self.lose(cpu as u32, now);
            }
        }
        self.migrations.retain(|_, moves| moves[moves.len() - 1].time + MIGRATION_MEMORY_NS > now);
        std::mem::take(&mut self.charges)
    }

    #[inline]
    fn cpu(&mut self, cpu: u32) -> &mut Cpu {
        if self.cpus.len() <= cpu as usize {
            self.cpus.resize_with(cpu as usize + 1, Cpu::default);
        }
        &mut self.cpus[cpu as usize]
    }

    #[inline]
    fn extend(&mut self, cpu: u32, time: u64, tid: u32, occupant: Occupant) {
        let state = &mut self.cpus[cpu as usize];
        state.timeline.extend(time, occupant, state.interrupted_share);
        while state.new_samples > 0 {
            let index = state.samples.len() - state.new_samples;
            let sample = &mut state.samples[index];
            if sample.time > time {
                break;
            }
            state.new_samples -= 1;
            if let (Occupant::Task(task), true) = (occupant, sample.tid == tid) {
                sample.task = Some(task);
                self.charges.running_samples.push((task, SampleId { cpu, time: sample.time }));
            }
        }
        if !state.waits.is_empty() {
            for wait in std::mem::take(&mut state.waits) {
                self.charge_wait(cpu, wait);
            }
        }
    }

    /// A throttled task waits first for its quota, and then for a CPU.
    #[inline]
    fn charge_delay(
        &mut self,
        victim: TaskKey,
        delay: Delay,
        (mut cpu, mut end): (u32, u64),
        migrations: &[Migration],
        weight: f64,
    ) {
        let Delay { length_ns, throttled_ns, follows_wakeup } = delay;
        if throttled_ns > 0 {
            let time = Time::weighted(throttled_ns, weight, follows_wakeup);
            *self.charges.throttled.entry(victim).or_default() += time;
        }
        let start = end.saturating_sub(length_ns.saturating_sub(throttled_ns));
        let migrations = if length_ns < BRIEF_NS { &[] } else { migrations };
        for migration in migrations.iter().rev().take_while(|it| it.time > start) {
            let moved = migration.time.min(end);
            self.charge_wait(cpu, Wait { victim, span: moved..end, follows_wakeup, weight });
            (cpu, end) = (migration.from, moved);
        }
        self.charge_wait(cpu, Wait { victim, span: start..end, follows_wakeup, weight });
    }

    #[inline]
    fn charge_wait(&mut self, cpu: u32, wait: Wait) {
        if wait.span.is_empty() {
            return;
        }
        self.cpu(cpu);
        let (state, charges) = (&mut self.cpus[cpu as usize], &mut self.charges);
        if wait.span.end > state.timeline.end() {
            return state.waits.push(wait);
        }
        let Wait { victim, span, follows_wakeup, weight } = wait;
        state.timeline.share(span.clone(), |occupant, time, interrupted_share| {
            let mut time = Time::weighted(time, weight, follows_wakeup);
            time.interrupted_ns = time.total_ns * u64::from(interrupted_share) / u64::from(u8::MAX);
            *charges.delays.entry((victim, occupant)).or_default() += time;
        });
        let settled = state.samples.range(..state.samples.len() - state.new_samples);
        for sample in settled.rev().take_while(|sample| sample.time >= span.start) {
            if let (Some(blocker), true) = (sample.task, sample.time < span.end) {
                let sample = SampleId { cpu, time: sample.time };
                charges.blocking_samples.push(BlockingSample { victim, blocker, sample, weight });
            }
        }
    }
}
