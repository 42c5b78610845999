//! Sends the running task's user registers and the top of its stack to user space, which unwinds it.
//!
//! perf could copy them too, but always at their full size, into locked memory for each CPU.

use core::mem::MaybeUninit;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_stack, bpf_probe_read_kernel, bpf_probe_read_user,
};
use aya_ebpf::maps::RingBuf;
use runlag_layout::{COPY_TAG, MAX_STACK_BYTES, StackCopy, StackOffsets};

/// Each is copied alone, because a page in the middle of a stack may never have been touched.
const CHUNK_BYTES: usize = 1024;
/// A function may keep this much below the stack pointer.
const RED_ZONE_BYTES: u64 = 128;
/// For a stack whose end is unknown, such as a coroutine's.
const USUAL_BYTES: u64 = 16 << 10;
const LARGEST_STACK_BYTES: u64 = 64 << 20;

#[repr(C)]
struct Message<const BYTES: usize> {
    copy: StackCopy,
    stack: [u8; BYTES],
}

/// Where the registers are in the kernel, and what to copy of the stack.
#[derive(Clone, Copy, Default)]
struct Source {
    registers: u64,
    start: u64,
    len: u64,
}

/// `pc` is the task's instruction pointer in user space. `describe` fills in whose stack it is.
/// False if the ring had no room.
#[inline(always)]
pub fn send(
    context: &impl EbpfContext,
    (ring, flags): (&RingBuf, u64),
    offsets: &StackOffsets,
    pc: u64,
    describe: impl Fn(&mut StackCopy),
) -> bool {
    let source = find(offsets, pc).unwrap_or_default();
    // The verifier wants a constant size.
    macro_rules! send_within {
        ($($bytes:expr),*) => {$(
            if source.len <= $bytes as u64 {
                let Some(mut entry) = ring.reserve::<Message<{ $bytes }>>(0) else { return false };
                // SAFETY: a message is all integers.
                let message = unsafe { entry.assume_init_mut() };
                describe(&mut message.copy);
                fill(context, message, offsets, source, pc);
                entry.submit(flags);
                return true;
            }
        )*};
    }
    send_within!(0, 4096, 16384, 32768, MAX_STACK_BYTES);
    false
}

#[inline(always)]
fn find(offsets: &StackOffsets, pc: u64) -> Option<Source> {
    if offsets.copies_stacks == 0 {
        return None;
    }
    // SAFETY: the helper has no preconditions.
    let task = unsafe { bpf_get_current_task() };
    // They are at the end of the kernel's stack, whose size and padding depend on its configuration.
    // The helper that knows those dates from Linux 5.15.
    let first = word(task, offsets.task_kernel_stack).wrapping_sub(offsets.registers_size.into());
    let at = |end: u64| {
        let registers = first.wrapping_add(end);
        (word(registers, offsets.instruction_pointer) == pc).then_some(registers)
    };
    let at_size = |size: u64| at(size).or_else(|| at(size - 16));
    let registers = at_size(16 << 10).or_else(|| at_size(32 << 10)).or_else(|| at(64 << 10))?;

    let sp = word(registers, offsets.stack_pointer);
    let start = sp.wrapping_sub(RED_ZONE_BYTES) & !(CHUNK_BYTES as u64 - 1);
    // The main thread's stack ends at its arguments, and any other's at its thread-local storage.
    let ends = [
        word(word(task, offsets.task_memory), offsets.memory_stack_start),
        word(task, offsets.task_thread_pointer),
    ];
    let used = ends[0].wrapping_sub(sp).min(ends[1].wrapping_sub(sp));
    let len = if used < LARGEST_STACK_BYTES { used + (sp - start) } else { USUAL_BYTES };
    Some(Source { registers, start, len: len.min(MAX_STACK_BYTES as u64) })
}

#[inline(always)]
fn fill<const BYTES: usize>(
    context: &impl EbpfContext,
    Message { copy, stack }: &mut Message<BYTES>,
    offsets: &StackOffsets,
    source: Source,
    pc: u64,
) {
    (copy.tag, copy.stack_start, copy.stack_len) = (COPY_TAG, source.start, source.len);
    follow_frame_pointers(context, &mut copy.kernel, &mut copy.user);
    if BYTES == 0 {
        return;
    }
    // A page that cannot be read follows them. The verifier must see the bound.
    let size = core::hint::black_box(offsets.registers_size as u64);
    let size = size.min(size_of_val(&copy.registers) as u64) as u32;
    let registers = copy.registers.as_mut_ptr().cast();
    // SAFETY: each helper checks its source and fills exactly the size given, with zeros if it fails.
    unsafe {
        bpf_probe_read_kernel(registers, size, source.registers as _);
        bpf_probe_read_user(copy.code.as_mut_ptr().cast(), copy.code.len() as u32, pc as _);
        let mut at = 0;
        // Or the compiler would drop the constant bound, which the verifier of 5.10 needs.
        let len = core::hint::black_box(source.len);
        while at < BYTES && (at as u64) < len {
            let from = source.start.wrapping_add(at as u64);
            bpf_probe_read_user(stack.as_mut_ptr().add(at).cast(), CHUNK_BYTES as u32, from as _);
            at += CHUNK_BYTES;
        }
    }
}

/// Each list ends at a zero, unless it is full.
#[inline(always)]
pub fn follow_frame_pointers(context: &impl EbpfContext, kernel: &mut [u64], user: &mut [u64]) {
    for (frames, flags) in [(kernel, 0), (user, BPF_F_USER_STACK)] {
        let bytes = size_of_val(frames) as u32;
        // SAFETY: the helper fills exactly `bytes`, with zeros where it has no frames.
        unsafe { bpf_get_stack(context.as_ptr(), frames.as_mut_ptr().cast(), bytes, flags.into()) };
    }
}

/// 0 if it cannot be read.
#[inline(always)]
fn word(base: u64, offset: u32) -> u64 {
    let mut value = MaybeUninit::<u64>::uninit();
    // SAFETY: the helper checks its source and fills the value, with zeros if it fails.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), 8, base.wrapping_add(offset.into()) as _);
        value.assume_init()
    }
}
