//! Who had each CPU lately, for a cheap estimate of whom a task waited for.

use std::collections::VecDeque;

use runlag_capture::{Migration, Switch};
use runlag_sched::{Name, Task};
use rustc_hash::FxHashMap;

/// Each CPU remembers this many time slices. What lies further back in a delay is unknown.
const MAX_SLICES: usize = 8192;
const MAX_MOVES: usize = 1 << 16;
/// A delay is looked into once for each millisecond, up to a limit.
const LOOK_NS: u64 = 1_000_000;
const MAX_LOOKS: u64 = 8;

/// What stood between a task and its CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum WaitReason<Cgroup = u32> {
    /// Threads and processes of one name and cgroup count as one.
    Tasks(Name, Cgroup),
    Quota,
    IdleCpu,
    Interrupts,
    Steal,
    Unknown,
}

impl WaitReason {
    pub fn with_label<Label>(self, label: impl FnOnce(u32) -> Label) -> WaitReason<Label> {
        match self {
            Self::Tasks(name, cgroup) => WaitReason::Tasks(name, label(cgroup)),
            Self::Quota => WaitReason::Quota,
            Self::IdleCpu => WaitReason::IdleCpu,
            Self::Interrupts => WaitReason::Interrupts,
            Self::Steal => WaitReason::Steal,
            Self::Unknown => WaitReason::Unknown,
        }
    }
}

struct TimeSlice {
    start: u64,
    end: u64,
    reason: WaitReason,
}

#[derive(Default)]
pub struct Occupancy {
    cpus: FxHashMap<u32, VecDeque<TimeSlice>>,
    /// When and from which CPU each task last moved, until it has run.
    moves: FxHashMap<u32, (u64, u32)>,
    random: u64,
}

impl Occupancy {
    pub fn migrate(&mut self, migration: &Migration) {
        if self.moves.len() >= MAX_MOVES {
            self.moves.clear();
        }
        self.moves.insert(migration.task.tid, (migration.time, migration.from));
    }

    pub fn switch(&mut self, switch: &Switch, task: &Task) {
        let slices = self.cpus.entry(switch.cpu).or_default();
        if slices.len() == MAX_SLICES {
            slices.pop_front();
        }
        let reason = if task.is_idle() {
            WaitReason::IdleCpu
        } else {
            WaitReason::Tasks(task.name, switch.cgroup)
        };
        let start = switch.slice.map_or(switch.time, |slice| slice.since);
        slices.push_back(TimeSlice { start, end: switch.time, reason });
    }

    /// Shares out the delay before the time slice that `switch` ends, by evenly spaced looks from a
    /// random start, so that the cost does not grow with the run queue.
    pub fn blame(&mut self, switch: &Switch, mut charge: impl FnMut(WaitReason, u64)) {
        let moved = self.moves.remove(&switch.task.tid);
        let Some((slice, delay)) = switch.slice.and_then(|it| Some((it, it.arrival.delay?))) else {
            return;
        };
        let (arrival, mut left) = (slice.arrival, delay);
        for (reason, time) in [
            (WaitReason::Quota, arrival.throttled),
            (WaitReason::Interrupts, arrival.interrupt),
            (WaitReason::Steal, arrival.steal),
        ] {
            let time = time.min(left);
            if time > 0 {
                charge(reason, time);
                left -= time;
            }
        }
        let looks = delay.div_ceil(LOOK_NS).clamp(1, MAX_LOOKS);
        let step = delay / looks;
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let offset = ((u128::from(self.random) * u128::from(step)) >> 64) as u64;
        let first = slice.since.saturating_sub(delay) + offset;
        for time in (0..looks).map(|look| first + look * step) {
            let cpu = moved.filter(|&(at, _)| time < at).map_or(switch.cpu, |(_, from)| from);
            charge(self.at(cpu, time).unwrap_or(WaitReason::Unknown), left / looks);
        }
    }

    fn at(&self, cpu: u32, time: u64) -> Option<WaitReason> {
        let slices = self.cpus.get(&cpu)?;
        // Most delays lie within the last time slice.
        let last = slices.back().filter(|slice| slice.start <= time);
        let slice =
            last.or_else(|| slices.get(slices.partition_point(|slice| slice.end <= time)))?;
        (slice.start..slice.end).contains(&time).then_some(slice.reason)
    }
}
