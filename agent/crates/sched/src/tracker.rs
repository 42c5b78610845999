//! Follows every task and CPU through the events, and measures waits, delays and runs.
//!
//! A value is known only if both of its ends were seen, in order, with no events lost between them.

use rustc_hash::FxHashMap;

use crate::{Event, Kind, Measured, Row, State, Switch, SwitchOut, Task};

/// Numbers tasks from 0. A reused tid is a new task, and each CPU's idle task is its own.
pub type TaskIndex = usize;

#[derive(Default)]
pub struct Tracker {
    tasks: Vec<TaskState>,
    index_of_tid: FxHashMap<u32, u32>,
    cpus: Vec<Cpu>,
    /// The end of the latest gap on any CPU. Any task may have been woken or run in it.
    gap_end: u64,
}

#[derive(Default)]
pub(crate) struct TaskState {
    pub task: Task,
    pub parent: Option<u32>,
    /// As of its latest switch-in.
    pub prio: Option<i16>,
    pub cgroup: u32,
    /// When and how it left a CPU, unless it has come back.
    left: Option<(u64, State)>,
    ready: Option<u64>,
    /// `ready` comes from a wakeup that preceded the switch-out, and yields to a later wakeup.
    is_ready_early: bool,
    migrated: u64,
    has_run: bool,
}

#[derive(Clone, Default)]
struct Cpu {
    idle: Option<TaskIndex>,
    current: Option<Arrival>,
    last_switch: Option<u64>,
    arriving: Option<Measured>,
}

/// The start of a time slice, and the wait before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub index: TaskIndex,
    pub time: u64,
    pub wait: Option<u64>,
    /// The state in which it waited.
    pub waited_in: State,
    pub delay: Option<u64>,
    pub pre_migration: Option<u64>,
    pub prio: Option<i16>,
}

/// The time slice that a switch ends, and the one that it begins if that is followed.
pub struct SwitchOutcome<Next = Arrival> {
    pub row: Row,
    /// The task of `row`.
    pub index: TaskIndex,
    pub waited_in: State,
    /// The CPU's previous switch. It began the row only if the row's `run` is known.
    pub previous_switch: Option<u64>,
    pub next: Next,
}

impl Tracker {
    /// Takes any event that ends no time slice, and gives the task that it is about.
    #[inline(always)]
    pub fn observe(&mut self, event: &Event) -> Option<TaskIndex> {
        let (time, cpu) = (event.time, event.cpu);
        match &event.kind {
            Kind::Switch(_) | Kind::SwitchOut(_) => None,
            Kind::SwitchIn(task) => Some(self.switch_in(time, cpu, task).index),
            Kind::Wakeup(wakeup) => {
                if wakeup.is_new {
                    self.release_tid(wakeup.task.tid);
                }
                let index = self.identify(&wakeup.task, cpu);
                let state = &mut self.tasks[index];
                let is_stale = state.ready.is_none_or(|ready| ready < self.gap_end);
                if is_stale || state.is_ready_early || state.left.is_none() && state.has_run {
                    (state.ready, state.is_ready_early) = (Some(time), false);
                }
                Some(index)
            }
            Kind::Migration(migration) => {
                let index = self.identify(&migration.task, cpu);
                self.tasks[index].migrated = time;
                Some(index)
            }
            Kind::Fork { parent, child } => {
                self.release_tid(child.tid);
                let inherited = self.index_of_tid.get(parent).map(|&at| self.task(at as _).name);
                let index = self.identify(child, cpu);
                let state = &mut self.tasks[index];
                state.parent = Some(*parent);
                if state.task.name.is_empty() {
                    state.task.name = inherited.unwrap_or_default();
                }
                Some(index)
            }
            Kind::Runtime { task, .. } | Kind::Named(task) => Some(self.identify(task, cpu)),
            Kind::Arriving(measured) => {
                self.cpu(cpu).arriving = Some(*measured);
                None
            }
            Kind::Running { since, measured } => {
                let index = self.identify(&Task { tid: measured.tid, ..Task::default() }, cpu);
                self.place(index, *since, cpu, measured);
                Some(index)
            }
            Kind::Gap { until } => self.begin_gap(cpu, *until),
            Kind::Lost { .. } => self.begin_gap(cpu, time),
        }
    }

    #[inline(always)]
    pub fn switch(&mut self, time: u64, cpu: u32, switch: &Switch) -> SwitchOutcome {
        let SwitchOutcome { mut row, index, waited_in, previous_switch, next: () } =
            self.depart(time, cpu, switch);
        let next = self.arrive(time, cpu, &switch.next, switch.next_prio);
        row.next = Some(*self.task(next.index));
        SwitchOutcome { row, index, waited_in, previous_switch, next }
    }

    pub fn switch_in(&mut self, time: u64, cpu: u32, task: &Task) -> Arrival {
        self.arrive(time, cpu, task, None)
    }

    /// Afterwards it is unknown what the CPU runs.
    pub fn switch_out(&mut self, time: u64, cpu: u32, out: &SwitchOut) -> SwitchOutcome<()> {
        let mut outcome = self.depart(time, cpu, &out.to(Task::default()));
        outcome.row.next = out.next;
        let cpu = self.cpu(cpu);
        (cpu.current, cpu.last_switch) = (None, Some(time));
        outcome
    }

    #[inline(always)]
    fn depart(&mut self, time: u64, cpu: u32, switch: &Switch) -> SwitchOutcome<()> {
        let previous_switch = self.cpu(cpu).last_switch;
        let mut arrival = self.cpu(cpu).current;
        let index = match arrival {
            Some(arrival) if self.task(arrival.index).tid == switch.prev.tid => {
                self.tasks[arrival.index].update(&switch.prev);
                arrival.index
            }
            _ => {
                // A thread that calls exec takes its leader's tid. Otherwise a switch is missing.
                let is_exec = |arrival: &Arrival| {
                    self.task(arrival.index).pid == Some(switch.prev.tid)
                        && self.task(arrival.index).name != switch.prev.name
                };
                arrival = arrival.filter(is_exec);
                self.identify(&switch.prev, cpu)
            }
        };
        let state = &mut self.tasks[index];
        state.leave(time, switch);
        let task = state.task;
        let row = Row {
            time,
            cpu,
            task,
            state: if task.is_idle() { State::IDLE } else { switch.state },
            wait: arrival.and_then(|arrival| arrival.wait),
            delay: arrival.and_then(|arrival| arrival.delay),
            run: arrival.and_then(|arrival| time.checked_sub(arrival.time)),
            pre_migration: arrival.and_then(|arrival| arrival.pre_migration),
            prio_in: arrival.and_then(|arrival| arrival.prio),
            prio: switch.prev_prio,
            next: None,
            stack: switch.stack,
            cgroup: switch.cgroup,
        };
        let waited_in = arrival.map_or(State::UNKNOWN, |arrival| arrival.waited_in);
        SwitchOutcome { row, index, waited_in, previous_switch, next: () }
    }

    /// A task with its latest name.
    #[inline]
    pub fn task(&self, index: TaskIndex) -> &Task {
        &self.tasks[index].task
    }

    /// Whether a task has been seen on a CPU.
    pub fn has_run(&self, index: TaskIndex) -> bool {
        self.tasks[index].has_run
    }

    /// The task that is on a CPU, if that is known.
    pub fn current(&self, cpu: u32) -> Option<&Task> {
        Some(self.task(self.cpus.get(cpu as usize)?.current?.index))
    }

    #[inline]
    pub(crate) fn state(&self, index: TaskIndex) -> &TaskState {
        &self.tasks[index]
    }

    /// Finds or adds a task, and takes in what `task` says of it.
    #[inline(always)]
    pub fn identify(&mut self, task: &Task, cpu: u32) -> TaskIndex {
        let known = match task.tid {
            0 => self.cpu(cpu).idle,
            tid => self.index_of_tid.get(&tid).map(|&index| index as usize),
        };
        let index = known.unwrap_or_else(|| self.add(task.tid, cpu));
        self.tasks[index].update(task);
        index
    }

    #[cold]
    fn add(&mut self, tid: u32, cpu: u32) -> TaskIndex {
        let index = self.tasks.len();
        if tid == 0 {
            self.cpu(cpu).idle = Some(index);
        } else {
            self.index_of_tid.insert(tid, index as u32);
        }
        let task = Task { tid, pid: (tid == 0).then_some(0), ..Task::default() };
        self.tasks.push(TaskState { task, ..TaskState::default() });
        index
    }

    #[inline(always)]
    fn arrive(&mut self, time: u64, cpu: u32, task: &Task, prio: Option<i16>) -> Arrival {
        let index = self.identify(task, cpu);
        let state = &mut self.tasks[index];
        // An idle task is seen only by its own CPU, whose gaps have cleared its state.
        let gap_end = if task.is_idle() { 0 } else { self.gap_end };
        let since = |start: u64| time.checked_sub(start).filter(|_| start >= gap_end);
        let left = state.left;
        // If its switch-out is missing, a wakeup may be from before that.
        let ready = state.ready.filter(|_| left.is_some() || !state.has_run || gap_end > 0);
        let implied = Measured {
            tid: task.tid,
            prio,
            wait: left.and_then(|(left, _)| since(left)),
            waited_in: left.map_or(State::UNKNOWN, |(_, state)| state),
            delay: ready.and_then(since),
        };
        let measured = self.cpu(cpu).arriving.take().filter(|measured| measured.tid == implied.tid);
        self.place(index, time, cpu, &measured.unwrap_or(implied))
    }

    /// Puts a task on a CPU.
    #[inline(always)]
    fn place(&mut self, index: TaskIndex, time: u64, cpu: u32, measured: &Measured) -> Arrival {
        let Measured { prio, wait, waited_in, delay, .. } = *measured;
        let state = &mut self.tasks[index];
        (state.left, state.ready, state.is_ready_early) = (None, None, false);
        (state.prio, state.has_run) = (prio, true);
        let pre_migration =
            delay.map(|delay| state.migrated.min(time).saturating_sub(time.saturating_sub(delay)));
        let arrival = Arrival { index, time, wait, waited_in, delay, pre_migration, prio };
        let cpu = self.cpu(cpu);
        (cpu.current, cpu.last_switch) = (Some(arrival), Some(time));
        arrival
    }

    /// A new task has this tid: the one that ran under it before is over.
    fn release_tid(&mut self, tid: u32) {
        if self.index_of_tid.get(&tid).is_some_and(|&index| self.tasks[index as usize].has_run) {
            self.index_of_tid.remove(&tid);
        }
    }

    fn begin_gap(&mut self, cpu: u32, until: u64) -> Option<TaskIndex> {
        self.gap_end = self.gap_end.max(until);
        self.cpu(cpu).current = None;
        let idle = self.cpu(cpu).idle?;
        (self.tasks[idle].left, self.tasks[idle].ready) = (None, None);
        None
    }

    #[inline]
    fn cpu(&mut self, cpu: u32) -> &mut Cpu {
        slot(&mut self.cpus, cpu as usize)
    }
}

impl TaskState {
    #[inline]
    fn update(&mut self, seen: &Task) {
        // Storing what is already there would stall the copy that follows.
        if seen.pid != self.task.pid && seen.pid.is_some() {
            self.task.pid = seen.pid;
        }
        if seen.name != self.task.name && !seen.name.is_empty() {
            self.task.name = seen.name;
        }
    }

    #[inline]
    fn leave(&mut self, time: u64, switch: &Switch) {
        let is_runnable = switch.state == State::RUNNABLE;
        // If its switch-in is missing, `ready` is from before that.
        self.is_ready_early = !is_runnable && self.ready.is_some() && self.left.is_none();
        self.ready = (is_runnable || self.is_ready_early).then_some(time);
        (self.left, self.has_run, self.cgroup) = (Some((time, switch.state)), true, switch.cgroup);
    }
}

/// An element of a table that grows on demand.
#[inline]
pub(crate) fn slot<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
