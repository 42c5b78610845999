//! Where the running kernel keeps the fields that the programs read.

use runlag_layout::{Field, ProbedOffsets, ProgramOffsets, StackOffsets, ThrottleClock};

use crate::Error;
use crate::btf::KernelTypes;

/// Each field's structure, and the paths that it has had there.
const ALWAYS: &[(Field, &str, &str)] = &[
    (Field::TaskState, "task_struct", "__state state"),
    (Field::TaskExitState, "task_struct", "exit_state"),
    (Field::TaskFlags, "task_struct", "flags"),
    (Field::TaskTid, "task_struct", "pid"),
    (Field::TaskPid, "task_struct", "tgid"),
    (Field::TaskPrio, "task_struct", "prio"),
    (Field::TaskNormalPrio, "task_struct", "normal_prio"),
    (Field::TaskPolicy, "task_struct", "policy"),
    (Field::TaskCommLow, "task_struct", "comm"),
    (Field::TaskCpu, "task_struct", "cpu thread_info.cpu"),
    (Field::TaskOnCpu, "task_struct", "on_cpu"),
    (Field::TaskWakeLock, "task_struct", "pi_lock"),
    (Field::TaskVoluntarySwitches, "task_struct", "nvcsw"),
    (Field::TaskInvoluntarySwitches, "task_struct", "nivcsw"),
    (Field::TaskLastRan, "task_struct", "se.exec_start"),
    (Field::TaskLeader, "task_struct", "group_leader"),
    (Field::TaskSignal, "task_struct", "signal"),
    (Field::DeadlineRuntime, "task_struct", "dl.dl_runtime"),
    (Field::DeadlineRuntimeLeft, "task_struct", "dl.runtime"),
    (Field::DeadlineRelative, "task_struct", "dl.dl_deadline"),
    (Field::DeadlineAbsolute, "task_struct", "dl.deadline"),
    (Field::DeadlinePeriod, "task_struct", "dl.dl_period"),
    (Field::DeadlineFlags, "task_struct", "dl.dl_throttled"),
    (Field::TaskCssSet, "task_struct", "cgroups"),
    (Field::TaskThreadPid, "task_struct", "thread_pid"),
    (Field::PidLevel, "pid", "level"),
    (Field::CssCgroup, "cgroup_subsys_state", "cgroup"),
    (Field::CgroupFlags, "cgroup", "self.flags"),
    (Field::CgroupNode, "cgroup", "kn"),
    (Field::CgroupRoot, "cgroup", "root"),
    (Field::RootHierarchy, "cgroup_root", "hierarchy_id"),
    (Field::NodeId, "kernfs_node", "id"),
    (Field::NodeName, "kernfs_node", "name"),
    (Field::NodeParent, "kernfs_node", "__parent parent"),
];

const IDLE_GROUPS: &[(Field, &str, &str)] = &[
    (Field::TaskGroup, "task_struct", "sched_task_group"),
    (Field::GroupIdle, "task_group", "idle"),
    (Field::GroupParent, "task_group", "parent"),
];

pub fn of_program(types: &KernelTypes) -> Result<ProgramOffsets, Error> {
    Ok(ProgramOffsets {
        task_flags: types.offset("task_struct", "flags")?,
        task_memory: types.offset("task_struct", "mm")?,
        stack_start: types.offset("mm_struct", "start_stack")?,
        code_end: types.offset("mm_struct", "end_code")?,
        executable: types.offset("mm_struct", "exe_file")?,
        file_inode: types.offset("file", "f_inode")?,
        inode_number: types.offset("inode", "i_ino")?,
        queued_tasks: types.offset("rq", "nr_running")?,
    })
}

pub fn of_stack(types: &KernelTypes, copies_stacks: bool) -> Result<StackOffsets, Error> {
    Ok(StackOffsets {
        task_kernel_stack: types.offset("task_struct", "stack")?,
        task_thread_pointer: types.offset("task_struct", "thread.fsbase thread.uw.tp_value")?,
        task_memory: types.offset("task_struct", "mm")?,
        memory_stack_start: types.offset("mm_struct", "start_stack")?,
        registers_size: types.size("pt_regs")?,
        instruction_pointer: types.offset("pt_regs", "ip pc")?,
        stack_pointer: types.offset("pt_regs", "sp")?,
        copies_stacks: copies_stacks.into(),
    })
}

const RUN_QUEUE: &[(Field, &str, &str)] = &[
    (Field::TaskQueue, "task_struct", "se.cfs_rq"),
    (Field::QueueRunQueue, "cfs_rq", "rq"),
    (Field::RunQueueClock, "rq", "clock"),
    (Field::RunQueueTaskClock, "rq", "clock_task"),
];

const SCHED_INFO: &[(Field, &str, &str)] =
    &[(Field::TaskLastArrival, "task_struct", "sched_info.last_arrival")];

const INTERRUPT_CLOCK: &[(Field, &str, &str)] =
    &[(Field::RunQueueInterrupt, "rq", "prev_irq_time")];
const STEAL_CLOCK: &[(Field, &str, &str)] = &[(Field::RunQueueSteal, "rq", "prev_steal_time_rq")];

pub struct Offsets {
    pub has_run_queue: bool,
    pub has_sched_info: bool,
    pub has_interrupt_clock: bool,
    pub has_steal_clock: bool,
    pub has_idle_groups: bool,
    pub fields: Vec<(Field, u32)>,
    pub probed: ProbedOffsets,
    pub throttle_clock: ThrottleClock,
}

impl Offsets {
    pub fn find(types: &KernelTypes, is_cgroup_v1: bool) -> Result<Self, Error> {
        let probed = ProbedOffsets {
            pid_numbers: types.offset("pid", "numbers")?,
            upid_size: types.size("upid")?,
            upid_nr: types.offset("upid", "nr")?,
            upid_namespace: types.offset("upid", "ns")?,
            namespace_inode: types.offset("pid_namespace", "ns.inum")?,
            task_processes: types.offset("task_struct", "tasks")?,
            task_threads: types.offset("task_struct", "thread_node")?,
            signal_threads: types.offset("signal_struct", "thread_head")?,
            ..ProbedOffsets::default()
        };
        let mut offsets = Self {
            has_run_queue: false,
            has_sched_info: false,
            has_interrupt_clock: false,
            has_steal_clock: false,
            has_idle_groups: false,
            fields: Vec::new(),
            probed,
            throttle_clock: ThrottleClock::None,
        };
        offsets.add(types, ALWAYS)?;
        offsets.has_idle_groups = offsets.add(types, IDLE_GROUPS).is_ok();
        offsets.has_run_queue = offsets.add(types, RUN_QUEUE).is_ok();
        offsets.has_sched_info = offsets.has_run_queue && offsets.add(types, SCHED_INFO).is_ok();
        offsets.has_interrupt_clock = offsets.add(types, INTERRUPT_CLOCK).is_ok();
        offsets.has_steal_clock = offsets.add(types, STEAL_CLOCK).is_ok();
        offsets.fields.push((Field::TaskCommHigh, types.offset("task_struct", "comm")? + 8));
        let member = if is_cgroup_v1 {
            types.offset("css_set", "subsys")? + 8 * types.cpu_controller()?
        } else {
            types.offset("css_set", "dfl_cgrp")?
        };
        offsets.fields.push((Field::CssSetMember, member));
        if types.offset("cfs_rq", "throttle_count").is_ok()
            && let Err(error) = offsets.add_throttling(types)
        {
            log::warn!("throttling will be taken for other causes: {error}");
        }
        Ok(offsets)
    }

    pub fn by_field(&self) -> [u32; Field::ROOM] {
        let mut offsets = [0; _];
        for &(field, offset) in &self.fields {
            offsets[field as usize] = offset;
        }
        offsets
    }

    fn add(&mut self, types: &KernelTypes, fields: &[(Field, &str, &str)]) -> Result<(), Error> {
        for &(field, structure, paths) in fields {
            self.fields.push((field, types.offset(structure, paths)?));
        }
        Ok(())
    }

    fn add_throttling(&mut self, types: &KernelTypes) -> Result<(), Error> {
        let has = |structure, path| types.offset(structure, path).is_ok();
        let own = ("throttled_clock_self_time", "throttled_clock_self", "clock");
        let (kind, (total, start, clock)) = if has("task_struct", "throttled") {
            (ThrottleClock::PerTask, own)
        } else if has("cfs_rq", own.0) {
            (ThrottleClock::Own, own)
        } else if has("cfs_rq", "throttled_clock_pelt") {
            (
                ThrottleClock::Pelt,
                ("throttled_clock_pelt_time", "throttled_clock_pelt", "clock_pelt"),
            )
        } else {
            (
                ThrottleClock::Task,
                ("throttled_clock_task_time", "throttled_clock_task", "clock_task"),
            )
        };
        self.add(
            types,
            &[
                (Field::TaskGroup, "task_struct", "sched_task_group"),
                (Field::TaskGroupEntity, "task_struct", "se.parent"),
                (Field::EntityParent, "sched_entity", "parent"),
                (Field::EntityQueue, "sched_entity", "my_q"),
                (Field::GroupOwnQuota, "task_group", "cfs_bandwidth.quota"),
                (Field::GroupPeriod, "task_group", "cfs_bandwidth.period"),
                (Field::GroupCgroup, "task_group", "css.cgroup"),
                (Field::QueueGroup, "cfs_rq", "tg"),
                (Field::QueueThrottledAt, "cfs_rq", "throttled_clock_pelt throttled_clock_task"),
                (Field::GroupQuota, "task_group", "cfs_bandwidth.hierarchical_quota"),
                (Field::QueueThrottleTotal, "cfs_rq", total),
                (Field::QueueThrottleStart, "cfs_rq", start),
                (Field::QueueThrottleCount, "cfs_rq", "throttle_count"),
                (Field::RunQueueThrottleClock, "rq", clock),
                (Field::RunQueueLostIdle, "rq", "lost_idle_time"),
            ],
        )?;
        self.probed.group_queues = types.offset("task_group", "cfs_rq")?;
        if kind == ThrottleClock::PerTask {
            self.add(types, &[(Field::TaskIsThrottled, "task_struct", "throttled")])?;
        }
        self.throttle_clock = kind;
        Ok(())
    }
}
