//! Reads the flight recorder and the stack samples, an interval at a time, within a CPU budget.

use std::time::{Duration, Instant};

use runlag_blame::{
    Accountant, Delay, Interval, Period, Profile, RECORDS_PER_SECOND, SampleId, TaskKey, Total,
    limit_per_cpu,
};
use runlag_capture::{Capture, Cause, Event, StackSample, Stream};
use runlag_incident::blame_history::MINUTE_DETAIL;
use runlag_sched::Name;
use runlag_symbols::Function;
use rustc_hash::FxHashMap;

use super::names::HostNames;
use super::search::unix_ns;
use crate::services::incidents::IncidentService;
use crate::support::token_bucket::TokenBucket;

/// After a longer interval, as when the agent was stopped, its end cannot stand for the rest.
const LONGEST_SAMPLED_NS: u64 = 3_000_000_000;
/// An interval with fewer records is followed by a longer one.
const QUIET_RECORDS: u64 = 1000;
/// The share of a core for naming stacks, and the seconds of it that can be saved up.
const NAMING_SHARE: f64 = 0.005;
const NAMING_BURST_SECONDS: f64 = 0.5;
/// A change of the sampling period restarts it, so questions must not bring one about too often.
const VARIATION_INTERVAL_NS: u64 = 700_000_000;
/// Of the samples in one interval.
const MAX_NAMED: usize = 2000;

pub struct Reader<'a> {
    capture: &'a Capture,
    incidents: &'a IncidentService,
    stream: Stream<'a>,
    accountant: Accountant,
    /// On the events' clock, and since 1970.
    read_until: (u64, u64),
    earlier_run_ns: FxHashMap<TaskKey, u64>,
    sample_hertz: u32,
    /// When the sampling periods were last changed.
    varied_at: u64,
    naming: TokenBucket,
    is_quiet: bool,
}

impl<'a> Reader<'a> {
    pub fn new(capture: &'a Capture, incidents: &'a IncidentService, sample_hertz: u32) -> Self {
        let now = capture.now();
        capture.take_causes();
        Self {
            capture,
            incidents,
            stream: capture.stream(now),
            accountant: Accountant::default(),
            read_until: (now, unix_ns(capture.wall_clock(now))),
            earlier_run_ns: FxHashMap::default(),
            sample_hertz,
            varied_at: 0,
            naming: TokenBucket::new(NAMING_BURST_SECONDS, NAMING_SHARE, Instant::now()),
            is_quiet: false,
        }
    }

    /// It varies, so that a part of each interval does not keep meeting one phase of periodic work.
    pub fn next_pause(&self) -> Duration {
        let least_ms = if self.is_quiet { 1750 } else { 750 };
        Duration::from_millis(least_ms + self.read_until.0 / 1000 % 500)
    }

    /// Accounts for the time since the last call. `inspect` sees the accounts before they lose detail.
    pub fn read(&mut self, names: &mut HostNames, inspect: impl FnOnce(&Interval)) -> Profile {
        let (start, end) = (self.read_until.0, self.capture.now());
        let exact = self.capture.take_causes();
        let is_sampled = self.limit_records(end - start);
        let mut samples = Vec::new();
        for cpu in 0..self.capture.recorded_cpus() {
            let running = || self.capture.ran_throughout(cpu, start..=start);
            self.accountant.assume_running(cpu, start, running);
            if self.sample_hertz > 0 {
                samples.extend(self.capture.stack_samples(cpu, start + 1..=end));
            }
        }
        samples.sort_unstable_by_key(|sample| sample.time);
        for &StackSample { cpu, time, tid, .. } in &samples {
            self.accountant.sample(SampleId { cpu, time }, tid);
        }
        self.read_records(end, names);
        self.identify_running_tasks(end, names);

        let charges = self.accountant.take(end);
        let mut interval = Interval::new(&charges, &self.earlier_run_ns, names);
        self.earlier_run_ns = charges.run_ns;
        let mut totals = Vec::new();
        for (cgroup, causes) in exact {
            let victim = names.group(cgroup);
            let causes = Cause::ALL.map(|cause| (cause, causes[cause]));
            for (cause, delay_ns) in causes.into_iter().filter(|&(_, delay_ns)| delay_ns > 0) {
                totals.push(Total { victim: victim.clone(), cause, delay_ns });
            }
        }
        interval.reconcile(totals, is_sampled);
        inspect(&interval);

        let stacks = self.name_stacks(&interval);
        let mut builder =
            interval.finish(1_000_000_000 / u64::from(self.sample_hertz.max(1)), stacks);
        let (covered_ns, end_ns) = (end - start, unix_ns(self.capture.wall_clock(end)));
        // The wall clock may have been set meanwhile.
        let is_steady = (self.read_until.1 + covered_ns).abs_diff(end_ns) < 100_000_000;
        let start_ns = if is_steady {
            self.read_until.1.min(end_ns)
        } else {
            end_ns.saturating_sub(covered_ns)
        };
        let estimated_ns = if is_sampled { covered_ns } else { 0 };
        builder.period = Period { start_ns, end_ns, covered_ns, estimated_ns };
        self.read_until = (end, end_ns);
        builder.build(MINUTE_DETAIL)
    }

    /// Skips what the budget does not cover, and says whether the rest stands for that.
    fn limit_records(&mut self, elapsed_ns: u64) -> bool {
        let backlogs = self.stream.backlogs();
        self.is_quiet = backlogs.iter().sum::<u64>() * 1_000_000_000 < QUIET_RECORDS * elapsed_ns;
        let seconds = elapsed_ns.min(LONGEST_SAMPLED_NS) as f64 / 1e9;
        let limit = limit_per_cpu(&backlogs, (RECORDS_PER_SECOND as f64 * seconds) as u64);
        let mut is_sampled = false;
        for (cpu, backlog) in (0..).zip(backlogs) {
            let kept = self.stream.keep_latest(cpu, limit);
            let stands_for_rest = kept < backlog && elapsed_ns <= LONGEST_SAMPLED_NS;
            let weight = stands_for_rest.then(|| backlog as f64 / kept.max(1) as f64);
            self.accountant.set_weight(cpu, weight);
            is_sampled |= stands_for_rest;
        }
        is_sampled
    }

    fn read_records(&mut self, end: u64, names: &mut HostNames) {
        let accountant = &mut self.accountant;
        let observe = |event| match event {
            Event::Switch(switch) => {
                let (task, next) = (switch.task, switch.next);
                let key = TaskKey { cgroup: switch.cgroup, name: Name::new(&task.comm) };
                // Each kernel thread is a process of its own.
                if task.tid == task.pid && task.tid != 0 {
                    names.note(key, task.tid);
                }
                let delay = next.delay.map(|length_ns| Delay {
                    length_ns,
                    throttled_ns: next.throttled,
                    follows_wakeup: next.waker.is_some(),
                });
                accountant.set_interrupted_share(switch.cpu, switch.interrupted_share);
                accountant.switch((switch.cpu, switch.time), (task.tid, key), next.tid, delay);
            }
            Event::Migration(it) => accountant.migrate(it.time, it.task.tid, it.from),
            Event::Lost { time, cpu, .. } => accountant.lose(cpu, time),
        };
        self.stream.read_until(self.capture, end, Duration::from_millis(100), observe);
    }

    /// A switch names only the task that leaves.
    fn identify_running_tasks(&mut self, end: u64, names: &mut HostNames) {
        for (cpu, tid) in self.accountant.running_tasks() {
            let mut key = TaskKey::default();
            if tid != 0 {
                // Or it would be blamed for the time of whichever task followed it.
                if !self.capture.has_seen_last_switch_of(tid) {
                    continue;
                }
                let found = self.capture.describe(tid).zip(self.capture.task(tid));
                let Some((description, task)) = found else { continue };
                key = TaskKey { cgroup: description.cgroup, name: Name::new(&task.comm) };
                names.note(key, tid);
            }
            self.accountant.ran_until((cpu, end), tid, key);
        }
    }

    fn name_stacks(&mut self, interval: &Interval) -> Vec<(SampleId, Vec<Function>)> {
        let mut wanted = FxHashMap::<u32, Vec<u64>>::default();
        for SampleId { cpu, time } in interval.samples().into_iter().take(MAX_NAMED) {
            wanted.entry(cpu).or_default().push(time);
        }
        if wanted.is_empty() {
            return Vec::new();
        }
        if self.varied_at + VARIATION_INTERVAL_NS <= self.read_until.0 {
            self.varied_at = self.read_until.0;
            wanted.keys().for_each(|&cpu| self.capture.vary_sampling(cpu));
        }
        let name = || {
            let mut samples = Vec::new();
            for (cpu, mut times) in wanted {
                times.sort_unstable();
                let in_span = self.capture.stack_samples(cpu, times[0]..=times[times.len() - 1]);
                samples
                    .extend(in_span.into_iter().filter(|it| times.binary_search(&it.time).is_ok()));
            }
            let stacks = self.incidents.name_stacks(&samples).into_iter();
            let ids = samples.iter().map(|&StackSample { cpu, time, .. }| SampleId { cpu, time });
            ids.zip(stacks).collect()
        };
        self.naming.attempt(name).unwrap_or_default()
    }
}
