//! Who had each CPU lately, for a cheap estimate of whom a task waited for.

use std::collections::VecDeque;

use runlag_capture::{Migration, Switch};
use runlag_sched::{Name, Task};
use rustc_hash::FxHashMap;

/// Each CPU remembers this many stays. What lies further back in a delay is unknown.
const STAYS: usize = 8192;
const MAX_MOVES: usize = 1 << 16;
/// A delay is looked into once for each millisecond, up to a limit.
const LOOK_NS: u64 = 1_000_000;
const MAX_LOOKS: u64 = 8;

/// What stood between a task and its CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Obstacle {
    /// Threads and processes of one name count as one.
    Tasks(Name),
    Quota,
    IdleCpu,
    Unknown,
}

struct Stay {
    start: u64,
    end: u64,
    obstacle: Obstacle,
}

#[derive(Default)]
pub struct Occupancy {
    cpus: FxHashMap<u32, VecDeque<Stay>>,
    /// When and from which CPU each task last moved, until it has run.
    moves: FxHashMap<u32, (u64, u32)>,
    dice: u64,
}

impl Occupancy {
    pub fn migrate(&mut self, migration: &Migration) {
        if self.moves.len() >= MAX_MOVES {
            self.moves.clear();
        }
        self.moves.insert(migration.task.tid, (migration.time, migration.from));
    }

    pub fn switch(&mut self, switch: &Switch, task: &Task) {
        let stays = self.cpus.entry(switch.cpu).or_default();
        if stays.len() == STAYS {
            stays.pop_front();
        }
        let obstacle = if task.is_idle() { Obstacle::IdleCpu } else { Obstacle::Tasks(task.name) };
        let start = switch.stay.map_or(switch.time, |stay| stay.since);
        stays.push_back(Stay { start, end: switch.time, obstacle });
    }

    /// Shares out the delay before the stay that `switch` ends, by evenly spaced looks from a
    /// random start, so that the cost does not grow with the run queue.
    pub fn blame(&mut self, switch: &Switch, mut charge: impl FnMut(Obstacle, u64)) {
        let moved = self.moves.remove(&switch.task.tid);
        let Some((stay, delay)) = switch.stay.and_then(|it| Some((it, it.arrival.delay?))) else {
            return;
        };
        let throttled = stay.arrival.throttled.min(delay);
        if throttled > 0 {
            charge(Obstacle::Quota, throttled);
        }
        let looks = delay.div_ceil(LOOK_NS).clamp(1, MAX_LOOKS);
        let step = delay / looks;
        self.dice = self.dice.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let offset = ((u128::from(self.dice) * u128::from(step)) >> 64) as u64;
        let first = stay.since.saturating_sub(delay) + offset;
        for time in (0..looks).map(|look| first + look * step) {
            let cpu = moved.filter(|&(at, _)| time < at).map_or(switch.cpu, |(_, from)| from);
            charge(self.at(cpu, time).unwrap_or(Obstacle::Unknown), (delay - throttled) / looks);
        }
    }

    fn at(&self, cpu: u32, time: u64) -> Option<Obstacle> {
        let stays = self.cpus.get(&cpu)?;
        // Most delays lie within the last stay.
        let last = stays.back().filter(|stay| stay.start <= time);
        let stay = last.or_else(|| stays.get(stays.partition_point(|stay| stay.end <= time)))?;
        (stay.start..stay.end).contains(&time).then_some(stay.obstacle)
    }
}
