//! runlag's kernel side. Each program is named after the tracepoint that it attaches to.

#![no_std]
#![no_main]

mod census;
mod cgroups;
mod kernel;
mod maps;
mod recorder;
mod switch;
mod tasks;

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext as Context;
use aya_log_ebpf::warn;
use runlag_layout::{Body, Stamp, State, TaskSlot, waker};

use crate::kernel::{Cgroup, Pointer, Task, config};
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
    if let Some(slot) = tasks::slot(task(&context, 0).tid()) {
        wake(slot);
    }
}

#[btf_tracepoint]
pub fn sched_wakeup_new(context: Context) {
    if let Some(slot) = tasks::slot(task(&context, 0).tid()) {
        // The tid's last owner may not have made its final switch yet.
        tasks::clear(slot);
        publish(&mut slot.switched, Stamp::new(0, State::New));
        wake(slot);
    }
}

#[inline(always)]
fn wake(slot: &mut TaskSlot) {
    // SAFETY: these helpers have no preconditions.
    unsafe {
        slot.waker = waker(bpf_get_current_pid_tgid() as u32, bpf_get_smp_processor_id());
        publish(&mut slot.woken, bpf_ktime_get_ns());
    }
}

#[btf_tracepoint]
pub fn sched_migrate_task(context: Context) {
    let moved = task(&context, 0);
    let from = moved.0.field::<u32>(config!(offsets.task_cpu)) as u16;
    let to = context.arg::<u32>(1) as u16;
    if from != to
        && let Some(event) = Recorder::begin()
    {
        event.cpu.totals.migrations += 1;
        let by_tid = bpf_get_current_pid_tgid() as u32;
        event.finish(moved.subject(moved.tid()), Body::Migration { from, to, by_tid });
    }
}

/// A thread that calls exec takes its leader's tid, and would leave its own slot behind.
#[btf_tracepoint]
pub fn sched_process_exec(context: Context) {
    let old_tid: u32 = context.arg(1);
    let tid = task(&context, 0).tid();
    if old_tid == tid {
        return;
    }
    if let Some(slot) = tasks::slot(old_tid) {
        tasks::release(slot);
    }
    // SAFETY: the helper has no preconditions.
    if let Some(cpu) = entry(&CPUS, unsafe { bpf_get_smp_processor_id() }) {
        cpu.current.tid = tid;
    }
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

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
