//! `latency`: each task's scheduling delays.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use crate::tracker::slot;
use crate::{Arrival, Distribution, Event, Filter, Kind, Row, Task, TaskIndex, Tracker, Window};

pub const PERCENTILES: [u64; 4] = [50, 90, 95, 99];

/// A delay counts in the window, and on the CPU, in which it ends.
pub struct Latency {
    window: Window,
    filter: Filter,
    tracker: Tracker,
    tasks: Vec<TaskLatency>,
    lost: u64,
}

#[derive(Clone, Default)]
struct TaskLatency {
    /// In the window.
    is_seen: bool,
    /// At any time. perf lists only tasks that were switched in.
    has_arrived: bool,
    /// What the scheduler charged, if the recording has that for this task.
    charged: Option<u64>,
    on_cpu: u64,
    delays: Delays,
}

#[derive(Clone, Debug, Default)]
pub struct Delays {
    pub count: u64,
    /// Switch-ins whose wakeup was not recorded. They are in no other field.
    pub unknown: u64,
    pub total: u64,
    /// The longest, and when it ended.
    pub max: Option<(u64, u64)>,
    distribution: Distribution,
}

/// A task, or all tasks of one name.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The one with the highest tid.
    pub task: Task,
    pub task_count: u64,
    pub runtime: u64,
    pub delays: Delays,
    /// In the order of [`PERCENTILES`].
    pub percentiles: [Option<u64>; 4],
}

#[derive(Clone, Debug)]
pub struct Report {
    pub entries: Vec<Entry>,
    pub total: Entry,
    /// All entries' delays, as in [`Distribution::by_doublings`].
    pub histogram: Vec<u64>,
    pub lost: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SortKey {
    Average,
    Max,
    Count,
    Runtime,
    Tid,
    /// An index in [`PERCENTILES`].
    Percentile(usize),
}

impl Latency {
    pub fn new(window: Window, filter: Filter) -> Self {
        let (tracker, tasks, lost) = Default::default();
        Self { window, filter, tracker, tasks, lost }
    }

    #[inline]
    pub fn process(&mut self, event: &Event) {
        let (time, window) = (event.time, self.window);
        let is_counted = self.filter.has_cpu(event.cpu);
        // The stop is left out, so that adjoining windows share no delay.
        let is_in_window = is_counted && window.contains(time) && window.stop != Some(time);
        match &event.kind {
            Kind::Switch(switch) => {
                let outcome = self.tracker.switch(time, event.cpu, switch);
                self.add_run(outcome.index, &outcome.row, is_in_window);
                return self.add_arrival(&outcome.next, is_in_window && !switch.next.is_idle());
            }
            Kind::SwitchOut(out) => {
                let outcome = self.tracker.switch_out(time, event.cpu, out);
                return self.add_run(outcome.index, &outcome.row, is_in_window);
            }
            Kind::SwitchIn(task) => {
                let arrival = self.tracker.switch_in(time, event.cpu, task);
                return self.add_arrival(&arrival, is_in_window);
            }
            _ => {}
        }
        match (&event.kind, self.tracker.observe(event)) {
            (Kind::Runtime { duration, .. }, Some(index)) => {
                let totals = slot(&mut self.tasks, index);
                let share = window.share(*duration, time);
                totals.charged = Some(totals.charged.unwrap_or(0).saturating_add(share));
                totals.is_seen |= is_in_window || is_counted && share > 0;
            }
            (Kind::Wakeup(_), Some(index)) => slot(&mut self.tasks, index).is_seen |= is_in_window,
            (Kind::Lost { count }, _) if window.contains(time) => {
                self.lost = self.lost.saturating_add(*count);
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn add_run(&mut self, index: TaskIndex, row: &Row, is_in_window: bool) {
        let run = if self.filter.has_cpu(row.cpu) { row.run.unwrap_or(0) } else { 0 };
        let run = self.window.share(run, row.time);
        let totals = slot(&mut self.tasks, index);
        totals.on_cpu = totals.on_cpu.saturating_add(run);
        totals.is_seen |= is_in_window || run > 0;
    }

    #[inline(always)]
    fn add_arrival(&mut self, arrival: &Arrival, is_counted: bool) {
        slot(&mut self.tasks, arrival.index).has_arrived = true;
        if is_counted && self.filter.has_delay(arrival.delay) {
            self.add_delay(arrival.index, arrival.delay, arrival.time);
        }
    }

    #[inline]
    fn add_delay(&mut self, index: TaskIndex, delay: Option<u64>, end: u64) {
        let totals = slot(&mut self.tasks, index);
        totals.is_seen = true;
        let delays = &mut totals.delays;
        let Some(delay) = delay else { return delays.unknown += 1 };
        delays.count += 1;
        delays.total = delays.total.saturating_add(delay);
        if delays.max.is_none_or(|(max, _)| delay > max) {
            delays.max = Some((delay, end));
        }
        delays.distribution.add(delay);
    }

    /// Sorted with the greatest first.
    pub fn report(self, merge_names: bool, keys: &[SortKey]) -> Report {
        let (mut groups, mut listed) = (BTreeMap::new(), BTreeSet::new());
        for (index, totals) in self.tasks.into_iter().enumerate() {
            let state = self.tracker.state(index);
            let task = state.task;
            if !totals.is_seen || task.is_idle() || !self.filter.has_task(&task, None, state.cgroup)
            {
                continue;
            }
            // Charges are made on any CPU, so they cannot be split by CPU.
            let runtime = match totals.charged {
                Some(charged) if self.filter.cpus.is_none() => charged,
                _ => totals.on_cpu,
            };
            let entry =
                Entry { task, task_count: 1, runtime, delays: totals.delays, ..Entry::none() };
            let key = (task.name, (!merge_names || task.name.is_empty()).then_some(index));
            if totals.has_arrived {
                listed.insert(key);
            }
            groups.entry(key).and_modify(|group: &mut Entry| group.merge(&entry)).or_insert(entry);
        }
        let mut entries: Vec<_> = listed.iter().filter_map(|key| groups.remove(key)).collect();
        let mut total = Entry::none();
        for entry in &entries {
            total.merge(entry);
        }
        entries.iter_mut().chain([&mut total]).for_each(Entry::find_percentiles);
        entries.sort_by(|a, b| {
            keys.iter().fold(Ordering::Equal, |order, &key| order.then(b.key(key).cmp(&a.key(key))))
        });
        let histogram = total.delays.distribution.by_doublings();
        Report { entries, total, histogram, lost: self.lost }
    }
}

impl Delays {
    pub fn mean(&self) -> Option<u64> {
        self.total.checked_div(self.count)
    }
}

impl Entry {
    fn none() -> Self {
        let (task, task_count, runtime, delays, percentiles) = Default::default();
        Self { task, task_count, runtime, delays, percentiles }
    }

    fn merge(&mut self, other: &Self) {
        if other.task.tid > self.task.tid {
            self.task = other.task;
        }
        self.task_count += other.task_count;
        self.runtime = self.runtime.saturating_add(other.runtime);
        let (ours, theirs) = (&mut self.delays, &other.delays);
        ours.count += theirs.count;
        ours.unknown += theirs.unknown;
        ours.total = ours.total.saturating_add(theirs.total);
        ours.max = ours.max.max(theirs.max);
        ours.distribution.merge(&theirs.distribution);
    }

    fn find_percentiles(&mut self) {
        let Delays { distribution, max, .. } = &self.delays;
        self.percentiles =
            PERCENTILES.map(|percent| Some(distribution.percentile(percent)?.min((*max)?.0)));
    }

    fn key(&self, key: SortKey) -> Option<u64> {
        match key {
            SortKey::Average => self.delays.mean(),
            SortKey::Max => self.delays.max.map(|(delay, _)| delay),
            SortKey::Count => Some(self.delays.count),
            SortKey::Runtime => Some(self.runtime),
            SortKey::Tid => Some(self.task.tid.into()),
            SortKey::Percentile(index) => self.percentiles[index],
        }
    }
}
