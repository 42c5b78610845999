//! The programs of `runlag catch`: an object of their own, loaded only while that runs.
//!
//! A call is known by its thread and its stack pointer, so each level of a recursion has a start of
//! its own, and one that never returns is replaced by the next in its place. Threads are known by
//! the address of their task, which needs no kernel types.

#![no_std]
#![no_main]

mod object;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_USER_STACK, BPF_NOEXIST, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_get_stack};
use aya_ebpf::helpers::{
    bpf_get_current_comm, bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_ktime_get_ns,
    bpf_probe_read_kernel,
};
use aya_ebpf::macros::{map, raw_tracepoint, uprobe, uretprobe};
use aya_ebpf::maps::{Array, LruHashMap, PerCpuArray, RingBuf};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext, RetProbeContext};
use runlag_layout::{CallConfig, Clocks, Running, Sleep, SlowCall};

#[repr(C)]
struct Thread {
    /// The stack pointer of its outermost open call, or 0.
    outermost: u64,
    waiting: u64,
    asleep: u64,
    /// When it left its CPU, or 0 while it is on one.
    left: u64,
    /// Its `start` is 0 unless a wakeup is awaited or has come.
    sleep: Sleep,
}

#[unsafe(no_mangle)]
static CONFIG: CallConfig = CallConfig { limit_ns: 0, stack_pointer_offset: 0, return_bytes: 0 };

#[map]
static THREADS: LruHashMap<u64, Thread> = LruHashMap::with_max_entries(16_384, 0);
/// A thread does not fit on the stack.
#[map]
static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);
/// By tid and stack pointer.
#[map]
static CALLS: LruHashMap<[u64; 2], Clocks> = LruHashMap::with_max_entries(65_536, 0);
/// Calls that began, calls that were timed, and the longest time.
#[map]
static COUNTS: PerCpuArray<[u64; 3]> = PerCpuArray::with_max_entries(1, 0);
#[map]
static IS_CAUGHT: Array<u64> = Array::with_max_entries(1, 0);
#[map]
static SLOW_CALLS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
#[map]
static SLEEPS: RingBuf = RingBuf::with_byte_size(8 << 20, 0);

#[uprobe]
pub fn enter(context: ProbeContext) {
    begin(&context, 0);
}

/// For a function that loops back to its first instruction.
#[uprobe]
pub fn enter_or_loop(context: ProbeContext) {
    begin(&context, BPF_NOEXIST.into());
}

/// On a return instruction.
#[uprobe]
pub fn leave(context: ProbeContext) {
    end(&context, 0);
}

#[uretprobe]
pub fn have_left(context: RetProbeContext) {
    end(&context, config().return_bytes);
}

#[inline(always)]
fn begin(context: &impl EbpfContext, flags: u64) -> Option<()> {
    let (task, tid, stack_pointer) = (current_task(), current_tid(), stack_pointer(context)?);
    if thread(task).is_none_or(|thread| thread.sleep.tid != tid) {
        THREADS.insert(task, BLANK_THREAD.get(0)?, 0).ok()?;
    }
    let thread = thread(task)?;
    let start = clocks(thread);
    CALLS.insert([tid, stack_pointer], start, flags).ok()?;
    if stack_pointer >= thread.outermost {
        (thread.outermost, thread.sleep.call_start) = (stack_pointer, start.time);
    }
    thread.sleep.tid = tid;
    counts()?[0] += 1;
    Some(())
}

#[inline(always)]
fn end(context: &impl EbpfContext, popped: u64) -> Option<()> {
    let (thread, stack_pointer) = (thread(current_task())?, stack_pointer(context)? - popped);
    let (end, call) = (clocks(thread), [current_tid(), stack_pointer]);
    if stack_pointer >= thread.outermost {
        thread.outermost = 0;
    }
    // SAFETY: only this thread writes or removes the entry.
    let start = *unsafe { CALLS.get(call) }?;
    let _ = CALLS.remove(call);
    let (counts, duration) = (counts()?, end.time - start.time);
    (counts[1], counts[2]) = (counts[1] + 1, counts[2].max(duration));
    if duration > config().limit_ns {
        IS_CAUGHT.set(0, 1, 0).ok()?;
        let call = SlowCall { start, end, thread: running() };
        SLOW_CALLS.output::<SlowCall>(call, 0).ok()?;
    }
    Some(())
}

#[raw_tracepoint]
pub fn catch_switch(context: RawTracePointContext) {
    let (is_preempted, prev, next) = (context.arg::<u64>(0) != 0, context.arg(1), context.arg(2));
    // The address of a task that has exited is used again.
    if let Some(thread) = thread(prev).filter(|it| it.sleep.tid == current_tid()) {
        thread.left = now();
        (thread.sleep.start, thread.sleep.end) = (if is_preempted { 0 } else { thread.left }, 0);
        if !is_preempted && thread.outermost != 0 {
            take_stacks(&context, &mut thread.sleep.kernel, &mut thread.sleep.user);
        }
    }
    if let Some(thread) = thread(next).filter(|thread| thread.left != 0) {
        // A task that nobody woke has been runnable all along.
        let ready = thread.sleep.end.max(thread.left);
        thread.asleep += ready - thread.left;
        thread.waiting += now().saturating_sub(ready);
        if ready > thread.left && thread.outermost != 0 && IS_CAUGHT.get(0) == Some(&0) {
            let _ = SLEEPS.output::<Sleep>(&thread.sleep, BPF_RB_NO_WAKEUP.into());
        }
        (thread.left, thread.sleep.start) = (0, 0);
    }
}

#[raw_tracepoint]
pub fn catch_waking(context: RawTracePointContext) {
    let Some(Thread { outermost, sleep, .. }) = thread(context.arg(0)) else { return };
    if sleep.start != 0 && sleep.end == 0 {
        (sleep.end, sleep.waker) = (now(), running());
        if *outermost != 0 {
            take_stacks(&context, &mut sleep.waker_kernel, &mut sleep.waker_user);
        }
    }
}

#[inline(always)]
fn take_stacks(context: &impl EbpfContext, kernel: &mut [u64], user: &mut [u64]) {
    for (frames, flags) in [(kernel, 0), (user, BPF_F_USER_STACK)] {
        let bytes = size_of_val(frames) as u32;
        // SAFETY: the helper fills exactly `bytes`, with zeros where it has no frames.
        unsafe { bpf_get_stack(context.as_ptr(), frames.as_mut_ptr().cast(), bytes, flags.into()) };
    }
}

#[inline(always)]
fn stack_pointer(context: &impl EbpfContext) -> Option<u64> {
    let place = context.as_ptr().wrapping_byte_add(config().stack_pointer_offset as usize);
    // SAFETY: the helper fails rather than faults.
    unsafe { bpf_probe_read_kernel(place.cast::<u64>()) }.ok()
}

#[inline(always)]
fn config() -> CallConfig {
    // SAFETY: it is a static. The loader replaces it, so the compiler must not see the zeros.
    unsafe { core::ptr::read_volatile(&raw const CONFIG) }
}

#[inline(always)]
fn thread(task: u64) -> Option<&'static mut Thread> {
    // SAFETY: entries are preallocated, and the scheduler orders a thread's switches and wakeups.
    THREADS.get_ptr_mut(task).map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
fn counts() -> Option<&'static mut [u64; 3]> {
    // SAFETY: the entry is this CPU's, and lives as long as the program.
    COUNTS.get_ptr_mut(0).map(|counts| unsafe { &mut *counts })
}

#[inline(always)]
fn clocks(thread: &Thread) -> Clocks {
    Clocks { time: now(), waiting: thread.waiting, asleep: thread.asleep }
}

#[inline(always)]
fn running() -> Running {
    // SAFETY: the helper has no preconditions.
    let (ids, cpu) = (bpf_get_current_pid_tgid(), unsafe { bpf_get_smp_processor_id() });
    let comm = bpf_get_current_comm().unwrap_or_default();
    Running { tid: ids as u32, pid: (ids >> 32) as u32, cpu: cpu.into(), comm }
}

#[inline(always)]
fn current_tid() -> u64 {
    u64::from(bpf_get_current_pid_tgid() as u32)
}

#[inline(always)]
fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task() }
}

#[inline(always)]
fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}
