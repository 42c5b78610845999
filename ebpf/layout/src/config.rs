//! What the loader tells the programs before they start.

/// Slots in a host-wide histogram; the last takes whatever exceeds every bound.
pub const BUCKETS: usize = 32;
/// Slots in a cgroup's histogram.
pub const CGROUP_BUCKETS: usize = 8;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Config {
    /// Inclusive upper bounds in nanoseconds, ascending, padded with [`NO_BOUND`].
    pub bounds: [u64; BUCKETS],
    pub cgroup_bounds: [u64; CGROUP_BUCKETS],
    pub offsets: Offsets,
    /// Task slots, less one. A power of two, as is the ring's length.
    pub task_mask: u32,
    pub ring_mask: u32,
    pub cgroup_slots: u32,
    /// The cpu controller's cgroup v1 hierarchy, or 0 for cgroup v2.
    pub hierarchy: u32,
    /// Whether `sched_switch` has its `prev_state` argument.
    pub has_prev_state: u32,
    pub padding: u32,
}

/// Above any duration, yet small enough that subtracting from it gives a sign.
pub const NO_BOUND: u64 = i64::MAX as u64;

/// Byte offsets of kernel fields, from the running kernel's BTF.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Offsets {
    pub task_state: u32,
    pub task_exit_state: u32,
    pub task_tid: u32,
    pub task_pid: u32,
    pub task_prio: u32,
    pub task_comm: u32,
    pub task_cpu: u32,
    pub task_on_cpu: u32,
    pub task_css_set: u32,
    pub task_thread_pid: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_nr: u32,
    pub upid_namespace: u32,
    pub namespace_inode: u32,
    /// `dfl_cgrp` under cgroup v2; the cpu controller's entry in `subsys` under v1.
    pub css_set_member: u32,
    pub css_cgroup: u32,
    pub cgroup_flags: u32,
    pub cgroup_node: u32,
    pub cgroup_root: u32,
    pub root_hierarchy: u32,
    pub node_id: u32,
    pub node_name: u32,
    pub node_parent: u32,
    pub padding: u32,
}

/// The one map entry that user space writes while the programs run.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Control {
    /// When the last hook was attached, or 0 before that.
    pub armed_at: u64,
}
