//! Per-task state.

use crate::{CpuClocks, DelayNotice, Readings, TimeCounter};

/// How a task last left a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum State {
    /// No switch of this task has been seen.
    Unseen,
    /// Just created.
    New,
    OnCpu,
    Runnable,
    /// Runnable, and switched out inside the kernel.
    Preempted,
    /// Went to sleep, and was already being woken.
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

impl State {
    pub const COUNT: usize = 16;
    pub const ALL: [Self; 14] = [
        Self::Unseen,
        Self::New,
        Self::OnCpu,
        Self::Runnable,
        Self::Preempted,
        Self::Waking,
        Self::Sleeping,
        Self::Uninterruptible,
        Self::Idle,
        Self::Stopped,
        Self::Traced,
        Self::Parked,
        Self::Zombie,
        Self::Dead,
    ];
}

/// A time and a [`State`] in one word, so that no reader sees one without the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Stamp(pub u64);

impl Stamp {
    pub const fn new(time: u64, state: State) -> Self {
        Self::with_code(time, state as u32)
    }

    pub const fn with_code(time: u64, state: u32) -> Self {
        Self(time << 4 | state as u64)
    }

    #[inline(always)]
    pub const fn time(self) -> u64 {
        self.0 >> 4
    }

    #[inline(always)]
    pub const fn state(self) -> u64 {
        self.0 & 15
    }

    /// Whether the task left a CPU; false while it runs and before its first switch.
    #[inline(always)]
    pub const fn has_left(self) -> bool {
        self.state() >= State::Runnable as u64
    }

    pub const fn left_runnable(self) -> bool {
        self.state().wrapping_sub(State::Runnable as u64) < 2
    }
}

/// A task's entry in the table that the low bits of its tid index.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct TaskSlot {
    /// The owner, or 0.
    pub tid: u32,

    // Written when the task is switched, under the run queue's lock.
    /// The rest of this group holds while this and `css_set` are unchanged.
    pub cgroup_generation: u32,
    /// The low half of its address.
    pub css_set: u32,
    pub cgroup_id: u32,
    pub cgroup_slot: u32,
    /// The kernel's count of the task's switches, as of the last one that was seen.
    pub switch_count: u32,
    /// Of its `task_struct`. Written when the slot is claimed, too.
    pub address: u64,
    pub switched: Stamp,
    /// `woken` as it stood when the task last got a CPU.
    pub woken_before: u64,
    /// A [`crate::Class`].
    pub class: u8,
    pub has_quota: u8,

    // Written when the task is woken, under its `pi_lock`.
    pub waker_cpu: u16,
    pub waker_tid: u32,
    pub woken: u64,

    // Written by whichever hook makes the task ready, and when it migrates.
    /// Its CPU's time counters, set back by what it has already waited on other CPUs.
    pub readings: Readings,
    /// Its CPU's clocks of interrupts and steal, set back likewise.
    pub clocks: CpuClocks,
    /// A coarse time.
    pub throttled_elsewhere: u32,
    pub throttle: TimeCounter,
    /// 0 if `throttle` says nothing of the task's present queue.
    pub throttle_noted_at: u64,
    /// The address of the scheduling entity of the queue that `throttle` is about, or 0.
    pub group_entity: u64,
}

const _: () = assert!(size_of::<TaskSlot>() == 128, "a task takes two cache lines");

/// How many slots a tid may try before it goes without.
pub const TASK_PROBES: u32 = 32;

/// The slot that `tid` tries after `probe` others, before masking.
pub const fn task_probe(tid: u32, probe: u32) -> u32 {
    // Tids come in runs, so a fixed step would land on the neighbours that took the first choice.
    let step = tid.wrapping_mul(0x9e37_79b9) >> 8 | 1;
    tid.wrapping_add(probe.wrapping_mul(step))
}

/// Packs who woke a task and where. Never 0, which stands for no wakeup.
pub const fn waker(tid: u32, cpu: u32) -> u64 {
    (cpu as u64 + 1) << 32 | tid as u64
}

/// A task's id in one of the pid namespaces that it is visible in.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct NamespacedId {
    pub tid: u32,
    pub namespace_inode: u32,
    pub tid_in_namespace: u32,
    pub padding: u32,
}

/// What the agent asks about one task, and the answer.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Inspection {
    /// A copy of the task's slot. An address of 0 stands for the agent's own process.
    pub slot: TaskSlot,
    /// Since when the task is thought to have been waiting, or 0 to measure nothing.
    pub ready: u64,
    pub report: TaskReport,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TaskReport {
    /// Only the task's identity is filled in, unless `is_measured`.
    pub delay: DelayNotice,
    /// It is runnable, and has no CPU.
    pub is_waiting: u32,
    /// The kernel's own records agree with `ready`.
    pub is_measured: u32,
    pub cgroup_slot: u32,
    pub switch_count: u32,
    pub address: u64,
    /// The addresses of the process's next thread, or 0, and of the host's next process.
    pub next_thread: u64,
    pub next_process: u64,
}
