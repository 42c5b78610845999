//! `timehist`: selects and clips rows, and sums them up.

use crate::Window;
use crate::summary::{Summary, Totals};
use crate::tracker::slot;
use crate::{
    Event, Filter, Kind, Line, Migration, SwitchOutcome, Task, TaskIndex, Tracker, Wakeup,
};

#[derive(Clone, Debug, Default)]
pub struct TimehistOptions {
    pub window: Window,
    pub filter: Filter,
    pub wakeups: bool,
    pub migrations: bool,
    /// Only idle rows, each summed under the task that ran before it.
    pub idle_only: bool,
    /// Keep the sums that [`Timehist::summary`] gives.
    pub summary: bool,
}

pub struct Timehist {
    options: TimehistOptions,
    tracker: Tracker,
    totals: Totals,
    /// For each CPU, the task that left it last, and its call chain.
    last_to_leave: Vec<Option<(TaskIndex, u32)>>,
}

impl Timehist {
    pub fn new(options: TimehistOptions) -> Self {
        let (tracker, totals, last_to_leave) = Default::default();
        Self { options, tracker, totals, last_to_leave }
    }

    /// Takes the next event, and passes its line to `emit`, if it has one.
    #[inline(always)]
    pub fn process(&mut self, event: &Event, emit: impl FnOnce(Line)) {
        if let Kind::Switch(switch) = &event.kind {
            let mut outcome = self.tracker.switch(event.time, event.cpu, switch);
            if self.select(&mut outcome) {
                emit(Line::Row(&outcome.row));
            }
        } else if let Kind::SwitchOut(out) = &event.kind {
            let mut outcome = self.tracker.switch_out(event.time, event.cpu, out);
            if self.select(&mut outcome) {
                emit(Line::Row(&outcome.row));
            }
        } else if let Some(line) = self.observe(event) {
            emit(line);
        }
    }

    #[inline(always)]
    fn observe(&mut self, event: &Event) -> Option<Line<'static>> {
        let Event { time, cpu, .. } = *event;
        let index = self.tracker.observe(event);
        if !self.options.window.contains(time) {
            return None;
        }
        match event.kind {
            Kind::Wakeup(wakeup) if self.options.wakeups => {
                let (task, by) = self.select_pair(index?, wakeup.by, cpu)?;
                Some(Line::Wakeup { time, cpu, wakeup: Wakeup { task, by, ..wakeup } })
            }
            Kind::Migration(migration) => {
                self.totals.task(index?).migrations += 1;
                if !self.options.migrations {
                    return None;
                }
                let (task, by) = self.select_pair(index?, migration.by, cpu)?;
                Some(Line::Migration { time, cpu, migration: Migration { task, by, ..migration } })
            }
            Kind::Runtime { .. } => {
                self.totals.cpu(cpu).was_busy = true;
                None
            }
            Kind::Lost { count } => Some(Line::Lost { time, cpu, count }),
            _ => None,
        }
    }

    /// The sums so far, with a line for each of `cpus` and any other CPU that was seen.
    pub fn summary(&self, cpus: u32) -> Summary {
        self.totals.summarise(&self.tracker, &self.options.filter, self.options.idle_only, cpus)
    }

    /// Clips the row and adds it to the sums. True if it is to be shown.
    #[inline(always)]
    fn select<Next>(&mut self, outcome: &mut SwitchOutcome<Next>) -> bool {
        let SwitchOutcome { ref mut row, index, waited_in, previous_switch, .. } = *outcome;
        let TimehistOptions { window, filter, idle_only, summary, .. } = &self.options;
        let mut before = None;
        if *idle_only {
            let leaving = (!row.task.is_idle()).then_some((index, row.stack));
            before = std::mem::replace(slot(&mut self.last_to_leave, row.cpu as usize), leaving);
        }

        // Like perf, a window with a stop leaves out each CPU's first row, which has no start.
        let start = row.time - row.run.unwrap_or(0);
        if !window.overlaps(start, row.time) || window.stop.is_some() && previous_switch.is_none() {
            return false;
        }
        row.run = row.run.map(|run| window.share(run, row.time));
        row.time = window.clip(row.time);
        self.totals.extend_span(window.clip(start), row.time);

        if !filter.has_task(&row.task, row.prio_in.or(row.prio), row.cgroup)
            || !filter.has_delay(row.delay)
        {
            self.totals.is_partial = true;
            return false;
        }
        if !filter.has_cpu(row.cpu) {
            return false;
        }
        if *summary {
            if row.task.is_idle() {
                self.totals.add_idle(row, before);
            } else if *idle_only {
                self.totals.cpu(row.cpu).was_busy = true;
            } else {
                self.totals.add(row, index, waited_in);
            }
        }
        !idle_only || row.task.is_idle() && before.is_some()
    }

    /// The tasks of a wakeup or migration, if either is of interest.
    fn select_pair(
        &mut self,
        index: TaskIndex,
        by: Option<Task>,
        cpu: u32,
    ) -> Option<(Task, Option<Task>)> {
        let by = by.map(|by| self.tracker.identify(&by, cpu));
        let is_chosen = |index| {
            let state = self.tracker.state(index);
            let prio = if state.task.is_idle() { None } else { state.prio };
            self.options.filter.has_task(&state.task, prio, state.cgroup)
        };
        if self.options.idle_only || !(is_chosen(index) || by.is_some_and(is_chosen)) {
            return None;
        }
        Some((*self.tracker.task(index), by.map(|by| *self.tracker.task(by))))
    }
}
