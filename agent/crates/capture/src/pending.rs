//! Delays that have not ended. Histograms only learn of a delay once the task runs.

use std::sync::atomic::{Ordering, fence};

use runlag_layout::{CensusEntry, State, TaskSlot};
use rustc_hash::FxHashSet;

use crate::Capture;

/// The tasks that were runnable when the hooks were attached, and so have no wakeup on record.
pub(crate) struct AtStart {
    time: u64,
    running: FxHashSet<u32>,
    /// A task leaves this set once it is seen to have run.
    waiting: std::sync::Mutex<FxHashSet<u32>>,
}

impl AtStart {
    pub fn new(census: &[CensusEntry], time: u64) -> Self {
        let (running, waiting): (Vec<&CensusEntry>, _) = census
            .iter()
            .filter(|task| task.is_runnable != 0 || task.is_on_cpu != 0)
            .partition(|task| task.is_on_cpu != 0);
        let tids = |tasks: Vec<&CensusEntry>| -> FxHashSet<_> {
            tasks.iter().map(|task| task.tid).collect()
        };
        Self { time, running: tids(running), waiting: tids(waiting).into() }
    }
}

impl Capture {
    /// The longest time that any task has been ready without running yet, in nanoseconds.
    /// A delay that began before the start counts from the start.
    pub fn longest_pending_delay(&self) -> u64 {
        let now = self.now();
        let oldest = (0..self.tasks.len()).filter_map(|index| self.ready_since(index)).min();
        let from_start = self.is_any_waiting_since_start().then_some(self.at_start.time);
        oldest.into_iter().chain(from_start).min().map_or(0, |ready| now.saturating_sub(ready))
    }

    fn ready_since(&self, index: usize) -> Option<u64> {
        if self.tasks.part::<u64>(index, 0) as u32 == 0 {
            return None;
        }
        let slot = self.tasks.get(index);
        let left = slot.switched;
        let ready = if left.left_runnable() || left.state() == State::Waking as u64 {
            left.time()
        } else if left.state() == State::OnCpu as u64 || slot.woken <= left.time() {
            return None;
        } else if left.state() == State::Unseen as u64 && self.at_start.running.contains(&slot.tid)
        {
            // Still on its first CPU: the wakeup only cancelled a sleep.
            return None;
        } else {
            slot.woken
        };
        fence(Ordering::Acquire);
        let again: TaskSlot = self.tasks.get(index);
        (again.tid == slot.tid && again.switched == left).then_some(ready)
    }

    fn is_any_waiting_since_start(&self) -> bool {
        let mut waiting = crate::lock(&self.at_start.waiting);
        waiting.retain(|&tid| !self.has_switched(tid));
        if !waiting.is_empty() {
            // An exit also leaves a task without a slot.
            let census = crate::census::take(&mut crate::lock(&self.programs)).unwrap_or_default();
            let still = census.iter().filter(|task| task.is_runnable != 0 && task.is_on_cpu == 0);
            *waiting = still.map(|task| task.tid).filter(|tid| waiting.contains(tid)).collect();
        }
        !waiting.is_empty()
    }

    fn has_switched(&self, tid: u32) -> bool {
        (0..runlag_layout::TASK_PROBES).any(|probe| {
            let index = runlag_layout::task_probe(tid, probe) as usize % self.tasks.len();
            let slot = self.tasks.get(index);
            slot.tid == tid && slot.switched.state() != State::Unseen as u64
        })
    }
}
