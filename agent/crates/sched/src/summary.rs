//! The sums of `timehist`'s rows, by task and by CPU.

use rustc_hash::FxHashMap;

use crate::tracker::slot;
use crate::{Coverage, Filter, Row, State, Task, TaskIndex, Tracker};

/// The lengths of some time slices.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Runs {
    /// Includes `unknown`.
    pub count: u64,
    pub unknown: u64,
    pub total: u64,
    pub min: Option<u64>,
    pub max: Option<u64>,
    squares: f64,
}

impl Runs {
    #[inline]
    fn add(&mut self, run: Option<u64>) {
        self.count += 1;
        let Some(run) = run else { return self.unknown += 1 };
        self.total = self.total.saturating_add(run);
        self.min = Some(self.min.unwrap_or(run).min(run));
        self.max = self.max.max(Some(run));
        self.squares += (run as f64).powi(2);
    }

    /// The sum of the known lengths, if there is one.
    pub fn known_total(&self) -> Option<u64> {
        (self.count > self.unknown).then_some(self.total)
    }

    pub fn mean(&self) -> Option<u64> {
        self.total.checked_div(self.count - self.unknown)
    }

    /// perf's "stddev": the standard error of the mean, in percent of the mean.
    pub fn relative_error(&self) -> Option<f64> {
        let (count, total) = ((self.count - self.unknown) as f64, self.total as f64);
        let variance = (self.squares - total * total / count).max(0.0) / (count - 1.0);
        Some(100.0 * (variance * count).sqrt() / total).filter(|percent| percent.is_finite())
    }
}

/// One task's rows. Each wait is the sum of those that are known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TaskSums {
    pub runs: Runs,
    pub sleep: u64,
    pub iowait: u64,
    pub preempted: u64,
    pub delay: Option<u64>,
    pub migrations: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TaskSummary {
    pub task: Task,
    pub parent: Option<u32>,
    pub sums: TaskSums,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuSummary {
    pub cpu: u32,
    pub idle: Runs,
    /// A task other than the idle one was seen on it.
    pub was_busy: bool,
    /// The idle periods by the call chain of the task that left before them, longest first.
    pub idle_by_stack: Vec<(u32, Runs)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    /// By tid. With `idle_only`, a task's runs are the idle periods that followed it.
    pub tasks: Vec<TaskSummary>,
    pub cpus: Vec<CpuSummary>,
    /// The time that the rows cover.
    pub span: u64,
    pub idle_only: bool,
    /// A filter left tasks out, so that totals would not describe the host.
    pub is_partial: bool,
    /// The source shows a busy CPU even if it never switches, so one without events was idle.
    pub silent_cpus_are_idle: bool,
}

impl Summary {
    /// Drops the figures about what the source did not see.
    pub fn restrict_to(&mut self, coverage: &Coverage) {
        match coverage {
            Coverage::Host => {}
            Coverage::Cpus(cpus) => self.cpus.retain(|summary| cpus.contains(&summary.cpu)),
            Coverage::Tasks { .. } => self.is_partial = true,
        }
    }
}

#[derive(Default)]
pub(crate) struct Totals {
    tasks: Vec<TaskSums>,
    cpus: Vec<CpuSummary>,
    idle_by_stack: FxHashMap<(u32, u32), Runs>,
    span: Option<(u64, u64)>,
    pub is_partial: bool,
}

impl Totals {
    #[inline]
    pub fn task(&mut self, index: TaskIndex) -> &mut TaskSums {
        slot(&mut self.tasks, index)
    }

    #[inline]
    pub fn cpu(&mut self, cpu: u32) -> &mut CpuSummary {
        slot(&mut self.cpus, cpu as usize)
    }

    #[inline]
    pub fn extend_span(&mut self, start: u64, end: u64) {
        let (first, last) = self.span.unwrap_or((start, end));
        self.span = Some((first.min(start), last.max(end)));
    }

    #[inline(always)]
    pub fn add(&mut self, row: &Row, index: TaskIndex, waited_in: State) {
        self.cpu(row.cpu).was_busy = true;
        let sums = self.task(index);
        sums.runs.add(row.run);
        if let Some(delay) = row.delay {
            sums.delay = Some(sums.delay.unwrap_or(0).saturating_add(delay));
        }
        let waits = match waited_in {
            State::RUNNABLE => &mut sums.preempted,
            State::UNINTERRUPTIBLE => &mut sums.iowait,
            _ => &mut sums.sleep,
        };
        *waits = waits.saturating_add(row.wait.unwrap_or(0));
    }

    /// `before` is the task to charge, and its call chain.
    #[inline(always)]
    pub fn add_idle(&mut self, row: &Row, before: Option<(TaskIndex, u32)>) {
        self.cpu(row.cpu).idle.add(row.run);
        let Some((index, stack)) = before else { return };
        self.task(index).runs.add(row.run);
        if stack != 0 {
            self.idle_by_stack.entry((row.cpu, stack)).or_default().add(row.run);
        }
    }

    pub fn summarise(
        &self,
        tracker: &Tracker,
        filter: &Filter,
        idle_only: bool,
        cpus: u32,
    ) -> Summary {
        let mut tasks: Vec<_> = (self.tasks.iter().enumerate())
            .filter(|(_, sums)| sums.runs.count > 0)
            .map(|(index, &sums)| {
                let state = tracker.state(index);
                TaskSummary { task: state.task, parent: state.parent, sums }
            })
            .collect();
        tasks.sort_by_key(|summary| summary.task.tid);

        let mut all_cpus = self.cpus.clone();
        all_cpus.resize(self.cpus.len().max(cpus as usize), CpuSummary::default());
        for (&(cpu, stack), &runs) in &self.idle_by_stack {
            all_cpus[cpu as usize].idle_by_stack.push((stack, runs));
        }
        for (cpu, summary) in (0..).zip(&mut all_cpus) {
            summary.cpu = cpu;
            summary.was_busy |= tracker.current(cpu).is_some_and(|task| !task.is_idle());
            summary.idle_by_stack.sort_by_key(|(stack, runs)| (!runs.total, *stack));
        }
        all_cpus.retain(|summary| filter.has_cpu(summary.cpu));
        Summary {
            tasks,
            cpus: all_cpus,
            span: self.span.map_or(0, |(first, last)| last - first),
            idle_only,
            is_partial: self.is_partial && !idle_only,
            silent_cpus_are_idle: true,
        }
    }
}
