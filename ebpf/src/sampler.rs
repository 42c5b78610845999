//! Samples stacks on a timer. A CPU hog never switches, so no hook could say what it runs.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_USER_STACK, BPF_RB_FORCE_WAKEUP};
use aya_ebpf::helpers::generated::bpf_get_stack;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use runlag_layout::{BUSY_TAG, BusyNotice, SAMPLES_PER_CPU};

use crate::maps::{BUSY, DELAY_NOTICES, SAMPLES, entry, publish};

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
    let first = unsafe { bpf_get_smp_processor_id() } * SAMPLES_PER_CPU;
    let taken = &mut entry(&SAMPLES, first)?.taken;
    let last_pid = entry(&SAMPLES, first + *taken as u32 % SAMPLES_PER_CPU)?.pid;
    *taken += 1;
    let sample = entry(&SAMPLES, first + *taken as u32 % SAMPLES_PER_CPU)?;
    publish(&mut sample.time, 0);
    (sample.tid, sample.pid) = (ids as u32, (ids >> 32) as u32);
    for (frames, flags) in [(&mut sample.kernel[..], 0), (&mut sample.user[..], BPF_F_USER_STACK)] {
        let bytes = size_of_val(frames) as u32;
        // SAFETY: the helper fills exactly `bytes`, with zeros where it has no frames.
        unsafe { bpf_get_stack(context.as_ptr(), frames.as_mut_ptr().cast(), bytes, flags.into()) };
    }
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    publish(&mut sample.time, now);
    if sample.pid == last_pid && sample.user[0] != 0 {
        report_busy(sample.pid, sample.user[0], now)?;
    }
    Some(())
}

/// Lets the agent read a hog's mappings before it exits. At most every eight seconds for each.
#[inline(always)]
fn report_busy(pid: u32, address: u64, now: u64) -> Option<()> {
    let mark = now >> 33 << 32 | u64::from(pid);
    if core::mem::replace(entry(&BUSY, pid % 256)?, mark) == mark {
        return None;
    }
    let notice = BusyNotice { tag: BUSY_TAG, pid: pid.into(), address };
    DELAY_NOTICES.output::<BusyNotice>(&notice, BPF_RB_FORCE_WAKEUP.into()).ok()
}
