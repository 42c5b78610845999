//! What the loader tells the programs before they start.

use crate::{BUCKETS, Bounds, CGROUP_BUCKETS};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    pub bounds: Bounds<BUCKETS>,
    pub cgroup_bounds: Bounds<CGROUP_BUCKETS>,
    /// Each cgroup's worst delays from this long on are sent as [`crate::DelayNotice`]s.
    pub notable_ns: u64,
    /// A notice of a delay this long wakes the agent.
    pub incident_ns: u64,
    /// Task slots, less one. A power of two, as is the ring's length.
    pub task_mask: u32,
    pub ring_mask: u32,
    pub cgroup_slots: u32,
    /// The cpu controller's cgroup v1 hierarchy, or 0 for cgroup v2.
    pub hierarchy: u32,
    /// Whether `sched_switch` has its `prev_state` argument.
    pub has_prev_state: u32,
    /// A [`ThrottleClock`].
    pub throttle_clock: u32,
    /// Whether cgroups have `cpu.idle`.
    pub has_idle_groups: u32,
    /// Whether a task leads to its CPU's run queue, and so to the scheduler's clocks.
    pub has_run_queue: u32,
    /// Whether tasks have `sched_info` too.
    pub has_sched_info: u64,
    /// Whether the run queue has a clock of interrupt time, and one of steal time. They may stand at 0.
    pub has_interrupt_clock: u32,
    pub has_steal_clock: u32,
    /// By [`Field`], for reads from an address whose type the verifier does not know.
    pub offsets: [u32; Field::ROOM],
    pub probed: ProbedOffsets,
    pub program: crate::ProgramOffsets,
    pub stack: crate::StackOffsets,
}

/// How this kernel times the throttling of a cgroup's run queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ThrottleClock {
    /// It has no CPU quotas.
    None,
    /// On the task clock, while `throttle_count` is above zero.
    Task,
    /// The same, on the load tracking clock.
    Pelt,
    /// On the run queue's clock, while the start time is above zero.
    Own,
    /// The same, but tasks are throttled one by one as they return to user space.
    PerTask,
}

/// Offsets that are used through `bpf_probe_read_kernel`, to index arrays.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ProbedOffsets {
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_nr: u32,
    pub upid_namespace: u32,
    pub namespace_inode: u32,
    pub group_queues: u32,
    pub padding: u32,
    pub task_processes: u32,
    pub task_threads: u32,
    pub signal_threads: u32,
}

/// A field of a kernel structure.
///
/// Rust has no CO-RE. The programs load from a placeholder offset instead, and the loader rewrites
/// those instructions with what the running kernel's BTF says. Should the compiler merge two such
/// loads into one, every verifier rejects the program.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    TaskState,
    TaskExitState,
    TaskFlags,
    TaskTid,
    TaskPid,
    TaskPrio,
    TaskNormalPrio,
    TaskPolicy,
    TaskCommLow,
    TaskCommHigh,
    TaskCpu,
    TaskOnCpu,
    TaskVoluntarySwitches,
    TaskInvoluntarySwitches,
    TaskLastArrival,
    TaskWakeLock,
    TaskLastRan,
    TaskIsThrottled,
    TaskGroupEntity,
    TaskLeader,
    TaskSignal,
    DeadlineRuntime,
    DeadlineRuntimeLeft,
    DeadlineRelative,
    DeadlineAbsolute,
    DeadlinePeriod,
    DeadlineFlags,
    TaskCssSet,
    TaskThreadPid,
    TaskGroup,
    TaskQueue,
    PidLevel,
    /// The cgroup under v2; the cpu controller's state under v1.
    CssSetMember,
    CssCgroup,
    CgroupFlags,
    CgroupNode,
    CgroupRoot,
    RootHierarchy,
    NodeId,
    NodeName,
    NodeParent,
    GroupIdle,
    GroupParent,
    GroupQuota,
    GroupOwnQuota,
    GroupPeriod,
    GroupCgroup,
    EntityParent,
    EntityQueue,
    QueueGroup,
    QueueThrottledAt,
    QueueThrottleTotal,
    QueueThrottleStart,
    QueueThrottleCount,
    QueueRunQueue,
    RunQueueClock,
    RunQueueTaskClock,
    RunQueueThrottleClock,
    RunQueueLostIdle,
    RunQueueInterrupt,
    RunQueueSteal,
}

impl Field {
    /// More than there are.
    pub const ROOM: usize = 80;

    /// Beyond the end of every map value, so no other load has such an offset.
    pub const FIRST_PLACEHOLDER: i16 = 0x7000;

    pub const fn placeholder(self) -> i16 {
        Self::FIRST_PLACEHOLDER + 8 * self as i16
    }
}

/// The one entry that all CPUs read and that changes while the programs run.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Control {
    /// When the last hook was attached, or 0 before that.
    pub armed_at: u64,
    /// Raised, atomically and from either side, to make every task look its cgroup up again.
    pub cgroup_generation: u64,
    /// When any task was last moved to another cgroup.
    pub moved_at: u64,
}
