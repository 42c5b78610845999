//! Keeps a function's probes in place until a call is slow, or there is a reason to stop.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use runlag_capture::calls::{CallTimer, ProbeSite, SlowCall};
use runlag_capture::host;
use runlag_incident::{CallDetails, Incident, IncidentKind, ShortDuration, TaskInfo};
use runlag_sched::Task;

use super::code::Program;
use super::open_calls;
use super::overhead::Budget;
use super::probes::Probes;
use super::sleeps::SleepLog;
use super::summary::{StopReason, Summary};
use super::target::Target;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How often calls that have not returned are looked for.
const STUCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A process that is exiting loses its threads and memory before it is reported as ended.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct CallMonitor {
    target: Target,
    limit: Duration,
    timer: CallTimer,
    probes: Probes,
    budget: Budget,
    sleeps: SleepLog,
    interruptions: u32,
    /// `None` once the user has been told of such a call.
    next_stuck_check: Option<Instant>,
}

impl CallMonitor {
    /// `max_overhead` is in percent of one core.
    pub fn start(target: Target, limit: Duration, max_overhead: f64) -> Result<Self> {
        let (mut timer, sleeps) = (CallTimer::load()?, SleepLog::new(target.process.pid.get()));
        let mut probes = Probes::new(&mut timer)?;
        let budget = Budget::new(max_overhead, Instant::now());
        probes.apply(&target, &mut timer)?;
        timer.start_timing(nanoseconds(limit))?;
        let next_stuck_check = Some(Instant::now() + STUCK_CHECK_INTERVAL);
        Ok(Self {
            target,
            limit,
            timer,
            probes,
            budget,
            sleeps,
            interruptions: 0,
            next_stuck_check,
        })
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Waits for a slow call, and then removes the probes. `should_stop` is asked many times a second.
    pub fn wait(&mut self, mut should_stop: impl FnMut() -> bool) -> Result<Incident> {
        let reason = loop {
            if let Some(call) = self.timer.slow_call() {
                return Ok(self.finish(&call));
            }
            self.read_sleeps(POLL_INTERVAL);
            if should_stop() {
                break StopReason::Requested;
            }
            if let Some(reason) = self.poll()? {
                break reason;
            }
        };
        let summary = self.summarize(reason)?;
        if let Some(call) = self.timer.slow_call() {
            return Ok(self.finish(&call));
        }
        self.probes.remove(&self.timer);
        self.probes.wait_until_removed();
        bail!("{summary}")
    }

    fn read_sleeps(&mut self, timeout: Duration) {
        let start = Instant::now();
        while start.elapsed() < timeout
            && let Some(sleep) = self.timer.next_sleep()
        {
            // Not beyond the sleep, as a busy target would never let that end.
            let mut is_behind = true;
            while is_behind
                && self.timer.read_copy(|copy| {
                    is_behind = copy.time < sleep.end;
                    self.sleeps.stacks.add(copy);
                })
            {}
            self.sleeps.add(&sleep);
        }
    }

    fn poll(&mut self) -> Result<Option<StopReason>> {
        if self.target.process.wait_for_exit(POLL_INTERVAL) {
            return Ok(Some(StopReason::ProcessEnded));
        }
        if let Some(overload) = self.budget.check(Instant::now(), self.timer.counts()?) {
            return Ok(Some(StopReason::TooCostly(overload, self.costliest_tail_called())));
        }
        match self.maintain_probes() {
            Ok(true) => {}
            _ if self.target.process.wait_for_exit(EXIT_TIMEOUT) => {
                return Ok(Some(StopReason::ProcessEnded));
            }
            Ok(false) => return Ok(Some(StopReason::CodeReplaced)),
            Err(error) => return Err(error),
        }
        self.report_stuck_call()?;
        Ok(None)
    }

    fn entries(&self) -> impl Iterator<Item = u64> {
        let sites = self.target.plan.sites.iter();
        sites
            .filter(|(_, site)| site.probe.roles & ProbeSite::ENTRY != 0)
            .map(|(address, _)| *address)
    }

    fn costliest_tail_called(&self) -> Option<String> {
        let process = &self.target.process;
        let address = self.probes.costliest(&self.timer)?;
        let start_of = |address| process.function_at(address).ok().map(|function| function.start);
        if self.entries().any(|entry| start_of(entry) == start_of(address)) {
            return None;
        }
        process.name_at(address)
    }

    /// Returns whether the function is still there.
    fn maintain_probes(&mut self) -> Result<bool> {
        let process = &self.target.process;
        // In this order, because the kernel removes the breakpoints once the thread has exited.
        let has_breakpoints = self.entries().any(|address| process.has_breakpoint(address));
        if !process.has_thread(process.thread.get()) {
            self.move_probes_to_live_thread()?;
            return Ok(true);
        }
        if has_breakpoints {
            self.follow_new_destinations()?;
        }
        Ok(has_breakpoints)
    }

    fn move_probes_to_live_thread(&mut self) -> Result<()> {
        self.timer.stop_timing()?;
        self.target.process.refresh()?;
        self.probes.remove(&self.timer);
        // Their returns and next starts may both have been missed.
        self.timer.forget_open_calls();
        self.interruptions += 1;
        let outcome = self.probes.apply(&self.target, &mut self.timer);
        let process = &self.target.process;
        // If this thread has exited too, the next poll finds another.
        if process.has_thread(process.thread.get()) {
            outcome?;
            self.timer.start_timing(nanoseconds(self.limit))?;
        }
        Ok(())
    }

    fn follow_new_destinations(&mut self) -> Result<()> {
        let reported = std::iter::from_fn(|| self.timer.next_new_destination()).take(1 << 12);
        let mut destinations = BTreeSet::from_iter(reported);
        let Target { process, plan, .. } = &mut self.target;
        destinations.retain(|destination| !plan.destinations.contains_key(destination));
        if destinations.is_empty() {
            return Ok(());
        }
        if destinations.iter().any(|&destination| process.image_at(destination).is_none()) {
            process.refresh()?;
        }
        for destination in destinations {
            plan.add_destination(process, destination);
        }
        self.probes.apply(&self.target, &mut self.timer)
    }

    fn report_stuck_call(&mut self) -> Result<()> {
        if self.next_stuck_check.is_none_or(|due| Instant::now() < due) {
            return Ok(());
        }
        self.next_stuck_check = Some(Instant::now() + STUCK_CHECK_INTERVAL);
        let min_age_ns = nanoseconds(self.limit.max(STUCK_CHECK_INTERVAL));
        if let [call, ..] =
            open_calls::running(&mut self.timer, &self.target.process, min_age_ns)?[..]
        {
            let (function, tid, age) =
                (&self.target.function, call.tid, ShortDuration(call.age_ns));
            log::info!(
                "a call of {function} in thread {tid} has run for {age}; waiting for its end"
            );
            self.next_stuck_check = None;
        }
        Ok(())
    }

    fn summarize(&mut self, reason: StopReason) -> Result<Summary> {
        self.timer.stop_timing()?;
        // No call begins any more, so the counts soon stand still.
        let (mut counts, mut running) = (self.timer.counts()?, Vec::new());
        for _ in 0..10 {
            running = open_calls::running(&mut self.timer, &self.target.process, 0)?;
            let before = std::mem::replace(&mut counts, self.timer.counts()?);
            if (before.begun, before.timed) == (counts.begun, counts.timed) {
                break;
            }
        }
        let (function, limit) = (self.target.function.clone(), self.limit);
        Ok(Summary { reason, function, limit, counts, running, interruptions: self.interruptions })
    }

    fn finish(&mut self, slow: &SlowCall) -> Incident {
        self.probes.remove(&self.timer);
        self.read_sleeps(Duration::MAX);
        let SlowCall { start, end, thread } = *slow;
        let call = CallDetails {
            function: self.target.function.clone(),
            file: self.target.file.clone(),
            limit_ns: nanoseconds(self.limit),
            sleeps: self.sleeps.longest(&thread, start.time..end.time),
            ..split_duration(slow)
        };
        let age = Duration::from_nanos(host::now().saturating_sub(end.time));
        Incident {
            time: Some(SystemTime::now() - age),
            time_ns: end.time,
            task: TaskInfo::new(&Task::new(thread.tid, Some(thread.pid), &thread.comm), None),
            cpu: thread.cpu as u32,
            duration_ns: end.time - start.time,

            unknown_ns: call.waiting_ns,
            kind: IncidentKind::SlowCall(call),
            ..Incident::default()
        }
    }
}

/// A call with only the parts of its duration filled in.
fn split_duration(SlowCall { start, end, .. }: &SlowCall) -> CallDetails {
    let mut on_cpu_ns = end.time - start.time;
    let mut take = |before: u64, after: u64| {
        let part = after.saturating_sub(before).min(on_cpu_ns);
        on_cpu_ns -= part;
        part
    };
    let asleep_ns = take(start.asleep, end.asleep);
    let waiting_ns = take(start.waiting, end.waiting);
    let unknown_ns = take(start.unknown, end.unknown);
    CallDetails { on_cpu_ns, waiting_ns, asleep_ns, unknown_ns, ..CallDetails::default() }
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
