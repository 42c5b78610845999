//! What the flight recorder holds. Times are the host's `CLOCK_MONOTONIC` in nanoseconds, and ids
//! are the host's.

use runlag_layout::{self as layout, State};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Switch(Switch),
    Migration(Migration),
    /// Records of one CPU that were overwritten before they were read. The gap ends at `time`.
    Lost {
        time: u64,
        cpu: u32,
        count: u64,
    },
}

impl Event {
    pub fn time(&self) -> u64 {
        match *self {
            Self::Switch(Switch { time, .. })
            | Self::Migration(Migration { time, .. })
            | Self::Lost { time, .. } => time,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    pub time: u64,
    pub cpu: u32,
    /// The task that left the CPU. Tid 0 is every CPU's idle task.
    pub task: Task,
    pub state: TaskState,
    /// For [`crate::Capture::cgroup_path`]. 0 for the idle task.
    pub cgroup: u32,
    /// How `task` came to the CPU, unless that switch was not recorded.
    pub slice: Option<TimeSlice>,
    /// Roughly how much of that time slice went to interrupts and steal, out of 255.
    pub interrupted_share: u8,
    pub next: Arrival,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeSlice {
    pub since: u64,
    pub arrival: Arrival,
}

/// A task that gets a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    pub tid: u32,
    pub prio: i16,
    /// Since it last left a CPU.
    pub wait: Option<u64>,
    /// The state in which it left then.
    pub left_as: Option<TaskState>,
    /// This is its first time on a CPU.
    pub is_new: bool,
    /// Since it became ready. Its wakeup, if it had one, was this long ago.
    pub delay: Option<u64>,
    /// The part of the delay that a CPU quota caused, to a thousandth of the delay.
    pub throttled: u64,
    /// The parts that interrupts and a hypervisor caused, to a hundredth of the delay.
    pub interrupt: u64,
    pub steal: u64,
    /// The task had asked to run last. Looked at only for delays of a millisecond or more.
    pub is_background: bool,
    /// `None` when it had stayed runnable.
    pub waker: Option<Waker>,
}

/// The task that was running where a wakeup happened, be it in an interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waker {
    pub tid: u32,
    pub cpu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migration {
    pub time: u64,
    /// Where the decision was made.
    pub cpu: u32,
    pub task: Task,
    pub from: u32,
    pub to: u32,
    /// The task that was running on `cpu`.
    pub by_tid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub tid: u32,
    pub pid: u32,
    /// The kernel's: 120 is nice 0, under 100 is real-time, -1 is deadline.
    pub prio: i16,
    /// Padded with NULs.
    pub comm: [u8; 16],
}

impl Task {
    pub fn name(&self) -> &[u8] {
        runlag_text::until_nul(&self.comm)
    }
}

/// How a task left a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskState {
    Runnable,
    /// Runnable, and switched out inside the kernel.
    Preempted,
    /// Went to sleep and was already being woken, on a kernel that does not say from what.
    Waking,
    Sleeping,
    Uninterruptible,
    /// A kernel thread with nothing to do.
    Idle,
    Stopped,
    Traced,
    Parked,
    Zombie,
    Dead,
}

impl TaskState {
    #[inline(always)]
    pub(crate) fn of(code: u8) -> Option<Self> {
        Some(match State::ALL.get(usize::from(code))? {
            State::Unseen | State::New | State::OnCpu => return None,
            State::Runnable => Self::Runnable,
            State::Preempted => Self::Preempted,
            State::Waking => Self::Waking,
            State::Sleeping => Self::Sleeping,
            State::Uninterruptible => Self::Uninterruptible,
            State::Idle => Self::Idle,
            State::Stopped => Self::Stopped,
            State::Traced => Self::Traced,
            State::Parked => Self::Parked,
            State::Zombie => Self::Zombie,
            State::Dead => Self::Dead,
        })
    }

    pub fn is_runnable(self) -> bool {
        matches!(self, Self::Runnable | Self::Preempted)
    }

    /// The letter that ps and perf use.
    pub fn letter(self) -> u8 {
        match self {
            Self::Runnable | Self::Preempted => b'R',
            Self::Waking => b'W',
            Self::Sleeping => b'S',
            Self::Uninterruptible => b'D',
            Self::Idle => b'I',
            Self::Stopped => b'T',
            Self::Traced => b't',
            Self::Parked => b'P',
            Self::Zombie => b'Z',
            Self::Dead => b'X',
        }
    }
}

impl From<layout::Subject> for Task {
    #[inline(always)]
    fn from(subject: layout::Subject) -> Self {
        let bytes = (u128::from(subject.comm[1]) << 64 | u128::from(subject.comm[0])).to_le_bytes();
        let comm = runlag_text::padded_after_nul(bytes);
        Self { tid: subject.tid, pid: subject.pid, prio: i16::from(subject.prio) - 1, comm }
    }
}

impl Arrival {
    /// Inlined, so that a reader pays only for the fields that it uses.
    #[inline(always)]
    pub(crate) fn new(time: u64, next: layout::Arrival) -> Self {
        let cpu = ((next.waker >> 32) as u32).checked_sub(1);
        let is_measured = next.delay != layout::UNKNOWN;
        let delay = next.delay & !layout::BACKGROUND;
        Self {
            tid: next.tid,
            prio: i16::from(next.prio) - 1,
            wait: next.left.has_left().then(|| time.saturating_sub(next.left.time())),
            left_as: TaskState::of(next.left.state() as u8),
            is_new: next.left.state() == State::New as u64,
            delay: is_measured.then_some(delay),
            is_background: is_measured && next.delay & layout::BACKGROUND != 0,
            throttled: delay * u64::from(next.throttled_share) / layout::WHOLE_SHARE,
            interrupt: delay * u64::from(next.interrupt_share) / layout::WHOLE_SMALL_SHARE,
            steal: delay * u64::from(next.steal_share) / layout::WHOLE_SMALL_SHARE,
            waker: cpu.map(|cpu| Waker { tid: next.waker as u32, cpu }),
        }
    }
}
