//! `latency`: each task's scheduling delays.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use crate::tracker::slot;
use crate::{Distribution, Event, Filter, Kind, Task, TaskIndex, Tracker, Window};

pub const PERCENTILES: [u64; 4] = [50, 90, 95, 99];

/// A delay counts in the window, and on the CPU, in which it ends.
pub struct Latency {
    window: Window,
    filter: Filter,
    tracker: Tracker,
    tasks: Vec<Account>,
    lost: u64,
}

#[derive(Clone, Default)]
struct Account {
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
    /// Switch-ins with no wakeup on record. They are in no other field.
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
        let is_now = is_counted && window.contains(time) && window.stop != Some(time);
        if let Kind::Switch(switch) = &event.kind {
            let handover = self.tracker.switch(time, event.cpu, switch);
            let run = window.share(handover.row.run.filter(|_| is_counted).unwrap_or(0), time);
            let prev = slot(&mut self.tasks, handover.index);
            prev.on_cpu = prev.on_cpu.saturating_add(run);
            prev.is_seen |= is_now || run > 0;
            slot(&mut self.tasks, handover.next.index).has_arrived = true;
            if is_now && !switch.next.is_idle() && self.filter.has_delay(handover.next.delay) {
                self.add_delay(handover.next.index, handover.next.delay, time);
            }
            return;
        }
        match (&event.kind, self.tracker.observe(event)) {
            (Kind::Runtime { duration, .. }, Some(index)) => {
                let account = slot(&mut self.tasks, index);
                let share = window.share(*duration, time);
                account.charged = Some(account.charged.unwrap_or(0).saturating_add(share));
                account.is_seen |= is_now || is_counted && share > 0;
            }
            (Kind::Wakeup(_), Some(index)) => slot(&mut self.tasks, index).is_seen |= is_now,
            (Kind::Lost { count }, _) if window.contains(time) => {
                self.lost = self.lost.saturating_add(*count);
            }
            _ => {}
        }
    }

    #[inline]
    fn add_delay(&mut self, index: TaskIndex, delay: Option<u64>, end: u64) {
        let account = slot(&mut self.tasks, index);
        account.is_seen = true;
        let delays = &mut account.delays;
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
        for (index, account) in self.tasks.into_iter().enumerate() {
            let state = self.tracker.state(index);
            let task = state.task;
            if !account.is_seen
                || task.is_idle()
                || !self.filter.has_task(&task, None, state.cgroup)
            {
                continue;
            }
            // Charges are made on any CPU, so they cannot be split by CPU.
            let runtime = account.charged.filter(|_| self.filter.cpus.is_none());
            let runtime = runtime.unwrap_or(account.on_cpu);
            let entry =
                Entry { task, task_count: 1, runtime, delays: account.delays, ..Entry::none() };
            let key = (task.name, (!merge_names || task.name.is_empty()).then_some(index));
            listed.extend(account.has_arrived.then_some(key));
            groups.entry(key).and_modify(|group: &mut Entry| group.merge(&entry)).or_insert(entry);
        }
        let mut entries: Vec<_> = listed.iter().filter_map(|key| groups.remove(key)).collect();
        let mut total = Entry::none();
        entries.iter().for_each(|entry| total.merge(entry));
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
