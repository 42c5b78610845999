//! Samples stacks on a timer. A CPU hog never switches, so no hook could say what it runs.

use aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use runlag_layout::{BUSY_TAG, BusyNotice, ProgramId, SAMPLES_PER_CPU, SamplerState, StackSample};

use crate::kernel::{Pointer, Task, config, probe};
use crate::maps::{BUSY, COPIES, CPUS, DELAY_NOTICES, SAMPLER, SAMPLES, entry, publish};
use crate::{python, throttle, user_stack};

#[perf_event]
pub fn sample_stacks(context: PerfEventContext) {
    sample(&context);
}

#[inline(always)]
fn sample(context: &PerfEventContext) -> Option<()> {
    let ids = bpf_get_current_pid_tgid();
    if ids == 0 {
        return None;
    }
    // SAFETY: the helper has no preconditions.
    let cpu = unsafe { bpf_get_smp_processor_id() };
    let first = cpu * SAMPLES_PER_CPU;
    let taken = &mut entry(&SAMPLES, first)?.taken;
    let last_pid = entry(&SAMPLES, first + *taken % SAMPLES_PER_CPU)?.pid;
    *taken = taken.wrapping_add(1);
    let sample = entry(&SAMPLES, first + *taken % SAMPLES_PER_CPU)?;
    publish(&mut sample.time, 0);
    (sample.tid, sample.pid) = (ids as u32, (ids >> 32) as u32);
    sample.program = current_program().unwrap_or_default();
    user_stack::follow_frame_pointers(context, &mut sample.kernel, &mut sample.user);
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    publish(&mut sample.time, now);
    // SAFETY: the entry is this CPU's, and lives as long as the program.
    let state = unsafe { &mut *SAMPLER.get_ptr_mut(0)? };
    if sample.user[0] == 0 {
        return None;
    }
    if is_wanted(state, cpu, now)? {
        python::send(sample.program, cpu, now);
        send_copy(context, state, sample, cpu);
    }
    if sample.pid == last_pid {
        report_busy(sample.pid, sample.program, sample.user[0], now)?;
    }
    Some(())
}

/// Whether the sample may come to explain a delay.
#[inline(always)]
fn is_wanted(state: &mut SamplerState, cpu: u32, now: u64) -> Option<bool> {
    let task = Task::current();
    let has_waiting_tasks = config!(has_run_queue) == 0
        || probe::<u32>(task.run_queue(), config!(program.queued_tasks)) > 1;
    let delay_ns = entry(&CPUS, cpu)?.totals.delay.sum;
    Some(state.is_contended(now, delay_ns, has_waiting_tasks) || throttle::has_quota(task))
}

#[inline(always)]
fn send_copy(context: &PerfEventContext, state: &mut SamplerState, sample: &StackSample, cpu: u32) {
    let is_sent =
        user_stack::send(context, (&COPIES, 0), &config!(stack), sample.user[0], |copy| {
            (copy.time, copy.cpu, copy.lost) = (sample.time, cpu, state.lost);
            (copy.pid, copy.program) = (sample.pid, sample.program);
        });
    state.lost = if is_sent { 0 } else { state.lost.wrapping_add(1) };
}

#[inline(always)]
fn current_program() -> Option<ProgramId> {
    const PF_RANDOMIZE: u32 = 0x40_0000;
    // SAFETY: the helper has no preconditions.
    let task = Pointer(unsafe { bpf_get_current_task() } as *const u8);
    let memory: Pointer = probe(task, config!(program.task_memory));
    // During an exec it is 0, while the registers are still the old program's.
    let code_end: u64 = probe(memory, config!(program.code_end));
    if code_end == 0 {
        return None;
    }
    let mut inode = 0;
    if probe::<u32>(task, config!(program.task_flags)) & PF_RANDOMIZE == 0 {
        let file: Pointer = probe(memory, config!(program.executable));
        inode = probe(
            probe::<Pointer>(file, config!(program.file_inode)),
            config!(program.inode_number),
        );
    }
    Some(ProgramId::new(probe(memory, config!(program.stack_start)), code_end, inode))
}

/// Lets the agent read a hog's mappings before it exits. At most every eight seconds for each.
#[inline(always)]
fn report_busy(pid: u32, program: ProgramId, address: u64, now: u64) -> Option<()> {
    let mark = now >> 33 << 32 | u64::from(pid ^ program.0);
    if core::mem::replace(entry(&BUSY, pid % 256)?, mark) == mark {
        return None;
    }
    let notice = BusyNotice { tag: BUSY_TAG, pid: pid.into(), address };
    DELAY_NOTICES.output::<BusyNotice>(&notice, BPF_RB_FORCE_WAKEUP.into()).ok()
}
