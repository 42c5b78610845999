//! What the scheduler did, whichever source saw it.

use serde::{Deserialize, Serialize};

use crate::Name;

/// The most CPUs that Linux can be built for. Sources refuse an [`Event::cpu`] past it.
pub const MAX_CPUS: u32 = 8192;

/// Analyses take events in time order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub time: u64,
    pub cpu: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Switch(Switch),
    Wakeup(Wakeup),
    Migration(Migration),
    /// The scheduler charged `task` for the `duration` that ends now.
    Runtime {
        task: Task,
        duration: u64,
    },
    Fork {
        parent: u32,
        child: Task,
    },
    /// A task's name and process, as of now.
    Named(Task),
    /// What the source measured of the task that this CPU's next switch brings in. It replaces
    /// what earlier events imply, and can reach back before them.
    Arriving(Measured),
    /// The same for the task that was on this CPU when the events began.
    Running {
        since: u64,
        measured: Measured,
    },
    /// This CPU's events are missing from now `until` its [`Lost`](Self::Lost).
    Gap {
        until: u64,
    },
    /// This many of this CPU's events were dropped just before now.
    Lost {
        count: u64,
    },
    /// A recording of chosen tasks has these two instead of [`Switch`](Self::Switch). It does not
    /// show what else their CPUs ran.
    SwitchIn(Task),
    SwitchOut(SwitchOut),
}

impl Kind {
    /// Whether a task leaves its CPU, which makes a row.
    #[inline]
    pub fn ends_time_slice(&self) -> bool {
        matches!(self, Self::Switch(_) | Self::SwitchOut(_))
    }
}

/// A thread, with the ids of the root pid namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// 0 is the idle task of every CPU.
    pub tid: u32,
    pub pid: Option<u32>,
    pub name: Name,
}

impl Task {
    pub fn new(tid: u32, pid: Option<u32>, name: &[u8]) -> Self {
        Self { tid, pid, name: Name::new(name) }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.tid == 0
    }
}

/// The state in which a task left its CPU, as the letter that `ps` shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State(pub u8);

impl State {
    pub const RUNNABLE: Self = Self(b'R');
    pub const SLEEPING: Self = Self(b'S');
    pub const UNINTERRUPTIBLE: Self = Self(b'D');
    pub const IDLE: Self = Self(b'I');
    pub const DEAD: Self = Self(b'X');
    pub const UNKNOWN: Self = Self(b'?');
}

impl Default for State {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    pub prev: Task,
    pub next: Task,
    /// The kernel's priorities: 120 is nice 0, and lower is more urgent.
    pub prev_prio: Option<i16>,
    pub next_prio: Option<i16>,
    pub state: State,
    /// The source's number for the call chain of `prev`; 0 for none.
    pub stack: u32,
    /// The source's number for the cgroup of `prev`; 0 for none.
    pub cgroup: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SwitchOut {
    pub task: Task,
    /// The task that got the CPU, if the source names it. It is not followed from here.
    pub next: Option<Task>,
    /// These are as in [`Switch`].
    pub prio: Option<i16>,
    pub state: State,
    pub stack: u32,
}

impl SwitchOut {
    /// A switch to `next`, which the caller supplies.
    pub fn to(&self, next: Task) -> Switch {
        let Self { task, prio, state, stack, .. } = *self;
        Switch { prev: task, next, prev_prio: prio, state, stack, ..Switch::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wakeup {
    pub task: Task,
    /// The task that was running where the wakeup was made.
    pub by: Option<Task>,
    /// The task's first, after its fork.
    pub is_new: bool,
    /// The CPU that the task belonged to when it was woken, before any migration.
    pub target_cpu: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migration {
    pub task: Task,
    pub by: Option<Task>,
    pub from: u32,
    pub to: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Measured {
    pub tid: u32,
    pub prio: Option<i16>,
    pub wait: Option<u64>,
    pub waited_in: State,
    pub delay: Option<u64>,
}
