//! Sums the flight recorder's switches by task and by cgroup, a second at a time.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use runlag_api::Selection;
use runlag_api::overview::Overview;
use runlag_capture::{Causes, Event, Switch};
use runlag_incident::TaskInfo;
use runlag_sched::{Distribution, Task};
use runlag_text::escape;
use rustc_hash::FxHashMap;

use super::heat::{self, Bands};
use super::occupancy::{Occupancy, WaitReason};

/// The seconds that the figures cover, and those that the history does.
pub const WINDOW: usize = 10;
pub const HISTORY: usize = 60;
const HEAT_HISTORY: usize = 400;
/// Past this, the least delayed tasks lose their rows. Their cgroups still count them.
const MAX_TASKS: usize = 5000;
const MAX_REASONS: usize = 8;
const UNKNOWN_GROUP: &str = "(unknown)";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Key {
    Cgroup(Arc<str>),
    Task(u32),
}

/// With the pod's name or the group's path.
type Reason = WaitReason<Arc<str>>;
type UnlabelledReasons = FxHashMap<WaitReason, u64>;

#[derive(Default)]
struct Sums {
    count: u64,
    total: u64,
    max: u64,
    delays: Distribution,
    reasons: FxHashMap<Reason, u64>,
    causes: Causes,
}

impl Sums {
    fn merge(&mut self, more: &Self) {
        (self.count, self.total) = (self.count + more.count, self.total + more.total);
        self.max = self.max.max(more.max);
        self.delays.merge(&more.delays);
        more.reasons
            .iter()
            .for_each(|(it, time)| *self.reasons.entry(it.clone()).or_default() += time);
        self.causes.0.iter_mut().zip(more.causes.0).for_each(|(sum, more)| *sum += more);
    }

    fn longest_reasons(&self) -> Vec<(Reason, u64)> {
        let mut reasons: Vec<_> =
            self.reasons.iter().map(|(it, time)| (it.clone(), *time)).collect();
        reasons.sort_unstable_by_key(|(reason, time)| (Reverse(*time), reason.clone()));
        reasons.truncate(MAX_REASONS);
        reasons
    }
}

/// A row's seconds, newest first.
#[derive(Default)]
struct Series {
    name: String,
    group: Arc<str>,
    pod: Option<Arc<str>>,
    window: VecDeque<Sums>,
    history: VecDeque<u64>,
}

pub struct Row {
    pub key: Key,
    pub name: String,
    pub group: Arc<str>,
    /// What to call the group: its pod's name, or else its path.
    pub label: Arc<str>,
    pub count: u64,
    pub total: u64,
    pub p50: Option<u64>,
    pub p99: Option<u64>,
    pub max: Option<u64>,
    /// Only cgroups have them.
    pub causes: Causes,
    pub reasons: Vec<(Reason, u64)>,
    /// Each second's total, newest first.
    pub history: Vec<u64>,
}

pub struct Snapshot {
    pub is_from_agent: bool,
    /// How many the figures cover.
    pub seconds: usize,
    pub all: Row,
    pub rows: Vec<Row>,
    /// Newest first.
    pub heat: VecDeque<Bands>,
    /// The longest delay that has not ended.
    pub waiting: Option<(TaskInfo, u64)>,
    pub lost: u64,
    pub omitted_tasks: usize,
}

#[derive(Default)]
pub struct Aggregator {
    selection: Selection,
    is_from_agent: bool,
    occupancy: Occupancy,
    /// Each cgroup's path, and whether the selection picks it.
    paths: FxHashMap<u32, (Arc<str>, bool)>,
    /// The second in progress, by tid and cgroup.
    current: FxHashMap<(u32, u32), (Task, Sums, UnlabelledReasons)>,
    bands: Bands,
    /// The kernel's counters when they were last read.
    causes: FxHashMap<u32, Causes>,
    series: FxHashMap<Key, Series>,
    all: Series,
    heat: VecDeque<Bands>,
    closed: usize,
    lost: u64,
}

impl Aggregator {
    pub fn new(selection: Selection, is_from_agent: bool) -> Self {
        Self { selection, is_from_agent, ..Self::default() }
    }

    pub fn name_cgroups(&mut self, cgroups: Vec<(u32, Option<Vec<u8>>)>) {
        for (id, path) in cgroups {
            let name = path.as_deref().map_or(UNKNOWN_GROUP.into(), escape);
            self.paths.insert(id, (name.into(), self.selection.picks_cgroup(path.as_deref())));
        }
    }

    pub fn observe(&mut self, event: &Event) {
        match event {
            Event::Switch(switch) => self.switch(switch),
            Event::Migration(migration) => self.occupancy.migrate(migration),
            Event::Lost { count, .. } => self.lost += count,
        }
    }

    fn switch(&mut self, switch: &Switch) {
        let task = Task::new(switch.task.tid, Some(switch.task.pid), &switch.task.comm);
        if let Some(delay) = switch.slice.and_then(|slice| slice.arrival.delay)
            && !task.is_idle()
            && self.selection.picks_task(&task, switch.cpu, Some(delay))
            && self.paths.get(&switch.cgroup).is_none_or(|&(_, is_picked)| is_picked)
        {
            let (latest, sums, reasons) =
                self.current.entry((task.tid, switch.cgroup)).or_default();
            *latest = task;
            (sums.count, sums.total) = (sums.count + 1, sums.total + delay);
            sums.max = sums.max.max(delay);
            sums.delays.add(delay);
            self.bands[heat::band_of(delay)] += 1;
            self.occupancy.blame(switch, |it, time| *reasons.entry(it).or_default() += time);
        }
        self.occupancy.switch(switch, &task);
    }

    /// The first call only takes the readings that the first second starts from.
    pub fn close_second(&mut self, overview: Overview) -> Snapshot {
        let mut omitted_tasks = 0;
        if self.closed > 0 {
            self.series.values_mut().chain([&mut self.all]).for_each(Series::advance);
            self.heat.push_front(std::mem::take(&mut self.bands));
            self.heat.truncate(HEAT_HISTORY);
            self.add_to_series(&overview);
            omitted_tasks = self.prune();
        }
        self.causes = overview.cgroups.iter().map(|it| (it.id, Causes(it.causes_ns))).collect();
        // The stream names a cgroup again each second in which it is in use.
        if self.paths.len() > 2 * self.causes.len() + 1024 {
            self.paths.retain(|id, _| self.causes.contains_key(id));
        }
        self.closed += 1;
        let waiting = overview.waiting.into_iter().filter(|it| {
            self.selection.picks_task(&it.task, it.cpu, Some(it.delay_ns))
                && self.selection.picks_cgroup(it.cgroup.as_deref())
        });
        Snapshot {
            is_from_agent: self.is_from_agent,
            seconds: self.all.window.len(),
            all: self.all.row(&Key::Task(0)),
            rows: self.series.iter().map(|(key, series)| series.row(key)).collect(),
            heat: self.heat.clone(),
            waiting: waiting
                .max_by_key(|it| it.delay_ns)
                .map(|it| (TaskInfo::new(&it.task, None), it.delay_ns)),
            lost: self.lost,
            omitted_tasks,
        }
    }

    fn add_to_series(&mut self, overview: &Overview) {
        let groups: FxHashMap<u32, Arc<str>> =
            overview.cgroups.iter().map(|it| (it.id, it.group.as_str().into())).collect();
        let pods: FxHashMap<&str, &str> = overview
            .cgroups
            .iter()
            .filter_map(|it| Some((&*it.group, it.pod.as_deref()?)))
            .collect();
        let group_of = |cgroup| {
            let group = groups.get(&cgroup).or(self.paths.get(&cgroup).map(|(path, _)| path));
            group.cloned().unwrap_or_else(|| UNKNOWN_GROUP.into())
        };
        let label_of = |cgroup| {
            let group = group_of(cgroup);
            pods.get(&*group).map_or(group, |&pod| pod.into())
        };
        for ((tid, cgroup), (task, mut sums, reasons)) in self.current.drain() {
            let group = group_of(cgroup);
            for (reason, time) in reasons {
                *sums.reasons.entry(reason.with_label(label_of)).or_default() += time;
            }
            sums.reasons = sums.longest_reasons().into_iter().collect();
            let pod = pods.get(&*group).copied();
            let rows = [
                (Key::Task(tid), TaskInfo::new(&task, None).to_string()),
                (Key::Cgroup(group.clone()), pod.unwrap_or(&group).to_string()),
            ];
            for (key, name) in rows {
                let series = self.series.entry(key).or_default();
                (series.name, series.group, series.pod) = (name, group.clone(), pod.map(Arc::from));
                series.add(&sums);
            }
            self.all.add(&sums);
        }
        for cgroup in &overview.cgroups {
            if let Some(before) = self.causes.get(&cgroup.id)
                && let Some(series) = self.series.get_mut(&Key::Cgroup(groups[&cgroup.id].clone()))
            {
                let since = |at: usize| cgroup.causes_ns[at].wrapping_sub(before.0[at]);
                series.add(&Sums { causes: Causes(std::array::from_fn(since)), ..Sums::default() });
            }
        }
    }

    /// Drops the rows that have nothing left to show, and gives how many others had to go.
    fn prune(&mut self) -> usize {
        self.series.retain(|key, series| match key {
            Key::Cgroup(_) => series.history.iter().any(|&total| total > 0),
            Key::Task(_) => series.window.iter().any(|sums| sums.count > 0),
        });
        let tasks = self.series.iter().filter(|(key, _)| matches!(key, Key::Task(_)));
        let mut tasks: Vec<_> = tasks
            .map(|(key, it)| (Reverse(it.history.iter().take(WINDOW).sum::<u64>()), key.clone()))
            .collect();
        tasks.sort_unstable();
        let surplus = tasks.get(MAX_TASKS..).unwrap_or_default();
        surplus.iter().for_each(|(_, key)| _ = self.series.remove(key));
        surplus.len()
    }
}

impl Series {
    fn advance(&mut self) {
        self.window.push_front(Sums::default());
        self.window.truncate(WINDOW);
        self.history.push_front(0);
        self.history.truncate(HISTORY);
    }

    fn add(&mut self, sums: &Sums) {
        if self.window.is_empty() {
            self.advance();
        }
        self.window[0].merge(sums);
        self.history[0] += sums.total;
    }

    fn row(&self, key: &Key) -> Row {
        let mut sums = Sums::default();
        self.window.iter().for_each(|second| sums.merge(second));
        // A bucket's middle can lie past its largest value.
        let percentile = |percent| sums.delays.percentile(percent).map(|it| it.min(sums.max));
        Row {
            key: key.clone(),
            name: self.name.clone(),
            group: self.group.clone(),
            label: self.pod.as_ref().unwrap_or(&self.group).clone(),
            count: sums.count,
            total: sums.total,
            p50: percentile(50),
            p99: percentile(99),
            max: (sums.count > 0).then_some(sums.max),
            causes: sums.causes,
            reasons: sums.longest_reasons(),
            history: self.history.iter().copied().collect(),
        }
    }
}
