//! Who had the CPU while a task waited for it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::tracker::slot;
use crate::{Event, Kind, Task, TaskIndex, Tracker};

/// Each CPU remembers this many time slices. What lies further back in a delay is unknown.
const MAX_SLICES: usize = 1 << 17;
const MIGRATIONS: usize = 1024;

/// A task's wait for a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delay {
    pub task: Task,
    pub ready: u64,
    pub end: u64,
    /// Where the task was queued at the end.
    pub cpu: u32,
}

impl Delay {
    pub fn length(&self) -> u64 {
        self.end - self.ready
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub time: u64,
    pub from: u32,
    pub to: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocker {
    pub task: Task,
    /// As in [`Switch`](crate::Switch).
    pub cgroup: u32,
    pub run: u64,
}

/// The blockers' times, `idle` and `unknown` add up to the delay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blame {
    /// Longest first.
    pub blockers: Vec<Blocker>,
    pub idle: u64,
    pub unknown: u64,
    /// The task that was running where the wakeup was made, and that CPU.
    pub waker: Option<(Task, u32)>,
    pub moves: Vec<Move>,
}

#[derive(Clone, Copy)]
struct TimeSlice {
    start: u64,
    end: u64,
    index: TaskIndex,
}

#[derive(Default)]
struct Cpu {
    slices: VecDeque<TimeSlice>,
    /// Who is running, and from when that is certain.
    current: Option<(TaskIndex, u64)>,
    /// The CPU's events are whole from here on.
    known_since: u64,
}

/// What has happened to a task since it last left a CPU.
#[derive(Default)]
struct OffCpu {
    wakeup: Option<(u64, Option<TaskIndex>, u32)>,
    moves: Vec<Move>,
}

#[derive(Default)]
pub struct Timeline {
    tracker: Tracker,
    cpus: Vec<Cpu>,
    off_cpu: Vec<OffCpu>,
}

impl Timeline {
    /// Takes events in time order, and gives the delay that one ends.
    pub fn observe(&mut self, event: &Event) -> Option<Delay> {
        let (time, cpu) = (event.time, event.cpu);
        let Kind::Switch(switch) = &event.kind else {
            let index = self.tracker.observe(event);
            match (&event.kind, index) {
                (Kind::Wakeup(wakeup), Some(index)) => {
                    let by = wakeup.by.map(|by| self.tracker.identify(&by, cpu));
                    slot(&mut self.off_cpu, index).wakeup = Some((time, by, cpu));
                }
                (Kind::Migration(migration), Some(index)) => {
                    let moves = &mut slot(&mut self.off_cpu, index).moves;
                    moves.drain(..moves.len().saturating_sub(MIGRATIONS));
                    moves.push(Move { time, from: migration.from, to: migration.to });
                }
                (&Kind::Running { since, .. }, Some(index)) => {
                    slot(&mut self.cpus, cpu as usize).current = Some((index, since));
                }
                (&Kind::Gap { until }, _) => self.lose(cpu, until),
                (Kind::Lost { .. }, _) => self.lose(cpu, time),
                _ => {}
            }
            return None;
        };
        let outcome = self.tracker.switch(time, cpu, switch);
        let state = slot(&mut self.cpus, cpu as usize);
        let start = match state.current.replace((outcome.next.index, time)) {
            Some((_, since)) if outcome.row.run.is_some() => since,
            // A switch is missing in between.
            Some(_) => time,
            None => state.known_since.min(time),
        };
        if state.slices.len() == MAX_SLICES {
            state.slices.pop_front();
        }
        state.slices.push_back(TimeSlice { start, end: time, index: outcome.index });
        slot(&mut self.off_cpu, outcome.index).moves.clear();

        let task = *self.tracker.task(outcome.next.index);
        let delay = outcome.next.delay.filter(|_| !task.is_idle())?;
        Some(Delay { task, ready: time.saturating_sub(delay), end: time, cpu })
    }

    /// Says that `task` has had a CPU all along, if no event has said otherwise.
    pub fn assume_running(&mut self, cpu: u32, task: &Task) {
        let index = self.tracker.identify(task, cpu);
        let state = slot(&mut self.cpus, cpu as usize);
        state.current.get_or_insert((index, state.known_since));
    }

    /// Says that nothing is known of a CPU before `time`.
    pub fn lose(&mut self, cpu: u32, time: u64) {
        let state = slot(&mut self.cpus, cpu as usize);
        (state.current, state.known_since) = (None, time);
    }

    /// Call it before the task leaves its CPU again, which forgets how it had come.
    pub fn blame(&mut self, delay: &Delay) -> Blame {
        let index = self.tracker.identify(&delay.task, delay.cpu);
        let off_cpu = slot(&mut self.off_cpu, index);
        let during = off_cpu.moves.iter().filter(|it| (delay.ready..=delay.end).contains(&it.time));
        let moves: Vec<_> = during.copied().collect();
        let wakeup = off_cpu.wakeup.filter(|&(time, ..)| time == delay.ready);
        let waker = wakeup.and_then(|(_, by, cpu)| Some((*self.tracker.task(by?), cpu)));

        let mut runs = FxHashMap::<TaskIndex, u64>::default();
        let mut start = delay.ready;
        for (end, cpu) in moves.iter().map(|it| (it.time, it.from)).chain([(delay.end, delay.cpu)])
        {
            let cpu = slot(&mut self.cpus, cpu as usize);
            let first = cpu.slices.partition_point(|slice| slice.end <= start);
            let current =
                cpu.current.map(|(index, start)| TimeSlice { start, end: u64::MAX, index });
            let slices = cpu.slices.range(first..).copied().chain(current);
            for slice in slices.take_while(|slice| slice.start < end) {
                *runs.entry(slice.index).or_default() +=
                    slice.end.min(end).saturating_sub(slice.start.max(start));
            }
            start = end;
        }

        let mut blame = Blame { unknown: delay.length(), waker, moves, ..Blame::default() };
        for (other, run) in runs.into_iter().filter(|&(other, run)| other != index && run > 0) {
            let state = self.tracker.state(other);
            blame.unknown = blame.unknown.saturating_sub(run);
            if state.task.is_idle() {
                blame.idle += run;
            } else {
                blame.blockers.push(Blocker { task: state.task, cgroup: state.cgroup, run });
            }
        }
        blame.blockers.sort_by_key(|blocker| (std::cmp::Reverse(blocker.run), blocker.task.tid));
        blame
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Migration, State, Switch, Wakeup};

    fn task(tid: u32) -> Task {
        Task::new(tid, Some(tid), b"task")
    }

    fn switch(time: u64, cpu: u32, prev: u32, next: u32) -> Event {
        let (prev, next) = (task(prev), task(next));
        let kind = Kind::Switch(Switch { prev, next, state: State::SLEEPING, ..Switch::default() });
        Event { time, cpu, kind }
    }

    fn wakeup(time: u64) -> Event {
        let kind = Kind::Wakeup(Wakeup {
            task: task(9),
            by: Some(task(1)),
            is_new: false,
            target_cpu: None,
        });
        Event { time, cpu: 0, kind }
    }

    fn blame(events: &[Event]) -> Blame {
        let mut timeline = Timeline::default();
        let delay = events.iter().filter_map(|event| timeline.observe(event)).last().unwrap();
        timeline.blame(&delay)
    }

    fn runs(blame: &Blame) -> Vec<(u32, u64)> {
        blame.blockers.iter().map(|blocker| (blocker.task.tid, blocker.run)).collect()
    }

    #[test]
    fn each_cpu_is_blamed_only_while_the_task_was_queued_on_it() {
        let moved = Kind::Migration(Migration { task: task(9), by: None, from: 0, to: 1 });
        let blame = blame(&[
            switch(0, 0, 9, 1),
            switch(5, 1, 0, 3),
            wakeup(100),
            switch(130, 0, 1, 2),
            Event { time: 150, cpu: 1, kind: moved },
            switch(190, 1, 3, 0),
            switch(200, 1, 0, 9),
        ]);
        assert_eq!(runs(&blame), [(3, 40), (1, 30), (2, 20)]);
        assert_eq!((blame.idle, blame.unknown, blame.waker), (10, 0, Some((task(1), 0))));
        assert_eq!(blame.moves, [Move { time: 150, from: 0, to: 1 }]);
    }

    #[test]
    fn time_around_a_missing_switch_is_blamed_on_nobody() {
        let blame =
            blame(&[switch(0, 0, 9, 1), wakeup(100), switch(160, 0, 2, 3), switch(200, 0, 3, 9)]);
        assert_eq!((runs(&blame), blame.unknown), (vec![(3, 40)], 60));
    }
}
