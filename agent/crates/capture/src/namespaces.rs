//! Translates ids between the host and the pid namespaces that this process can see into.

use std::io::Read;

use aya::Ebpf;
use aya::programs::Iter;
use runlag_layout::NamespacedId;
use runlag_sync::lock;

use crate::error::During;
use crate::mapped::from_bytes;
use crate::programs::program;
use crate::{Capture, Error, host};

fn take(programs: &mut Ebpf) -> Result<Vec<NamespacedId>, Error> {
    const ACTION: &str = "list the tasks";
    let iterator = program::<Iter>(programs, "list_ids")?;
    let link = iterator.attach().during(ACTION)?;
    let mut output = iterator.take_link(link).during(ACTION)?.into_file().during(ACTION)?;
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes).during(ACTION)?;
    Ok(bytes.chunks_exact(size_of::<NamespacedId>()).filter_map(from_bytes).collect())
}

impl Capture {
    /// What our own /proc calls the task with this id on the host, if it shows that task.
    pub fn local_id(&self, host_id: u32) -> Option<u32> {
        let namespace = host::pid_namespace();
        if namespace == host::HOST_PID_NAMESPACE {
            return Some(host_id);
        }
        let tasks = take(&mut lock(&self.programs)).ok()?;
        let task =
            tasks.iter().find(|task| (task.tid, task.namespace_inode) == (host_id, namespace));
        task.map(|task| task.tid_in_namespace)
    }

    /// The host's ids for pids or tids of the pid namespace with inode `namespace`.
    /// `None` for each that no task has.
    pub fn host_ids(&self, namespace: u32, ids: &[u32]) -> Result<Vec<Option<u32>>, Error> {
        if namespace == host::HOST_PID_NAMESPACE || ids.is_empty() {
            return Ok(ids.iter().copied().map(Some).collect());
        }
        let in_namespace: rustc_hash::FxHashMap<_, _> = take(&mut lock(&self.programs))?
            .into_iter()
            .filter(|task| task.namespace_inode == namespace)
            .map(|task| (task.tid_in_namespace, task.tid))
            .collect();
        Ok(ids.iter().map(|id| in_namespace.get(id).copied()).collect())
    }
}
