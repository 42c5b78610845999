//! Lists every task on request, for what the hooks cannot know: who was already waiting when they
//! were attached, and what a task's id is inside a pid namespace.

use aya_ebpf::helpers::{bpf_probe_read_kernel, generated::bpf_seq_write};
use runlag_layout::CensusEntry;

use crate::kernel::{Pointer, Task, config};

/// The kernel nests pid namespaces at most 32 deep.
const LEVELS: u32 = 33;

/// `struct bpf_iter__task`.
#[repr(C)]
pub struct Context {
    meta: Pointer,
    task: Pointer,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
pub fn census(context: &Context) -> u32 {
    if !context.task.0.is_null() {
        report(context.meta.field(0), Task(context.task));
    }
    0
}

#[inline(always)]
fn report(output: Pointer, task: Task) -> Option<()> {
    let pid: Pointer = task.0.field(config!(offsets.task_thread_pid));
    let deepest: u32 = pid.field(config!(offsets.pid_level));
    let mut entry = CensusEntry {
        tid: task.tid(),
        is_runnable: (task.raw_state() == 0).into(),
        is_on_cpu: task.0.field::<u8>(config!(offsets.task_on_cpu)).into(),
        ..CensusEntry::default()
    };
    for level in 0..LEVELS {
        if level > deepest {
            break;
        }
        // Through the helper, because older verifiers refuse to index a flexible array.
        let upid = config!(offsets.pid_numbers) + level * config!(offsets.upid_size);
        let namespace = probe(pid, upid + config!(offsets.upid_namespace))?;
        entry.namespace_inode = probe(namespace, config!(offsets.namespace_inode))?;
        entry.tid_in_namespace = probe(pid, upid + config!(offsets.upid_nr))?;
        let size = size_of::<CensusEntry>() as u32;
        // SAFETY: the entry is `size` initialised bytes.
        unsafe { bpf_seq_write(output.0.cast_mut().cast(), (&raw const entry).cast(), size) };
    }
    Some(())
}

#[inline(always)]
fn probe<T>(base: Pointer, offset: u32) -> Option<T> {
    // SAFETY: the helper checks its source, and only integers and pointers are read.
    unsafe { bpf_probe_read_kernel(base.0.wrapping_add(offset as usize).cast()).ok() }
}
