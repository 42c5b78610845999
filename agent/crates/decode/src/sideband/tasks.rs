//! Which thread ran where and when, and what it was called.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Sideband, in_force};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
}

/// A thread's arrival on a CPU, which the trace shows somewhere between two records.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Switch {
    pub thread: Thread,
    pub earliest: u64,
    pub latest: u64,
}

#[derive(Default)]
struct Task {
    pids: Vec<(u64, u32)>,
    names: Vec<(u64, Arc<str>)>,
    left_at: Option<u64>,
    /// The time spent off any CPU, summed up to the end of the absence that began at each time.
    off_cpu_totals: Vec<(u64, u64)>,
}

#[derive(Default)]
pub(super) struct Tasks {
    tasks: FxHashMap<u32, Task>,
    switches: FxHashMap<u32, Vec<Switch>>,
    /// When each CPU was left for a thread that has not been named yet.
    vacated: FxHashMap<u32, u64>,
}

impl Tasks {
    pub fn remove(&mut self, tid: u32) {
        self.tasks.remove(&tid);
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Of each history before `time`, keeps only the entry that is still in force.
    pub fn forget_before(&mut self, time: u64) {
        fn trim<T>(history: &mut Vec<T>, is_old: impl Fn(&T) -> bool) {
            history.drain(..history.partition_point(is_old).saturating_sub(1));
        }
        self.switches.values_mut().for_each(|switches| trim(switches, |it| it.earliest < time));
        for task in self.tasks.values_mut() {
            trim(&mut task.off_cpu_totals, |it| it.0 < time);
            trim(&mut task.names, |it| it.0 < time);
            trim(&mut task.pids, |it| it.0 < time);
        }
    }

    fn task(&mut self, thread: Thread, time: u64) -> &mut Task {
        let task = self.tasks.entry(thread.tid).or_default();
        if task.pids.last().is_none_or(|&(_, pid)| pid != thread.pid) {
            task.pids.push((time, thread.pid));
        }
        task
    }
}

impl Sideband {
    /// `name` must be printable.
    pub fn name_thread(&mut self, thread: Thread, time: u64, name: &str) {
        self.tasks.task(thread, time).names.push((time, name.into()));
    }

    pub(super) fn inherit_name(&mut self, parent: Thread, child: Thread, time: u64) {
        let name = self.tasks.tasks.get(&parent.tid).and_then(|task| task.names.last());
        let name = name.map(|(_, name)| (time, name.clone()));
        let task = self.tasks.task(child, time);
        if let Some(name) = name {
            task.names.push(name);
        }
        task.left_at = None;
    }

    /// `thread` is about to leave `cpu`, to `next` if the record says so.
    pub fn switch_out(
        &mut self,
        cpu: Option<u32>,
        time: u64,
        thread: Thread,
        next: Option<Thread>,
    ) {
        self.tasks.task(thread, time).left_at = Some(time);
        let Some(cpu) = cpu else { return };
        let switches = self.tasks.switches.entry(cpu).or_default();
        if switches.is_empty() {
            switches.push(Switch { thread, earliest: 0, latest: 0 });
        }
        if next.is_none() {
            self.tasks.vacated.insert(cpu, time);
        }
        if let Some(next) = next
            && switches.last().is_none_or(|last| last.thread != next)
        {
            switches.push(Switch { thread: next, earliest: time, latest: u64::MAX });
            self.has_every_switch = true;
        }
    }

    /// `thread` is running, on `cpu` if the record says so.
    pub fn switch_in(&mut self, cpu: Option<u32>, time: u64, thread: Thread) {
        let task = self.tasks.task(thread, time);
        // Every CPU has an idle task with this id.
        if let Some(left_at) = task.left_at.take().filter(|_| thread.tid != 0) {
            let before = task.off_cpu_totals.last().map_or(0, |&(_, sum)| sum);
            task.off_cpu_totals
                .push((left_at, before.saturating_add(time.saturating_sub(left_at))));
        }
        let Some(cpu) = cpu else { return };
        // The kernel starts the trace, and so stamps its time, before it writes this record.
        let earliest = self.tasks.vacated.remove(&cpu).unwrap_or(time);
        let switches = self.tasks.switches.entry(cpu).or_default();
        match switches.last_mut() {
            Some(last) if last.thread == thread => last.latest = last.latest.min(time),
            _ => switches.push(Switch { thread, earliest, latest: time }),
        }
    }

    /// Tracing has started on `cpu`, in the name of `thread`.
    pub fn start_trace(&mut self, cpu: Option<u32>, time: u64, thread: Thread) {
        // A cgroup's event starts in the middle of a switch, in the name of the thread that leaves.
        let last = cpu.and_then(|cpu| self.switches(cpu).last());
        let left_at = self.tasks.tasks.get(&thread.tid).and_then(|task| task.left_at);
        let is_leaving =
            last.is_some_and(|it| it.latest == u64::MAX && left_at == Some(it.earliest));
        if !is_leaving {
            self.switch_in(cpu, time, thread);
        }
    }

    /// The thread `tid` with its process, if any record names it.
    pub fn thread(&self, tid: u32, time: u64) -> Option<Thread> {
        let (&pid, _) = in_force(&self.tasks.tasks.get(&tid)?.pids, time)?;
        Some(Thread { pid, tid })
    }

    /// A thread's name at `time`, and when it next changes.
    pub fn thread_name(&self, tid: u32, time: u64) -> Option<(&str, u64)> {
        let (name, until) = in_force(&self.tasks.tasks.get(&tid)?.names, time)?;
        Some((name, until))
    }

    /// Whether any record says which thread ran on `cpu`.
    pub fn knows_cpu(&self, cpu: u32) -> bool {
        !self.switches(cpu).is_empty()
    }

    pub(crate) fn switches(&self, cpu: u32) -> &[Switch] {
        self.tasks.switches.get(&cpu).map_or(&[], Vec::as_slice)
    }

    /// How long `tid` has been off any CPU, in the absences that began before `time`.
    pub(crate) fn time_off_cpu(&self, tid: u32, time: u64) -> u64 {
        let Some(task) = self.tasks.tasks.get(&tid) else { return 0 };
        let begun = task.off_cpu_totals.partition_point(|&(left_at, _)| left_at < time);
        task.off_cpu_totals[..begun].last().map_or(0, |&(_, sum)| sum)
    }
}
