//! The lines of `timehist` and `tail`.

use crate::{Migration, State, Task, Wakeup};

/// One time slice of a task on a CPU, and the wait before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// When the task left the CPU.
    pub time: u64,
    pub cpu: u32,
    pub task: Task,
    pub state: State,
    /// Off a CPU since its previous time slice. Includes `delay`.
    pub wait: Option<u64>,
    /// Runnable until running.
    pub delay: Option<u64>,
    pub run: Option<u64>,
    /// The part of `delay` before the task's last migration; 0 if it did not migrate.
    pub pre_migration: Option<u64>,
    /// The priorities with which the task came and left.
    pub prio_in: Option<i16>,
    pub prio: Option<i16>,
    pub next: Option<Task>,
    /// As in [`Switch`](crate::Switch).
    pub stack: u32,
    pub cgroup: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Line<'a> {
    Row(&'a Row),
    Wakeup { time: u64, cpu: u32, wakeup: Wakeup },
    Migration { time: u64, cpu: u32, migration: Migration },
    Lost { time: u64, cpu: u32, count: u64 },
}
