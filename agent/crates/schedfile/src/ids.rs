//! Gives the running task its process id.
//!
//! Tracepoints use the root namespace's tids and have no pid. Samples have both ids, but in the
//! recorder's namespace, where a task outside it is 0 and one that has exited is -1.

use runlag_perfdata::SampleId;
use runlag_sched::{Name, Task};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(crate) struct Ids {
    /// Whether the recorder was in the root namespace, once a sample has shown it.
    pub is_root: Option<bool>,
    root_pid_of: FxHashMap<i32, u32>,
}

impl Ids {
    /// The running task, without its name. runlag's own recordings have -1 for an unknown one.
    #[inline(always)]
    pub fn task(&mut self, root_tid: u32, sample: &SampleId) -> Option<Task> {
        if root_tid == u32::MAX {
            return None;
        }
        Some(Task { tid: root_tid, pid: self.pid(root_tid, sample), name: Name::default() })
    }

    #[inline(always)]
    pub fn pid(&mut self, root_tid: u32, sample: &SampleId) -> Option<u32> {
        let (pid, tid) = sample.pid.zip(sample.tid)?;
        if root_tid == 0 || tid < 0 {
            return None;
        }
        if tid as u32 == root_tid && self.is_root != Some(false) {
            self.is_root = Some(true);
            return pid.try_into().ok();
        }
        self.translate(root_tid, pid, tid)
    }

    #[cold]
    fn translate(&mut self, root_tid: u32, pid: i32, tid: i32) -> Option<u32> {
        self.is_root = Some(false);
        if pid == tid && pid > 0 {
            self.root_pid_of.insert(pid, root_tid);
        }
        self.root_pid_of.get(&pid).copied()
    }
}
