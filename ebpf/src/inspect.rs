//! Looks at one task for the agent. It goes by address, so no pid namespace hides a task from it.

use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use runlag_layout::{Cause, Field, Inspection, TaskReport};

use crate::cgroups::Change;
use crate::delay::Wait;
use crate::kernel::{Address, Reader, Task, between, config, probe};
use crate::maps::{CPUS, INSPECTION, entry};
use crate::throttle::Moment;
use crate::{cgroups, delay, throttle};

/// Attached to nothing. The agent runs it, with its question in the map.
#[raw_tracepoint]
pub fn inspect_task(_: RawTracePointContext) {
    let Some(inspection) = entry(&INSPECTION, 0) else { return };
    let task = match inspection.slot.address {
        0 => Task(Task::current().0.field(Field::TaskLeader)),
        address => Task(Address(address)),
    };
    describe(task, &mut inspection.report);
    if inspection.ready != 0 && inspection.report.delay.tid == inspection.slot.tid {
        measure(task, inspection);
    }
}

#[inline(always)]
fn describe(task: Task<Address>, report: &mut TaskReport) {
    delay::identify(task, &mut report.delay);
    report.address = task.0.address();
    report.switch_count = task.switch_count();
    report.is_waiting = is_waiting(task, false).into();
    report.is_measured = 0;
    let (processes, threads) = (config!(probed.task_processes), config!(probed.task_threads));
    report.next_process = probe::<u64>(task.0, processes).wrapping_sub(processes.into());
    let head =
        task.0.field::<u64>(Field::TaskSignal).wrapping_add(config!(probed.signal_threads).into());
    let next: u64 = probe(task.0, threads);
    report.next_thread = if next == head { 0 } else { next.wrapping_sub(threads.into()) };
}

/// A preempted task stays on the run queue, whatever state it had just set.
#[inline(always)]
fn is_waiting(task: Task<Address>, was_preempted: bool) -> bool {
    (was_preempted || task.raw_state() == 0) && task.0.field::<u8>(Field::TaskOnCpu) == 0
}

#[inline(always)]
fn measure(task: Task<Address>, inspection: &mut Inspection) -> Option<()> {
    let Inspection { slot, ready, report } = inspection;
    if !is_waiting(task, slot.switched.left_runnable()) {
        return None;
    }
    // SAFETY: these helpers have no preconditions.
    let (now, this_cpu) = unsafe { (bpf_ktime_get_ns(), bpf_get_smp_processor_id()) };
    let mut lag = 0;
    if config!(has_run_queue) != 0 {
        let clock = |task: Task<Address>| task.run_queue().field(Field::RunQueueClock);
        lag = between(clock(task), clock(Task::current()));
    }
    let (cpu_id, left) = (task.cpu(), slot.switched);
    let mut wait = Wait {
        cpu_id,
        at: Moment { now, lag },
        delay: between(*ready, now),
        left,
        change: Change::None,
    };
    if delay::has_gap(task, slot, &wait) {
        return None;
    }
    wait.change = cgroups::follow(task, slot, entry(&CPUS, this_cpu)?, cgroups::generation()?);
    let accounts = (&*entry(&CPUS, cpu_id)?, &*cgroups::counters(cpu_id, slot.cgroup_slot)?);
    let notice = &mut report.delay;
    delay::measure(task, slot, accounts, &wait, notice);
    if !left.has_left() && slot.throttle_noted_at == 0 && throttle::is_throttled(task) {
        // It was already throttled when the hooks first met it.
        notice.causes = [0; _];
        notice.causes[Cause::Throttled as usize] = wait.delay;
    }
    notice.is_background = task.is_background().into();
    delay::describe(task, slot, &wait, notice);
    (report.cgroup_slot, report.is_measured) = (slot.cgroup_slot, 1);
    Some(())
}
