//! Counters. Each CPU writes only its own.

use crate::{
    CGROUP_BUCKETS, COMMON_CAUSES, CpuClocks, DelayNotice, Histogram, NoticeFilter, State,
    TaskSlot, TimeCounter,
};

/// Why the kernel side could not measure or keep something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// No slot for a task: its wait and delay are unknown.
    TaskTable,
    /// No slot for a cgroup: it is counted as "other".
    CgroupTable,
    /// A task ran after a sleep, and its wakeup was not seen.
    Wakeup,
    /// The kernel skipped the hook for a switch, so one time slice and one wait are unknown.
    Switch,
    /// An event on a CPU that was added after the rings were sized.
    Cpu,
    /// A delay past the incident threshold was filtered out, or found no room.
    Incident,
}

pub const LOSSES: usize = 6;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Totals {
    /// By the [`State`] in which the task left.
    pub switches: [u64; State::COUNT],
    pub idle_switches: u64,
    pub migrations: u64,
    pub lost: [u64; LOSSES],
    pub delay: Histogram,
    pub run: Histogram,
    /// By the [`State`] in which the wait began.
    pub wait: [Histogram; State::COUNT],
}

#[repr(C, align(64))]
pub struct Cpu {
    /// Twice the number of records written, plus one while a hook is at work.
    pub sequence: u64,
    /// Time in softirqs, where the kernel does not time interrupts.
    pub softirq: TimeCounter,
    /// Up to when `clocks` stands for the present. A softirq ends that at once.
    pub fresh_until: u64,
    /// A copy of the run queue's, with `softirq` added, and the copy's interrupt time without that.
    pub clocks: CpuClocks,
    pub kernel_interrupt: u32,
    /// By [`crate::Class`]. A waker on another CPU needs only the cache line that ends before the last.
    pub time_counters: [TimeCounter; 4],
    /// The last switch, or 0 if that is unknown.
    pub since: u64,
    /// The task that is running. Its address is known too, because exec can change its tid.
    pub task: u64,
    pub tid: u32,
    pub class: u32,
    pub cgroup_slot: u32,
    /// Scratch.
    pub leaving: u32,
    /// How much was taken between the last two copies of the clocks, out of [`crate::WHOLE_SLICE`].
    pub interrupted_share: u32,
    /// Scratch: the interrupt and steal shares of the delay that has just ended.
    pub delay_shares: [u8; 2],
    /// The time of the softirqs that have ended.
    pub softirq_ended: u64,
    /// When `clocks` was written.
    pub copied_at: u64,
    /// Its address, or 0.
    pub run_queue: u64,
    pub totals: Totals,
    /// No new cgroup slot is sought before this time, once they have run out.
    pub cgroups_full_until: u64,
    /// From when the running task is known to have had the CPU, if its switch was not seen.
    pub synced_at: u64,
    /// Scratch, for the delay that is being measured.
    pub draft: DelayNotice,
    /// Stands in for a task that found no slot.
    pub spare_slot: TaskSlot,
}

/// One cgroup on one CPU.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct CgroupCounters {
    /// Its kernel threads, and its user tasks.
    pub run: [TimeCounter; 2],
    /// With its [`crate::Interruptions`], these add up to the sum of its delays. Those are in an array
    /// of their own, so that a brief delay touches one cache line here.
    pub causes: [u64; COMMON_CAUSES],
    pub delays: [u64; CGROUP_BUCKETS],
}

/// One cgroup on all CPUs. Seldom written.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CgroupState {
    /// Set by the kernel side. Unlike a notice, a flag cannot be dropped.
    pub is_removed: u64,
    /// Set by user space: the slot that this cgroup shares with the rest of its pod or unit, or 0.
    pub counted_in: u64,
    /// For its ordinary tasks, and for its background tasks.
    pub filters: [NoticeFilter; 2],
}

/// The slot of cgroups that have none of their own.
pub const OTHER_CGROUP: u32 = 0;
/// Takes the place of the slot in a notice that only renames a cgroup.
pub const RENAMED_CGROUP: u32 = u32::MAX;
/// The longest notice. It holds a `u32` slot and then, from the cgroup up to the root, a `u32` id
/// and a NUL-terminated name for each level. The root's name is empty.
pub const CGROUP_NOTICE_BYTES: usize = 4096;
/// The deepest cgroup whose path can be read, counting the root.
pub const CGROUP_LEVELS: usize = 33;
