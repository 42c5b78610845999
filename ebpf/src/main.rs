//! runlag's kernel side. Each hook is named after the tracepoint that it attaches to.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod causes;
mod cgroups;
mod deadline;
mod delay;
mod inspect;
mod interruptions;
mod kernel;
mod maps;
mod namespaces;
mod notices;
mod object;
mod python;
mod recorder;
mod resync;
mod sampler;
mod switch;
mod tasks;
mod throttle;
mod user_stack;

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext as Context;
use aya_log_ebpf::warn;
use runlag_layout::{Body, Cpu, Stamp, State, TaskSlot};

use crate::kernel::{Cgroup, Pointer, Task, load};
use crate::maps::{CPUS, entry, publish};
use crate::recorder::Recorder;

#[inline(always)]
fn task(context: &Context, argument: usize) -> Task {
    Task(Pointer(context.arg(argument)))
}

#[btf_tracepoint]
pub fn sched_switch(context: Context) {
    let prev = task(&context, 1);
    // A preempted task stays on the run queue, whatever state it had just set.
    let state = if context.arg::<u64>(0) != 0 {
        State::Preempted
    } else {
        prev.leaving_state(|| context.arg(3))
    };
    switch::record(prev, state, task(&context, 2));
}

#[btf_tracepoint]
pub fn sched_waking(context: Context) {
    let woken = task(&context, 0);
    if let Some(slot) = tasks::slot(woken, woken.tid()) {
        wake(woken, slot);
    }
}

#[btf_tracepoint]
pub fn sched_wakeup_new(context: Context) {
    let born = task(&context, 0);
    let Some(slot) = tasks::slot(born, born.tid()) else { return };
    // The tid's last owner may not have made its final switch yet.
    tasks::clear(slot);
    publish(&mut slot.switched, Stamp::new(0, State::New));
    if let (Some(cpu), Some(generation)) = (this_cpu(), cgroups::generation()) {
        cgroups::follow(born, slot, cpu, generation);
    }
    wake(born, slot);
}

#[inline(always)]
fn wake(task: Task, slot: &mut TaskSlot) {
    // SAFETY: these helpers have no preconditions.
    let (now, cpu) = unsafe { (bpf_ktime_get_ns(), bpf_get_smp_processor_id()) };
    // Where returns are guarded against speculation, a helper call costs as much as all the rest.
    let running = entry(&CPUS, cpu).filter(|cpu| cpu.since != 0).map(|cpu| cpu.tid);
    slot.waker_tid = running.unwrap_or_else(|| bpf_get_current_pid_tgid() as u32);
    slot.waker_cpu = cpu as u16;
    publish(&mut slot.woken, now);
    // A task that was preempted on its way to sleep has been ready since then.
    if !load(&slot.switched).left_runnable() {
        let cpu_id = task.cpu();
        if let (Some(cpu), Some(own)) =
            (entry(&CPUS, cpu_id), cgroups::counters(cpu_id, slot.cgroup_slot))
        {
            slot.readings = causes::read(cpu, own, now);
            slot.clocks = interruptions::read(cpu, now, || task.run_queue());
        } else {
            (slot.readings, slot.clocks) = Default::default();
        }
        throttle::begin(task, slot, now);
    }
}

#[btf_tracepoint]
pub fn sched_migrate_task(context: Context) {
    let moved = task(&context, 0);
    let (tid, from, to) = (moved.tid(), moved.cpu(), context.arg::<u32>(1));
    if from == to {
        return;
    }
    let Some(event) = Recorder::begin() else { return };
    event.cpu.totals.migrations += 1;
    if let Some(slot) = tasks::slot(moved, tid) {
        let readings = |cpu| causes::read_on(cpu, slot, event.now).unwrap_or_default();
        slot.readings = readings(to).minus(readings(from).minus(slot.readings));
        interruptions::migrate(moved, slot, to, event.now);
        throttle::migrate(moved, slot, to, event.now);
    }
    let (from, to, by_tid) = (from as u16, to as u16, bpf_get_current_pid_tgid() as u32);
    event.finish(moved.subject(tid), Body::Migration { from, to, by_tid });
}

#[btf_tracepoint]
pub fn sched_process_exec(context: Context) {
    let (old_tid, tid) = (context.arg::<u32>(1), task(&context, 0).tid());
    let Some(slot) = tasks::slot(task(&context, 0), old_tid) else { return };
    // A kernel thread can become a program.
    slot.css_set = 0;
    // A thread that calls exec takes its leader's tid, and would leave its own slot behind.
    if old_tid != tid {
        tasks::release(slot);
        if let Some(cpu) = this_cpu() {
            cpu.tid = tid;
        }
    }
}

#[inline(always)]
fn this_cpu() -> Option<&'static mut Cpu> {
    // SAFETY: the helper has no preconditions.
    entry(&CPUS, unsafe { bpf_get_smp_processor_id() })
}

#[btf_tracepoint]
pub fn cgroup_attach_task(_: Context) {
    cgroups::start_new_generation();
}

#[btf_tracepoint]
pub fn cgroup_rmdir(context: Context) {
    let cgroup = Cgroup(Pointer(context.arg(0)));
    if cgroup.is_in_our_hierarchy() {
        cgroups::mark_removed(cgroup.node().id());
    }
}

#[btf_tracepoint]
pub fn cgroup_rename(context: Context) {
    let cgroup = Cgroup(Pointer(context.arg(0)));
    if cgroup.is_in_our_hierarchy() && cgroups::announce_rename(cgroup.node()).is_none() {
        warn!(&context, "a cgroup was renamed in a burst of new ones, and keeps its old name");
    }
}
