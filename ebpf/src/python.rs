//! Sends the Python frames of the running thread. They are on the heap, and will have changed by the
//! time that user space could read them.
//!
//! The loop over frames has no branch but its exit, so the verifier is quick. A read that fails gives
//! zeros, and user space decides what is sound.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_probe_read_user};
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use runlag_layout::{
    PYTHON_FRAMES, PYTHON_PROGRAMS, PYTHON_TAG, PYTHON_TAIL_BYTES, ProgramId, PythonFrame,
    PythonProgram, PythonStackHeader, PythonString,
};

use crate::kernel::{Pointer, config, probe};
use crate::maps::COPIES;

/// Of the interpreters and threads that are looked through.
const MAX_SEARCH_STEPS: usize = 256;
/// A thread's id is the address of its C library's data, which is at its thread pointer or just below.
const MAX_THREAD_DATA_BYTES: u64 = 4096;
const OBJECT_TYPE: u32 = 8;

/// By program and not by pid, so that forked workers are known at once.
#[map]
static PYTHON: LruHashMap<u32, PythonProgram> = LruHashMap::with_max_entries(PYTHON_PROGRAMS, 0);

#[repr(C)]
struct Message<const FRAMES: usize> {
    header: PythonStackHeader,
    frames: [PythonFrame; FRAMES],
}

#[inline(always)]
pub fn send(program: ProgramId, cpu: u32, time: u64) -> Option<()> {
    if config!(stack.copies_stacks) == 0 {
        return None;
    }
    // SAFETY: the entry's memory lasts as long as this run of the program, and holds only integers.
    let program = unsafe { PYTHON.get(program.0) }?;
    let frame = innermost_frame(program)?;
    // The verifier wants a constant size.
    let Some(deeper) = caller(program, frame, 16) else {
        return send_up_to::<16>(program, frame, cpu, time);
    };
    match caller(program, deeper, 32) {
        None => send_up_to::<48>(program, frame, cpu, time),
        Some(_) => send_up_to::<PYTHON_FRAMES>(program, frame, cpu, time),
    }
}

/// The frame so many calls further out.
#[inline(always)]
fn caller(program: &PythonProgram, mut frame: u64, calls: usize) -> Option<u64> {
    for _ in 0..calls {
        frame = word(frame, program.frame_previous);
        if frame == 0 {
            return None;
        }
    }
    Some(frame)
}

#[inline(always)]
fn send_up_to<const FRAMES: usize>(
    program: &PythonProgram,
    mut frame: u64,
    cpu: u32,
    time: u64,
) -> Option<()> {
    let mut entry = COPIES.reserve::<Message<FRAMES>>(0)?;
    // SAFETY: a message is all integers.
    let Message { header, frames } = unsafe { entry.assume_init_mut() };
    (header.tag, header.time, header.cpu) = (PYTHON_TAG, time, cpu);
    let mut count = 0;
    while count < FRAMES {
        read_frame(program, frame, &mut frames[count]);
        frame = word(frame, program.frame_previous);
        count += 1;
        if frame == 0 {
            break;
        }
    }
    (header.frames, header.next_frame) = (count as u32, frame);
    entry.submit(BPF_RB_NO_WAKEUP.into());
    Some(())
}

/// The running thread is looked up by its id, as it need not hold the interpreter's lock.
#[inline(always)]
fn innermost_frame(program: &PythonProgram) -> Option<u64> {
    // SAFETY: the helper has no preconditions.
    let task = Pointer(unsafe { bpf_get_current_task() } as *const u8);
    let thread_pointer: u64 = probe(task, config!(stack.task_thread_pointer));
    let (mut interpreter, mut thread) = (word(program.interpreters, 0), 0);
    for _ in 0..MAX_SEARCH_STEPS {
        if thread == 0 {
            if interpreter == 0 {
                return None;
            }
            thread = word(interpreter, program.interpreter_threads);
            interpreter = word(interpreter, program.interpreter_next);
        }
        if thread_pointer.wrapping_sub(word(thread, program.thread_id)) < MAX_THREAD_DATA_BYTES {
            let mut frame = word(thread, program.thread_frame);
            if program.indirect_frame != u32::MAX {
                frame = word(frame, program.indirect_frame);
            }
            // A thread that has not started has its creator's id, and no frame.
            if frame != 0 {
                return Some(frame);
            }
        }
        thread = word(thread, program.thread_next);
    }
    None
}

#[inline(always)]
fn read_frame(program: &PythonProgram, frame: u64, out: &mut PythonFrame) {
    const TAIL: u64 = PYTHON_TAIL_BYTES as u64;
    let code = word(frame, program.frame_code);
    read(&mut out.code_type, code, OBJECT_TYPE);
    read(&mut out.owner, frame, program.frame_owner);
    let end_of = |header: &mut PythonString, field: u32| {
        let string = word(code, field);
        read(header, string, PythonString::OFFSET);
        string.wrapping_add(header.end(program))
    };
    let end = end_of(&mut out.name, program.code_name);
    // Apart, because the first half may be in a page that is not there, if the name is short.
    read(&mut out.name_tail[0], end.wrapping_sub(2 * TAIL), 0);
    read(&mut out.name_tail[1], end.wrapping_sub(TAIL), 0);
    let end = end_of(&mut out.file, program.code_file);
    read(&mut out.file_tail, end.wrapping_sub(TAIL), 0);
}

#[inline(always)]
fn read<T>(out: &mut T, base: u64, offset: u32) {
    let (out, source) = (core::ptr::from_mut(out), base.wrapping_add(offset.into()));
    // SAFETY: the helper checks its source and fills `out`, with zeros if it fails. Only integers are read.
    unsafe { bpf_probe_read_user(out.cast(), size_of::<T>() as u32, source as _) };
}

#[inline(always)]
fn word(base: u64, offset: u32) -> u64 {
    let mut value = MaybeUninit::<u64>::uninit();
    read(&mut value, base, offset);
    // SAFETY: it has been filled.
    unsafe { value.assume_init() }
}
