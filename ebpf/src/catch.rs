//! The programs of `runlag catch`: an object of their own, loaded only while that runs.
//!
//! A call is identified by the stack pointer at its start. That is the same at its tail calls and at
//! its return, and differs for each thread, coroutine and level of a recursion. A call that is left
//! by `longjmp` or an exception stays in the table, so a return ends a call only if the return
//! address matches and every function on the way was entered by a jump that was seen.
//!
//! Threads are identified by the address of their task, which needs no kernel types.

#![no_std]
#![no_main]

mod object;
mod user_stack;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::helpers::{
    bpf_get_current_comm, bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_ktime_get_ns,
    bpf_probe_read_kernel, bpf_probe_read_user,
};
use aya_ebpf::macros::{map, raw_tracepoint, uprobe, uretprobe};
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext, RetProbeContext};
use runlag_layout::{
    CallConfig, CallCounts, Clocks, NO_REGISTER, OpenCall, ProbeSite, Running, Sleep, SlowCall,
    StackOffsets, call_control,
};

#[repr(C)]
struct Thread {
    /// The stack pointer of its outermost open call, or 0.
    outermost: u64,
    /// Where the kernel saves its user registers.
    registers: u64,
    waiting: u64,
    asleep: u64,
    unknown: u64,
    /// When it was last seen on a CPU.
    last_seen: u64,
    /// When it left its CPU, or 0 while it is on one.
    left: u64,
    /// Its `start` is 0 unless a wakeup is awaited or has come.
    sleep: Sleep,
}

#[unsafe(no_mangle)]
static CONFIG: CallConfig =
    CallConfig { instruction_pointer: 0, stack_pointer: 0, link_register: 0 };

#[unsafe(no_mangle)]
// SAFETY: the offsets are all integers.
static STACK_OFFSETS: StackOffsets = unsafe { core::mem::zeroed() };

#[map]
static CONTROL: Array<u64> = Array::with_max_entries(call_control::SLOTS, 0);
/// By address.
#[map]
static SITES: HashMap<u64, ProbeSite> = HashMap::with_max_entries(1024, 0);
/// For each known destination of an indirect jump, the value of `OpenCall::next`.
#[map]
static DESTINATIONS: HashMap<u64, u64> = HashMap::with_max_entries(4096, 0);
#[map]
static NEW_DESTINATIONS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
#[map]
static THREADS: LruHashMap<u64, Thread> = LruHashMap::with_max_entries(16_384, 0);
/// A thread does not fit on the stack.
#[map]
static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);
/// By stack pointer.
#[map]
static CALLS: LruHashMap<u64, OpenCall> = LruHashMap::with_max_entries(65_536, 0);
#[map]
static COUNTS: PerCpuArray<CallCounts> = PerCpuArray::with_max_entries(1, 0);
#[map]
static SLOW_CALLS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
#[map]
static SLEEPS: RingBuf = RingBuf::with_byte_size(8 << 20, 0);
/// Of the stacks of sleeps. It is apart, so that a lack of room for them loses no sleep.
#[map]
static COPIES: RingBuf = RingBuf::with_byte_size(16 << 20, 0);

#[uprobe]
pub fn catch_site(context: ProbeContext) {
    hit(saved_registers(&context));
}

/// Only with `--return-probe`.
#[uretprobe]
pub fn catch_return(context: RetProbeContext) {
    let popped = if config().link_register == NO_REGISTER { 8 } else { 0 };
    end(register(saved_registers(&context), config().stack_pointer) - popped);
}

#[inline(always)]
fn hit(registers: u64) -> Option<()> {
    let address = register(registers, config().instruction_pointer);
    // SAFETY: entries are preallocated, and a lost update of `hits` does no harm.
    let site = unsafe { &mut *SITES.get_ptr_mut(address)? };
    let counts = counts()?;
    site.hits += 1;
    counts.hits += 1;
    counts.cost_ns += site.cost_ns;

    let stack_pointer = register(registers, config().stack_pointer);
    let return_address = match config().link_register {
        NO_REGISTER => user_word(stack_pointer),
        link_register => register(registers, link_register),
    };
    let roles = site.roles;
    if roles & (ProbeSite::ENTRY | ProbeSite::TAIL_ENTRY) != 0 {
        let is_entry = roles & ProbeSite::ENTRY != 0;
        if !arrive(address, is_entry, stack_pointer, return_address) && is_entry {
            begin(registers, stack_pointer, return_address);
        }
    }
    let call = call(stack_pointer)?;
    if roles & ProbeSite::NOT_TAKEN != 0 {
        call.next = OpenCall::NOT_JUMPING;
    }
    if call.next != OpenCall::NOT_JUMPING {
        return None;
    }
    if roles & ProbeSite::JUMP != 0 {
        call.next = site.next;
    } else if roles & ProbeSite::INDIRECT_JUMP != 0 {
        call.next = after_indirect_jump(registers, site);
    } else if roles & ProbeSite::RETURN != 0 && call.return_address == return_address {
        end(stack_pointer);
    }
    Some(())
}

/// Whether an open call has jumped to this function. Any other call at this depth is over.
#[inline(always)]
fn arrive(address: u64, is_entry: bool, stack_pointer: u64, return_address: u64) -> bool {
    let Some(call) = call(stack_pointer) else { return false };
    let is_expected = call.next == address || (call.next == OpenCall::ANY_TAIL_ENTRY && !is_entry);
    if is_expected && call.return_address == return_address {
        call.next = OpenCall::NOT_JUMPING;
        return true;
    }
    let _ = CALLS.remove(stack_pointer);
    false
}

#[inline(always)]
fn after_indirect_jump(registers: u64, site: &ProbeSite) -> u64 {
    let operand = &site.operand;
    let mut destination = register(registers, operand.base)
        .wrapping_add(register(registers, operand.index).wrapping_mul(operand.scale))
        .wrapping_add(operand.displacement);
    if operand.is_in_memory != 0 {
        destination = user_word(destination);
    }
    if site.function_start < destination && destination < site.function_end {
        return OpenCall::NOT_JUMPING;
    }
    // SAFETY: entries are preallocated.
    if let Some(&next) = unsafe { DESTINATIONS.get(destination) } {
        return next;
    }
    let _ = NEW_DESTINATIONS.output::<u64>(destination, BPF_RB_NO_WAKEUP.into());
    OpenCall::UNPROBED
}

#[inline(always)]
fn begin(registers: u64, stack_pointer: u64, return_address: u64) -> Option<()> {
    if control(call_control::IS_TIMING) == 0 {
        return None;
    }
    counts()?.begun += 1;
    let (task, tid) = (current_task(), current_tid());
    if thread(task).is_none_or(|thread| thread.sleep.tid != tid) {
        THREADS.insert(task, BLANK_THREAD.get(0)?, 0).ok()?;
    }
    let thread = thread(task)?;
    (thread.sleep.tid, thread.registers) = (tid, registers);
    let start = clocks(thread);
    if stack_pointer >= thread.outermost {
        (thread.outermost, thread.sleep.call_start) = (stack_pointer, start.time);
    }
    let call = OpenCall { start, tid, return_address, next: OpenCall::NOT_JUMPING, task };
    CALLS.insert(stack_pointer, call, 0).ok()
}

#[inline(always)]
fn end(stack_pointer: u64) -> Option<()> {
    let OpenCall { start, tid, .. } = *call(stack_pointer)?;
    let _ = CALLS.remove(stack_pointer);
    let mut end = Clocks { time: now(), ..start };
    match thread(current_task()) {
        Some(thread) if tid == current_tid() => {
            end = clocks(thread);
            if stack_pointer >= thread.outermost {
                thread.outermost = 0;
            }
        }
        // A coroutine has moved to another thread, whose totals say nothing about the call.
        _ => end.unknown += end.time - start.time,
    }
    let (counts, duration) = (counts()?, end.time - start.time);
    counts.timed += 1;
    counts.longest_ns = counts.longest_ns.max(duration);
    if duration > control(call_control::LIMIT_NS) {
        set_control(call_control::IS_CAUGHT, 1);
        SLOW_CALLS.output::<SlowCall>(SlowCall { start, end, thread: running() }, 0).ok()?;
    }
    Some(())
}

#[raw_tracepoint]
pub fn catch_switch(context: RawTracePointContext) {
    let (is_preempted, prev, next) = (context.arg::<u64>(0) != 0, context.arg(1), context.arg(2));
    // If the hook on a task's exit was skipped, another task may have its address by now.
    if let Some(thread) = thread(prev).filter(|it| it.sleep.tid == current_tid()) {
        thread.left = clocks(thread).time;
        (thread.sleep.start, thread.sleep.end) = (if is_preempted { 0 } else { thread.left }, 0);
        if !is_preempted && thread.outermost != 0 {
            take_stacks(
                &context,
                (thread.left, 0),
                &mut thread.sleep.kernel,
                &mut thread.sleep.user,
            );
        }
    }
    if let Some(thread) = thread(next) {
        let time = now();
        if thread.left == 0 {
            // Its switch off the CPU was not reported.
            thread.unknown += time.saturating_sub(thread.last_seen);
        } else {
            thread.waiting += time.saturating_sub(finish_sleep(thread));
        }
        thread.last_seen = time;
    }
    let task = control(call_control::READ_REGISTERS);
    if task != 0 {
        let (tid, registers) = thread(task).map_or((0, 0), |it| (it.sleep.tid, it.registers));
        set_control(call_control::TID, tid);
        set_control(call_control::STACK_POINTER, register(registers, config().stack_pointer));
        set_control(call_control::LINK_REGISTER, register(registers, config().link_register));
        set_control(call_control::READ_REGISTERS, 0);
    }
}

/// Accounts for a thread's time off a CPU up to when it became runnable, and returns that time.
#[inline(always)]
fn finish_sleep(thread: &mut Thread) -> u64 {
    // A task that nobody woke has been runnable all along.
    let ready = thread.sleep.end.max(thread.left);
    thread.asleep += ready - thread.left;
    if ready > thread.left && thread.outermost != 0 && control(call_control::IS_CAUGHT) == 0 {
        let _ = SLEEPS.output::<Sleep>(&thread.sleep, BPF_RB_NO_WAKEUP.into());
    }
    (thread.left, thread.sleep.start) = (0, 0);
    ready
}

#[raw_tracepoint]
pub fn catch_exit(_: RawTracePointContext) {
    let _ = THREADS.remove(current_task());
}

#[raw_tracepoint]
pub fn catch_waking(context: RawTracePointContext) {
    let Some(Thread { outermost, sleep, .. }) = thread(context.arg(0)) else { return };
    if sleep.start != 0 && sleep.end == 0 {
        (sleep.end, sleep.waker) = (now(), running());
        if *outermost != 0 {
            take_stacks(
                &context,
                (sleep.end, sleep.waker.pid),
                &mut sleep.waker_kernel,
                &mut sleep.waker_user,
            );
        }
    }
}

/// `pid` is 0 for the thread that sleeps.
#[inline(always)]
fn take_stacks(
    context: &impl EbpfContext,
    (time, pid): (u64, u32),
    kernel: &mut [u64],
    user: &mut [u64],
) {
    user_stack::follow_frame_pointers(context, kernel, user);
    if user[0] == 0 || control(call_control::IS_CAUGHT) != 0 {
        return;
    }
    // SAFETY: as for `CONFIG`.
    let offsets = unsafe { core::ptr::read_volatile(&raw const STACK_OFFSETS) };
    user_stack::send(context, (&COPIES, BPF_RB_NO_WAKEUP.into()), &offsets, user[0], |copy| {
        (copy.time, copy.pid) = (time, pid);
    });
}

/// The address of the context, copied so that the verifier allows arithmetic on it.
#[inline(always)]
fn saved_registers(context: &impl EbpfContext) -> u64 {
    let address = context.as_ptr() as u64;
    // SAFETY: the helper fails rather than faults.
    unsafe { bpf_probe_read_kernel(&raw const address) }.unwrap_or(0)
}

/// 0 for `NO_REGISTER`.
#[inline(always)]
fn register(registers: u64, offset: u64) -> u64 {
    if offset == NO_REGISTER {
        return 0;
    }
    // SAFETY: the helper fails rather than faults.
    unsafe { bpf_probe_read_kernel(registers.wrapping_add(offset) as *const u64) }.unwrap_or(0)
}

#[inline(always)]
fn user_word(address: u64) -> u64 {
    // SAFETY: the helper fails rather than faults.
    unsafe { bpf_probe_read_user(address as *const u64) }.unwrap_or(0)
}

#[inline(always)]
fn control(slot: u32) -> u64 {
    CONTROL.get(slot).copied().unwrap_or(0)
}

#[inline(always)]
fn set_control(slot: u32, value: u64) {
    if let Some(slot) = CONTROL.get_ptr_mut(slot) {
        // SAFETY: the entry lives as long as the program.
        unsafe { slot.write_volatile(value) };
    }
}

#[inline(always)]
fn call(stack_pointer: u64) -> Option<&'static mut OpenCall> {
    // SAFETY: entries are preallocated, and only the thread that runs on this stack changes one.
    CALLS.get_ptr_mut(stack_pointer).map(|call| unsafe { &mut *call })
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
fn counts() -> Option<&'static mut CallCounts> {
    // SAFETY: the entry is this CPU's, and lives as long as the program.
    COUNTS.get_ptr_mut(0).map(|counts| unsafe { &mut *counts })
}

/// `thread` is the one that is running.
#[inline(always)]
fn clocks(thread: &mut Thread) -> Clocks {
    let time = now();
    if thread.left != 0 {
        // Its switch onto the CPU was not reported.
        thread.unknown += time.saturating_sub(finish_sleep(thread));
    }
    thread.last_seen = time;
    Clocks { time, waiting: thread.waiting, asleep: thread.asleep, unknown: thread.unknown }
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
