//! The flight recorder's records as scheduler events.
//!
//! A record names only the task that leaves a CPU, and carries the wakeup of the one that comes.
//! So wakeups are sorted back to their own time, and names back to a task's first mention.

use anyhow::{Context, Result};
use runlag_capture as capture;
use runlag_capture::{Arrival, host};
use runlag_host::read_task;
use runlag_sched::{Event, Kind, Measured, Migration, State, Switch, Task, Wakeup};
use runlag_schedfile::{Chunker, Sorter};
use rustc_hash::FxHashMap;

const NO_ROOM: &str = "cannot sort events in a temporary file";

pub struct EventConverter {
    start: u64,
    /// Events up to this time have been taken.
    taken: u64,
    chunker: Chunker,
    sorter: Sorter,
    tasks: FxHashMap<u32, NameState>,
    /// The time of each CPU's latest record.
    latest: FxHashMap<u32, u64>,
    /// When and from where each task has migrated since it last got a CPU.
    moves: FxHashMap<u32, Vec<(u64, u32)>>,
    pub lost: u64,
}

enum NameState {
    Named,
    Awaited(Creation),
}

/// When a new task first became ready, and who forked it.
#[derive(Clone, Copy, Default)]
struct Creation {
    time: u64,
    parent: Option<u32>,
}

impl EventConverter {
    pub fn new(start: u64) -> Self {
        let (chunker, sorter, tasks, latest, moves) = Default::default();
        Self { start, taken: 0, chunker, sorter, tasks, latest, moves, lost: 0 }
    }

    pub fn add(&mut self, records: &[capture::Event]) -> Result<()> {
        for record in records {
            match *record {
                capture::Event::Switch(ref switch) => self.add_switch(switch),
                capture::Event::Migration(capture::Migration {
                    time,
                    cpu,
                    task,
                    from,
                    to,
                    by_tid,
                }) => {
                    self.moves.entry(task.tid).or_default().push((time, from));
                    let (task, by) = (self.named(&task), Some(self.mentioned(by_tid)));
                    self.chunker.push(time, cpu, Kind::Migration(Migration { task, by, from, to }));
                }
                capture::Event::Lost { time, cpu, count } => {
                    let since = self.latest.get(&cpu).map_or(self.start, |&latest| latest);
                    self.chunker.push(since, cpu, Kind::Gap { until: time });
                    self.chunker.push(time, cpu, Kind::Lost { count });
                    self.lost += count;
                }
            }
        }
        self.chunker.seal();
        self.sorter.add(self.chunker.take()).context(NO_ROOM)
    }

    /// Names the tasks that have not left their CPU yet.
    pub fn finish(&mut self) -> Result<()> {
        if host::pid_namespace() == host::HOST_PID_NAMESPACE {
            let awaited = self.tasks.iter().filter(|(_, it)| matches!(it, NameState::Awaited(_)));
            let found: Vec<_> = awaited.filter_map(|(&tid, _)| read_task(tid)).collect();
            found.into_iter().for_each(|task| self.learn(task));
        }
        self.add(&[])
    }

    /// Replaces `events` with the next few up to the time `limit`. False if there are none.
    pub fn take(&mut self, limit: u64, events: &mut Vec<Event>) -> Result<bool> {
        events.clear();
        self.taken = limit;
        self.sorter.take(limit, events).context(NO_ROOM)?;
        Ok(!events.is_empty())
    }

    fn add_switch(&mut self, switch: &capture::Switch) {
        let capture::Switch { time, cpu, next: arrival, .. } = *switch;
        let prev = self.named(&switch.task);
        if let (None, Some(slice)) = (self.latest.insert(cpu, time), switch.slice) {
            let measured = measured(&slice.arrival);
            self.chunker.push(time, cpu, Kind::Running { since: slice.since, measured });
        }
        let ready = time.saturating_sub(arrival.delay.unwrap_or(0));
        if arrival.is_new {
            // The tid may have been another's.
            let parent = arrival.waker.map(|waker| waker.tid);
            self.tasks.insert(arrival.tid, NameState::Awaited(Creation { time: ready, parent }));
        }
        let next = self.mentioned(arrival.tid);
        let moves = self.moves.remove(&arrival.tid).unwrap_or_default();
        if let (Some(waker), Some(_)) = (arrival.waker, arrival.delay) {
            let by = Some(self.mentioned(waker.tid));
            let first_move = moves.iter().find(|&&(moved, _)| moved >= ready);
            let target_cpu = first_move.map_or(cpu, |&(_, from)| from);
            self.chunker.push(
                ready,
                waker.cpu,
                Kind::Wakeup(Wakeup {
                    task: next,
                    by,
                    is_new: arrival.is_new,
                    target_cpu: Some(target_cpu),
                }),
            );
        }
        self.chunker.push(time, cpu, Kind::Arriving(measured(&arrival)));
        let switch = Switch {
            prev,
            next,
            prev_prio: Some(switch.task.prio),
            next_prio: Some(arrival.prio),
            state: State(switch.state.letter()),
            stack: 0,
            cgroup: switch.cgroup,
        };
        self.chunker.push(time, cpu, Kind::Switch(switch));
    }

    fn named(&mut self, task: &capture::Task) -> Task {
        let task = Task::new(task.tid, Some(task.pid), &task.comm);
        self.learn(task);
        task
    }

    /// A wakeup that is still to come may lie before any record, so an old task's name is dated 0.
    fn learn(&mut self, task: Task) {
        let Creation { time, parent } = match self.tasks.insert(task.tid, NameState::Named) {
            Some(NameState::Awaited(creation)) => creation,
            None if !task.is_idle() => Creation::default(),
            _ => return,
        };
        // A fork that came after the task's first events would start another task.
        let parent = parent.filter(|_| time > self.taken);
        let kind = parent.map_or(Kind::Named(task), |parent| Kind::Fork { parent, child: task });
        self.chunker.push(time.saturating_sub(1), 0, kind);
    }

    /// A task by its tid alone. Whoever takes the events will have seen its name.
    fn mentioned(&mut self, tid: u32) -> Task {
        if tid != 0 {
            self.tasks.entry(tid).or_insert(NameState::Awaited(Creation::default()));
        }
        Task { tid, ..Task::default() }
    }
}

fn measured(arrival: &Arrival) -> Measured {
    let Arrival { tid, prio, wait, delay, left_as, .. } = *arrival;
    let waited_in = left_as.map_or(State::UNKNOWN, |state| State(state.letter()));
    Measured { tid, prio: Some(prio), wait, waited_in, delay }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wakeup_targets_the_cpu_of_the_woken_task_and_not_the_wakers() {
        let task = |tid| capture::Task { tid, pid: tid, prio: 120, comm: [0; 16] };
        let arrival = |time, cpu, tid| {
            let next = Arrival {
                tid,
                prio: 120,
                wait: None,
                left_as: None,
                is_new: false,
                delay: Some(50),
                throttled: 0,
                interrupt: 0,
                steal: 0,
                is_background: false,
                waker: Some(capture::Waker { tid: 1, cpu: 0 }),
            };
            let state = capture::TaskState::Sleeping;
            capture::Event::Switch(capture::Switch {
                time,
                cpu,
                task: task(0),
                state,
                cgroup: 0,
                slice: None,
                interrupted_share: 0,
                next,
            })
        };
        let moved =
            capture::Migration { time: 180, cpu: 0, task: task(8), from: 2, to: 3, by_tid: 1 };
        let (mut converter, mut events) = (EventConverter::new(0), Vec::new());
        converter
            .add(&[arrival(100, 1, 7), capture::Event::Migration(moved), arrival(200, 3, 8)])
            .unwrap();
        converter.take(u64::MAX, &mut events).unwrap();
        let targets = events.iter().filter_map(|event| match event.kind {
            Kind::Wakeup(wakeup) => wakeup.target_cpu,
            _ => None,
        });
        assert_eq!(targets.collect::<Vec<_>>(), [1, 2]);
    }
}
