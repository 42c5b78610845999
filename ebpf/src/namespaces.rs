//! Lists each task's ids inside pid namespaces. It reaches only the tasks that its reader can see.

use aya_ebpf::helpers::generated::bpf_seq_write;
use runlag_layout::{Field, NamespacedId};

use crate::kernel::{Address, Pointer, Reader, Task, config, load, probe};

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
pub fn list_ids(context: &Context) -> u32 {
    if !context.task.0.is_null() {
        report(*context.meta, Task(context.task));
    }
    0
}

#[inline(always)]
fn report(output: Pointer, task: Task) {
    let pid: Pointer = task.0.field(Field::TaskThreadPid);
    let deepest: u32 = pid.field(Field::PidLevel);
    let mut entry = NamespacedId { tid: task.tid(), ..NamespacedId::default() };
    for level in 0..LEVELS {
        // Read anew, or the compiler merges the two bounds into one that older verifiers lose.
        if level > load(&deepest) {
            break;
        }
        let upid = config!(probed.pid_numbers) + level * config!(probed.upid_size);
        let namespace: Address = probe(pid, upid + config!(probed.upid_namespace));
        entry.namespace_inode = probe(namespace, config!(probed.namespace_inode));
        entry.tid_in_namespace = probe(pid, upid + config!(probed.upid_nr));
        let size = size_of::<NamespacedId>() as u32;
        // SAFETY: the entry is `size` initialised bytes.
        unsafe { bpf_seq_write(output.0.cast_mut().cast(), (&raw const entry).cast(), size) };
    }
}
