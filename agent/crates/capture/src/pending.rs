//! Delays that have not ended. Histograms only learn of a delay once the task runs.

use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use runlag_layout::{CensusEntry, Class, State, Subject, TASK_PROBES, TaskSlot, split, task_probe};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Capture, Causes, NotableDelay, census, lock};

/// A longer delay is checked against the kernel's own view, in case a switch was not seen.
const TRUSTED_NS: u64 = 50_000_000;
/// The longest period of a CPU quota. A task that has one is given this long to be let go.
const QUOTA_PERIOD_NS: u64 = 1_000_000_000;

/// The tasks that were waiting when the hooks were attached, and so have no wakeup on record.
pub(crate) struct AtStart {
    time: u64,
    /// A task leaves this set once it is known to have run.
    waiting: Mutex<FxHashSet<u32>>,
}

/// What the task table knows of a task that has run.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    pub cgroup: u32,
    pub is_kernel: bool,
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

/// When the task became ready, if it is waiting for a CPU.
fn ready_since(slot: &TaskSlot) -> Option<u64> {
    let left = slot.switched;
    if left.left_runnable() || left.state() == State::Waking as u64 {
        Some(left.time())
    } else {
        (left.state() != State::OnCpu as u64 && slot.woken > left.time()).then_some(slot.woken)
    }
}

impl Capture {
    /// The longest time that any task has been ready without running yet, in nanoseconds.
    /// A delay that began before the start counts from the start.
    pub fn longest_pending_delay(&self) -> u64 {
        let now = self.now();
        let mut from_start = lock(&self.at_start.waiting);
        from_start.retain(|&tid| {
            self.slot_of(tid).is_none_or(|slot| slot.switched.state() == State::Unseen as u64)
        });
        let mut pending: Vec<_> =
            self.waiting_slots().map(|(slot, ready)| (slot.tid, ready)).collect();
        if !from_start.is_empty() || pending.iter().any(|&(_, ready)| ready + TRUSTED_NS < now) {
            let tasks = self.census_by_tid();
            from_start.retain(|tid| tasks.get(tid).is_some_and(is_waiting));
            // The census does not reach beyond our pid namespace.
            pending.retain(|(tid, _)| tasks.get(tid).is_none_or(is_waiting));
            pending.extend(from_start.iter().map(|&tid| (tid, self.at_start.time)));
        }
        pending.iter().map(|&(_, ready)| now.saturating_sub(ready)).max().unwrap_or(0)
    }

    /// Each cgroup's longest delay that is still going on, if it has lasted `least_ns`.
    ///
    /// A throttled task is left out: only the kernel side can time that, once the task runs.
    pub fn ongoing_delays(&self, least_ns: u64) -> Vec<NotableDelay> {
        if crate::host::runnable_tasks() <= 1 {
            return Vec::new();
        }
        let now = self.now();
        let least = |slot: &TaskSlot| least_ns.max(u64::from(slot.has_quota) * QUOTA_PERIOD_NS);
        let mut long: Vec<_> =
            self.waiting_slots().filter(|(slot, ready)| ready + least(slot) <= now).collect();
        if long.is_empty() {
            return Vec::new();
        }
        long.sort_by_key(|&(_, ready)| ready);
        let (tasks, mut cgroups) = (self.census_by_tid(), FxHashSet::default());
        let delays = long.into_iter().filter_map(|(slot, ready)| {
            let task =
                tasks.get(&slot.tid).filter(|task| is_waiting(task) && task.is_throttled == 0)?;
            let (time, cpu) = (self.now(), task.cpu);
            let own = lock(&self.cgroups).own_time(cpu, slot.cgroup_slot, time)?;
            let elapsed = self.rings.readings(cpu as usize, own, time).minus(slot.readings);
            (self.is_waiting(slot.tid, ready)
                && cgroups.insert((slot.cgroup_slot, task.is_background)))
            .then(|| NotableDelay {
                time,
                cpu,
                task: Subject { tid: slot.tid, pid: task.pid, prio: 0, comm: task.comm }.into(),
                cgroup: slot.cgroup_id,
                causes: Causes(split(time - ready, 0, elapsed)),
                is_ongoing: true,
                is_background: task.is_background != 0,
            })
        });
        delays.collect()
    }

    /// Whether the delay that began at `ready` is still going on.
    pub fn is_waiting(&self, tid: u32, ready: u64) -> bool {
        self.slot_of(tid).is_some_and(|slot| ready_since(&slot) == Some(ready))
    }

    pub fn describe(&self, tid: u32) -> Option<Description> {
        let slot = self.slot_of(tid).filter(|slot| tid != 0 && slot.cgroup_id != 0)?;
        Some(Description { cgroup: slot.cgroup_id, is_kernel: slot.class == Class::Kernel as u32 })
    }

    fn waiting_slots(&self) -> impl Iterator<Item = (TaskSlot, u64)> {
        self.tasks.occupied().filter_map(|index| {
            let slot = self.tasks.get(index);
            let ready = ready_since(&slot)?;
            fence(Ordering::Acquire);
            let again = self.tasks.get(index);
            (again.tid == slot.tid && again.switched == slot.switched).then_some((slot, ready))
        })
    }

    fn slot_of(&self, tid: u32) -> Option<TaskSlot> {
        let probed = |probe| self.tasks.get(task_probe(tid, probe) as usize % self.tasks.len());
        (0..TASK_PROBES).map(probed).find(|slot| slot.tid == tid)
    }

    fn census_by_tid(&self) -> FxHashMap<u32, CensusEntry> {
        let tasks = census::take(&mut lock(&self.programs)).unwrap_or_default();
        tasks.into_iter().map(|task| (task.tid, task)).collect()
    }
}
