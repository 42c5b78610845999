//! Delays that have not ended. Histograms only learn of a delay once the task runs.

use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use runlag_layout::{CensusEntry, State, TASK_PROBES, TaskSlot, task_probe};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Capture, census, lock};

/// A longer delay is checked against the kernel's own view, in case a switch was not seen.
const TRUSTED_NS: u64 = 50_000_000;

/// The tasks that were waiting when the hooks were attached, and so have no wakeup on record.
pub(crate) struct AtStart {
    time: u64,
    /// A task leaves this set once it is known to have run.
    waiting: Mutex<FxHashSet<u32>>,
}

impl AtStart {
    pub fn new(census: &[CensusEntry], time: u64) -> Self {
        let waiting = census.iter().filter(|task| is_waiting(task)).map(|task| task.tid);
        Self { time, waiting: Mutex::new(waiting.collect()) }
    }
}

fn is_waiting(task: &CensusEntry) -> bool {
    task.is_runnable != 0 && task.is_on_cpu == 0
}

impl Capture {
    /// The longest time that any task has been ready without running yet, in nanoseconds.
    /// A delay that began before the start counts from the start.
    pub fn longest_pending_delay(&self) -> u64 {
        let now = self.now();
        let mut from_start = lock(&self.at_start.waiting);
        from_start.retain(|&tid| !self.has_switched(tid));
        let mut pending: Vec<_> =
            (0..self.tasks.len()).filter_map(|at| self.ready_since(at)).collect();
        if !from_start.is_empty() || pending.iter().any(|&(_, ready)| ready + TRUSTED_NS < now) {
            let tasks = census::take(&mut lock(&self.programs)).unwrap_or_default();
            let waiting: FxHashMap<_, _> =
                tasks.iter().map(|task| (task.tid, is_waiting(task))).collect();
            from_start.retain(|tid| waiting.get(tid) == Some(&true));
            // The census does not reach beyond our pid namespace.
            pending.retain(|(tid, _)| waiting.get(tid) != Some(&false));
            pending.extend(from_start.iter().map(|&tid| (tid, self.at_start.time)));
        }
        pending.iter().map(|&(_, ready)| now.saturating_sub(ready)).max().unwrap_or(0)
    }

    /// The tid in a slot and when it became ready, if it is waiting for a CPU.
    fn ready_since(&self, index: usize) -> Option<(u32, u64)> {
        if self.tasks.part::<u64>(index, 0) as u32 == 0 {
            return None;
        }
        let slot = self.tasks.get(index);
        let left = slot.switched;
        let ready = if left.left_runnable() || left.state() == State::Waking as u64 {
            left.time()
        } else if left.state() != State::OnCpu as u64 && slot.woken > left.time() {
            slot.woken
        } else {
            return None;
        };
        fence(Ordering::Acquire);
        let again: TaskSlot = self.tasks.get(index);
        (again.tid == slot.tid && again.switched == left).then_some((slot.tid, ready))
    }

    fn has_switched(&self, tid: u32) -> bool {
        (0..TASK_PROBES).any(|probe| {
            let slot = self.tasks.get(task_probe(tid, probe) as usize % self.tasks.len());
            slot.tid == tid && slot.switched.state() != State::Unseen as u64
        })
    }
}
