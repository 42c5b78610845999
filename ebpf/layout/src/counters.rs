//! Histograms and counters. Each CPU writes only its own.

use crate::{BUCKETS, CGROUP_BUCKETS, State, TaskSlot};

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Histogram<const N: usize>
where
    [u64; N]: Default,
{
    /// Nanoseconds; wraps.
    pub sum: u64,
    pub counts: [u64; N],
}

/// Why the kernel side could not measure or keep something.
#[derive(Clone, Copy)]
pub enum Loss {
    /// No slot for a task: its wait and delay are unknown.
    TaskTable,
    /// No slot for a cgroup: it is counted as "other".
    CgroupTable,
    /// A task ran after a sleep, and its wakeup was not seen.
    Wakeup,
    /// The kernel skipped the hook for a switch, so one stay and one wait are unknown.
    Switch,
    /// An event on a CPU that was added after the rings were sized.
    Cpu,
}

pub const LOSSES: usize = 5;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Totals {
    /// By the [`State`] in which the task left.
    pub switches: [u64; State::COUNT],
    pub idle_switches: u64,
    pub migrations: u64,
    pub lost: [u64; LOSSES],
    pub delay: Histogram<BUCKETS>,
    pub run: Histogram<BUCKETS>,
    /// By the [`State`] in which the wait began.
    pub wait: [Histogram<BUCKETS>; State::COUNT],
}

/// What a CPU is doing now.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Current {
    /// Twice the number of records written, plus one while a hook is at work.
    pub sequence: u64,
    /// The last switch, or 0 before the first.
    pub since: u64,
    pub tid: u32,
    pub cgroup_slot: u32,
}

#[repr(C, align(64))]
pub struct Cpu {
    pub current: Current,
    /// No new cgroup slot is sought before this time, once they have run out.
    pub cgroups_full_until: u64,
    pub totals: Totals,
    /// Stands in for a task that found no slot.
    pub spare_slot: TaskSlot,
}

/// One cgroup on one CPU.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct CgroupCounters {
    pub run: u64,
    pub delay: Histogram<CGROUP_BUCKETS>,
}

/// The slot of cgroups that have none of their own.
pub const OTHER_CGROUP: u32 = 0;
/// Takes the place of the slot in a notice that only renames a cgroup.
pub const RENAMED_CGROUP: u32 = u32::MAX;
/// The longest notice. It holds a `u32` slot and then, from the cgroup up to the root, a `u32` id
/// and a NUL-terminated name for each level. The root's name is empty.
pub const CGROUP_NOTICE_BYTES: usize = 4096;
/// The deepest cgroup whose path can be read.
pub const CGROUP_LEVELS: usize = 64;
