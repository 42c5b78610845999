//! Host-wide histograms and counters, summed over the CPUs.

use runlag_layout::{Histogram, Loss, State};
use runlag_sync::lock;

use crate::{Capture, TaskState};

/// Observations per bucket, and their sum.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Distribution {
    /// A count for each bound, then those beyond every bound.
    pub counts: Vec<u64>,
    pub sum_ns: u128,
}

impl Distribution {
    pub fn add(&mut self, other: &Self) {
        self.counts.resize(self.counts.len().max(other.counts.len()), 0);
        add_each(&mut self.counts, &other.counts);
        self.sum_ns += other.sum_ns;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// What was observed between two readings of a kernel histogram's counts.
    pub(crate) fn between(old: &[u64], new: &[u64], sum_ns: u64) -> Self {
        Self {
            counts: new.iter().zip(old).map(|(new, old)| new - old).collect(),
            sum_ns: sum_ns.into(),
        }
    }

    fn advance(&mut self, old: &Histogram, new: &Histogram) {
        self.add(&Self::between(&old.counts, &new.counts, new.sum.wrapping_sub(old.sum)));
    }
}

pub(crate) fn add_each(totals: &mut [u64], parts: &[u64]) {
    totals.iter_mut().zip(parts).for_each(|(total, part)| *total = total.wrapping_add(*part));
}

fn add_histogram(total: &mut Histogram, part: &Histogram) {
    total.sum = total.sum.wrapping_add(part.sum);
    add_each(&mut total.counts, &part.counts);
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub delay: Distribution,
    pub run: Distribution,
    /// By the state in which the wait began.
    pub wait: Vec<(TaskState, Distribution)>,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    pub idle_switches: u64,
    pub migrations: u64,
    /// What the kernel side could not measure, by stage.
    pub lost: Vec<(&'static str, u64)>,
}

/// Widens the kernel's 64-bit sums: the waits of 30,000 threads wrap one in a week.
#[derive(Default)]
pub(crate) struct Accumulator {
    last: runlag_layout::Totals,
    delay: Distribution,
    run: Distribution,
    wait: [Distribution; State::COUNT],
}

impl Capture {
    /// Everything counted since the start. Call it at least hourly, so that no sum wraps unseen.
    pub fn totals(&self) -> Totals {
        let mut kept = lock(&self.totals);
        let kept = &mut *kept;
        let now = self.sum_over_cpus();
        kept.delay.advance(&kept.last.delay, &now.delay);
        kept.run.advance(&kept.last.run, &now.run);
        for (state, wait) in kept.wait.iter_mut().enumerate() {
            wait.advance(&kept.last.wait[state], &now.wait[state]);
        }
        kept.last = now;

        let states = || (0..State::COUNT).filter_map(|at| Some((at, TaskState::of(at as u8)?)));
        let switches = |runnable| {
            let chosen = states().filter(|(_, state)| state.is_runnable() == runnable);
            chosen.map(|(at, _)| now.switches[at]).sum()
        };
        let stages = [
            ("task_table", Loss::TaskTable),
            ("cgroup_table", Loss::CgroupTable),
            ("wakeup", Loss::Wakeup),
            ("switch", Loss::Switch),
            ("added_cpu", Loss::Cpu),
            ("incident", Loss::Incident),
        ];
        Totals {
            delay: kept.delay.clone(),
            run: kept.run.clone(),
            wait: states().map(|(at, state)| (state, kept.wait[at].clone())).collect(),
            voluntary_switches: switches(false),
            involuntary_switches: switches(true),
            idle_switches: now.idle_switches,
            migrations: now.migrations,
            lost: stages.map(|(stage, loss)| (stage, now.lost[loss as usize])).into(),
        }
    }

    /// The sum of the delays that have ended on each CPU, by its number. The sums wrap.
    pub fn delay_by_cpu(&self) -> Vec<u64> {
        let mut sums = Vec::new();
        for (cpu, totals) in self.rings.totals_by_cpu() {
            sums.resize(cpu, 0);
            sums.push(totals.delay.sum);
        }
        sums
    }

    fn sum_over_cpus(&self) -> runlag_layout::Totals {
        let mut sum = runlag_layout::Totals::default();
        for cpu in self.rings.totals() {
            add_each(&mut sum.switches, &cpu.switches);
            add_each(&mut sum.lost, &cpu.lost);
            sum.idle_switches += cpu.idle_switches;
            sum.migrations += cpu.migrations;
            add_histogram(&mut sum.delay, &cpu.delay);
            add_histogram(&mut sum.run, &cpu.run);
            sum.wait.iter_mut().zip(&cpu.wait).for_each(|(all, one)| add_histogram(all, one));
        }
        sum
    }

    /// The time that the programs have run for, if `kernel.bpf_stats_enabled` has measured any.
    pub fn program_time(&self) -> Option<std::time::Duration> {
        let programs = lock(&self.programs);
        let times = programs.programs().filter_map(|(_, program)| program.info().ok());
        Some(times.map(|info| info.run_time()).sum())
            .filter(|time: &std::time::Duration| !time.is_zero())
    }
}
