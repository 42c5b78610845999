//! Puts a CPU's accounts right when its task came by a switch that was not seen.

use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use runlag_layout::{Class, Cpu, Field, Loss, Stamp, State};

use crate::kernel::{Address, Reader, Task, between, config, load};
use crate::maps::{CPUS, entry, publish};
use crate::{causes, cgroups, interruptions, tasks};

/// Attached to nothing. The agent runs it on a CPU, which may not switch for hours.
#[raw_tracepoint]
pub fn resync_cpu(_: RawTracePointContext) {
    // SAFETY: these helpers have no preconditions.
    let (now, cpu_id) = unsafe { (bpf_ktime_get_ns(), bpf_get_smp_processor_id()) };
    let task = Task::current();
    if let Some(cpu) = entry(&CPUS, cpu_id)
        && cpu.copied_at == 0
    {
        interruptions::copy_clocks(cpu, task, now);
    }
    if let Some(cpu) = entry(&CPUS, cpu_id)
        && cpu.task != task.0.address()
    {
        let tid = task.tid();
        if tid != 0
            && let (Some(slot), Some(generation)) = (tasks::slot(task, tid), cgroups::generation())
        {
            cgroups::follow(task, slot, cpu, generation);
        }
        // Between switches the scheduler's clock is a tick old or more, so the task seems to have
        // come later than it did. The CPU must not count as idle until then.
        let known_until = cpu.since.max(cpu.synced_at);
        if cpu.class == Class::Idle as u32 && known_until != 0 {
            causes::stop(cpu, cpu_id, known_until);
            causes::start(cpu, known_until, Class::Unknown as u32, None);
        }
        resync(cpu, cpu_id, now, task);
    }
}

/// Makes `task` the CPU's task. The kernel says when the one before left and when this one came;
/// the time in between is nobody's.
#[cold]
#[inline(never)]
#[unsafe(export_name = "resync")]
pub fn resync(cpu: &mut Cpu, cpu_id: u32, now: u64, task: Task<Address>) {
    let mut known_until = cpu.since.max(cpu.synced_at);
    if known_until == 0 {
        known_until = now;
    } else {
        cpu.totals.lost[Loss::Switch as usize] += 1;
    }
    let tid = task.tid();
    let time_of = |stamp: u64, clock: Field| {
        let ago = between(stamp, task.run_queue().field(clock));
        now - ago.min(between(known_until, now))
    };
    // A kernel thread's time is dropped: the last one on a CPU that goes offline is never seen to leave.
    let mut left = known_until;
    if cpu.class == Class::User as u32 && config!(has_run_queue) != 0 {
        left = time_of(Address(cpu.task).field(Field::TaskLastRan), Field::RunQueueTaskClock);
    }
    let mut came = left;
    if tid != 0 && config!(has_sched_info) != 0 {
        came = time_of(task.0.field(Field::TaskLastArrival), Field::RunQueueClock);
    }
    if cpu.class == Class::Idle as u32 || left > came {
        left = came;
    }
    causes::stop(cpu, cpu_id, left);
    (cpu.task, cpu.tid, cpu.since, cpu.synced_at) = (task.0.address(), tid, 0, came);
    if tid == 0 {
        return causes::start(cpu, came, Class::Idle as u32, None);
    }
    let Some(slot) = tasks::slot(task, tid) else {
        return causes::start(cpu, came, Class::Unknown as u32, None);
    };
    // It is running, so every wakeup so far is spent.
    slot.woken_before = load(&slot.woken);
    publish(&mut slot.switched, Stamp::new(came, State::OnCpu));
    if slot.cgroup_id == 0 {
        return causes::start(cpu, came, Class::Unknown as u32, None);
    }
    cpu.cgroup_slot = slot.cgroup_slot;
    causes::start(cpu, came, slot.class.into(), cgroups::counters(cpu_id, slot.cgroup_slot));
}
