//! Delays that have not ended. Histograms only learn of a delay once the task runs.

use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use runlag_layout::{
    Cause, Class, Stamp, State, Subject, TASK_PROBES, TaskReport, TaskSlot, WATCHED_TASKS,
    WORST_TASKS, task_probe,
};
use runlag_sync::lock;
use rustc_hash::FxHashMap;

use crate::inspector::Inspector;
use crate::{Capture, NotableDelay, Task};

/// A CPU that seems idle for this long while a task waits is asked what it is really running.
const SUSPECT_IDLE_NS: u64 = 10_000_000;

/// The tasks that were waiting when the hooks were attached, and so have no recorded wakeup.
pub(crate) struct AtStart {
    time: u64,
    /// What their slots would hold. A task leaves once it is known to have run.
    waiting: Mutex<FxHashMap<u32, TaskSlot>>,
}

/// What the task table knows of a task that has run.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    pub cgroup: u32,
    pub is_kernel: bool,
}

/// Of all the tasks that are waiting for a CPU now, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct LongestWaits {
    pub delay: u64,
    /// The same without background tasks, and without the time that a quota held a task back.
    pub starvation: u64,
}

impl AtStart {
    pub fn new(tasks: Vec<TaskReport>, time: u64) -> Self {
        let slots = tasks.into_iter().map(|task| {
            let TaskReport { address, switch_count, .. } = task;
            let (tid, switched) = (task.delay.tid, Stamp::new(0, State::New));
            (
                tid,
                TaskSlot {
                    tid,
                    address,
                    switch_count,
                    switched,
                    woken: time,
                    ..TaskSlot::default()
                },
            )
        });
        Self { time, waiting: Mutex::new(slots.collect()) }
    }
}

/// When the task became ready, if the hooks think that it is waiting for a CPU.
fn ready_since(slot: &TaskSlot) -> Option<u64> {
    let left = slot.switched;
    if left.left_runnable() || left.state() == State::Waking as u64 {
        Some(left.time())
    } else if left.state() != State::OnCpu as u64 && slot.woken != slot.woken_before {
        Some(slot.woken.max(left.time()))
    } else {
        None
    }
}

impl Capture {
    /// A delay that began before the start counts from the start.
    pub fn longest_waits(&self) -> LongestWaits {
        let mut longest = LongestWaits::default();
        for (slot, ready) in self.waiting_since(u64::MAX) {
            if self.now().saturating_sub(ready) <= longest.starvation {
                break;
            }
            let Some(report) = self.measure(&slot, ready) else { continue };
            let delay = NotableDelay::new(&report.delay, true);
            longest.delay = longest.delay.max(delay.causes.total());
            if !delay.is_background {
                let starved = delay.causes.total() - delay.causes[Cause::Throttled];
                longest.starvation = longest.starvation.max(starved);
            }
        }
        longest
    }

    /// The delays that have lasted `least_ns` and are still going on, longest first. Each cgroup
    /// has room for a few of its ordinary tasks, and a few of its background tasks.
    pub fn ongoing_delays(&self, least_ns: u64) -> Vec<NotableDelay> {
        let (mut delays, mut counts) = (Vec::new(), FxHashMap::<_, usize>::default());
        for (slot, ready) in self.waiting_since(self.now().saturating_sub(least_ns)) {
            let Some(report) = self.measure(&slot, ready) else { continue };
            let delay = NotableDelay::new(&report.delay, true);
            let count = counts.entry((report.cgroup_slot, delay.is_background)).or_default();
            if *count < WORST_TASKS && delay.causes.total() >= least_ns {
                *count += 1;
                delays.push(delay);
            }
        }
        delays
    }

    /// Asks for a notice when the task's present delay ends, even if it is not among the worst.
    pub fn watch(&self, tid: u32) {
        self.watched.word((tid % WATCHED_TASKS) as usize, 0).store(tid.into(), Ordering::Relaxed);
    }

    /// Whether the delay that began at `ready` is still going on.
    pub fn is_waiting(&self, tid: u32, ready: u64) -> bool {
        let slot = if ready == self.at_start.time {
            lock(&self.at_start.waiting).get(&tid).copied()
        } else {
            // A deadline task's delay can begin later than its wait.
            self.slot_of(tid).filter(|slot| ready_since(slot).is_some_and(|since| since <= ready))
        };
        slot.is_some_and(|slot| self.measure(&slot, ready).is_some())
    }

    pub fn describe(&self, tid: u32) -> Option<Description> {
        let slot = self.slot_of(tid).filter(|slot| tid != 0 && slot.cgroup_id != 0)?;
        Some(Description { cgroup: slot.cgroup_id, is_kernel: slot.class == Class::Kernel as u8 })
    }

    /// The name and process of a live task that the hooks have met, in any pid namespace.
    pub fn task(&self, tid: u32) -> Option<Task> {
        let slot = self.slot_of(tid).filter(|_| tid != 0)?;
        let found = self.inspect(&slot, 0)?.delay;
        if found.tid != tid {
            return None;
        }
        Some(Subject { tid, pid: found.pid, prio: 0, comm: found.comm }.into())
    }

    /// Whether the hooks saw a task's latest switch-out, by the kernel's count of them.
    pub fn has_seen_last_switch_of(&self, tid: u32) -> bool {
        let Some(slot) = self.slot_of(tid) else { return false };
        self.inspect(&slot, 0).is_some_and(|task| task.switch_count == slot.switch_count)
    }

    /// The tasks that seem to have been ready since `time` or before, longest first.
    fn waiting_since(&self, time: u64) -> Vec<(TaskSlot, u64)> {
        let mut at_start = lock(&self.at_start.waiting);
        at_start.retain(|_, slot| {
            self.inspect(slot, 0).is_some_and(|task| {
                (task.delay.tid, task.switch_count) == (slot.tid, slot.switch_count)
            })
        });
        let mut waiting: Vec<_> =
            at_start.values().map(|slot| (*slot, self.at_start.time)).collect();
        for index in self.tasks.occupied() {
            let slot = self.tasks.get(index);
            let Some(ready) = ready_since(&slot) else { continue };
            fence(Ordering::Acquire);
            let again = self.tasks.get(index);
            if again.tid == slot.tid
                && again.switched == slot.switched
                && !at_start.contains_key(&slot.tid)
            {
                waiting.push((slot, ready));
            }
        }
        waiting.retain(|&(_, ready)| ready <= time);
        waiting.sort_by_key(|&(_, ready)| ready);
        waiting
    }

    /// `None` unless the kernel's own records agree that the task has been waiting since `ready`.
    fn measure(&self, slot: &TaskSlot, ready: u64) -> Option<TaskReport> {
        let mut report = self.inspect(slot, ready)?;
        if report.is_measured != 0
            && report.delay.causes[Cause::IdleCpu as usize] >= SUSPECT_IDLE_NS
        {
            Inspector::new(&mut lock(&self.programs), &self.inspection).resync(report.delay.cpu);
            report = self.inspect(slot, ready)?;
        }
        if report.is_measured == 0 { None } else { Some(report) }
    }

    fn inspect(&self, slot: &TaskSlot, ready: u64) -> Option<TaskReport> {
        let report =
            Inspector::new(&mut lock(&self.programs), &self.inspection).inspect(slot, ready);
        report.inspect_err(|error| log::debug!("task {}: {error}", slot.tid)).ok()
    }

    fn slot_of(&self, tid: u32) -> Option<TaskSlot> {
        let probed = |probe| self.tasks.get(task_probe(tid, probe) as usize % self.tasks.len());
        (0..TASK_PROBES).map(probed).find(|slot| slot.tid == tid)
    }
}
