//! Lists every task on request, for what the hooks cannot know: who was already waiting when they
//! were attached, and what a task's id is inside a pid namespace.

use aya_ebpf::helpers::generated::bpf_seq_write;
use runlag_layout::{CensusEntry, Field};

use crate::kernel::{Pointer, Task, config, probe};
use crate::throttle;

/// The kernel nests pid namespaces at most 32 deep.
const LEVELS: u32 = 33;

/// `struct bpf_iter__task`.
#[repr(C)]
pub struct Context<'a> {
    /// Starts with the output file.
    meta: &'a Pointer,
    task: Pointer,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
pub fn census(context: &Context) -> u32 {
    if !context.task.0.is_null() {
        report(*context.meta, Task(context.task));
    }
    0
}

#[inline(always)]
fn report(output: Pointer, task: Task) -> Option<()> {
    let pid: Pointer = task.0.field(Field::TaskThreadPid);
    let deepest: u32 = pid.field(Field::PidLevel);
    let subject = task.subject(task.tid());
    let mut entry = CensusEntry {
        comm: subject.comm,
        tid: subject.tid,
        pid: subject.pid,
        cpu: task.cpu(),
        is_throttled: throttle::is_throttled(task).into(),
        is_background: task.is_background().into(),
        is_runnable: (task.raw_state() == 0).into(),
        is_on_cpu: task.0.field::<u8>(Field::TaskOnCpu),
        ..CensusEntry::default()
    };
    for level in 0..LEVELS {
        if level > deepest {
            break;
        }
        let upid = config!(probed.pid_numbers) + level * config!(probed.upid_size);
        let namespace = probe(pid, upid + config!(probed.upid_namespace))?;
        entry.namespace_inode = probe(namespace, config!(probed.namespace_inode))?;
        entry.tid_in_namespace = probe(pid, upid + config!(probed.upid_nr))?;
        let size = size_of::<CensusEntry>() as u32;
        // SAFETY: the entry is `size` initialised bytes.
        unsafe { bpf_seq_write(output.0.cast_mut().cast(), (&raw const entry).cast(), size) };
    }
    Some(())
}
