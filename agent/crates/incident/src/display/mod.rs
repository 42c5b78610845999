//! An incident in plain words.

mod blocker;
mod call;

use std::fmt::{self, Display, Formatter};

use runlag_capture::Cause;

use crate::{
    Blocker, DelayDetails, FunctionSource, Incident, IncidentKind, Quota, Stack, TaskInfo,
};

pub const LISTING_HEADER: &str = "   ID  TIME                      DELAY  CAUSE          TASK                          \
     CGROUP                        BLOCKER";

/// A duration to three or four digits.
pub struct ShortDuration(pub u64);

impl Display for ShortDuration {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let time = self.0 as f64;
        out.pad(&match self.0 {
            ..1_000_000 => format!("{:.0} us", time / 1e3),
            1_000_000..1_000_000_000 => format!("{:.1} ms", time / 1e6),
            _ => format!("{:.2} s", time / 1e9),
        })
    }
}

/// Such as `88%`.
pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

impl Display for Quota {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{} ms per {} ms", self.runtime_ns as f64 / 1e6, self.period_ns as f64 / 1e6)
    }
}

impl Display for TaskInfo {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let comm = self.comm.as_deref().unwrap_or("?");
        out.pad(&match self.pid {
            _ if self.tid == 0 => comm.into(),
            Some(pid) if pid != self.tid => format!("{comm}[{}/{pid}]", self.tid),
            _ => format!("{comm}[{}]", self.tid),
        })
    }
}

impl TaskInfo {
    pub fn with_location(&self) -> String {
        self.location().map_or_else(|| self.to_string(), |location| format!("{self} in {location}"))
    }

    /// A pod's name says more than its cgroup's path.
    fn location(&self) -> Option<String> {
        match (&self.pod, &self.container) {
            (Some(pod), Some(container)) => Some(format!("pod {pod} ({container})")),
            (Some(pod), None) => Some(format!("pod {pod}")),
            (None, _) => self.cgroup.clone(),
        }
    }
}

impl Incident {
    /// A line of the list of incidents.
    pub fn listing(&self) -> String {
        let is_minimum = self.delay().is_some_and(|it| it.is_ongoing || it.is_end_unknown);
        let known = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
        format!(
            "{:>5}  {:<20} {:>10}  {:<13}  {:<28}  {:<28}  {}",
            known(&self.id),
            known(&self.time.map(|time| humantime::format_rfc3339_seconds(time).to_string())),
            format!("{}{}", if is_minimum { ">" } else { "" }, ShortDuration(self.duration_ns)),
            self.cause_name().unwrap_or("-"),
            self.task,
            known(&self.task.location()),
            known(&self.main_blocker().map(Blocker::to_string)),
        )
    }

    /// One sentence: who waited, how long, and why.
    pub fn verdict(&self) -> String {
        let delay = match &self.kind {
            IncidentKind::Delay(delay) => delay,
            IncidentKind::SlowCall(call) => return call.verdict(self),
        };
        let waited = if delay.is_ongoing {
            "was still waiting after"
        } else if delay.is_end_unknown {
            "waited at least"
        } else {
            "waited"
        };
        format!(
            "{} {waited} {} {}.",
            self.task.with_location(),
            ShortDuration(self.duration_ns),
            self.reason(delay)
        )
    }

    fn reason(&self, delay: &DelayDetails) -> String {
        let whom = match delay.cause {
            Some(Cause::Throttled) => return format!("because {}", self.spent_quota(delay)),
            Some(Cause::IdleCpu) if delay.causes.is_none() => {
                return "while its CPU was idle: a CPU quota, or a slow wake-up".into();
            }
            Some(Cause::IdleCpu) => {
                return "while its CPU was idle: a slow wake-up, or the limit on real-time tasks"
                    .into();
            }
            Some(Cause::Interrupt) => return "while its CPU was handling interrupts".into(),
            Some(Cause::Steal) => return "while the hypervisor had taken its CPU away".into(),
            Some(Cause::OwnCgroup) => "tasks of its own cgroup",
            Some(Cause::OtherCgroup) => "tasks of other cgroups",
            Some(Cause::KernelThread) => "kernel threads",
            None if self.unknown_ns * 2 > self.duration_ns => {
                return "for an unknown reason, as most of that time was not recorded".into();
            }
            None => "other tasks",
        };
        let Some(first) = self.summed_blockers().first() else { return format!("for {whom}") };
        let share = match first.tasks {
            Some(2..) => format!(" ({})", self.share(first.run_ns)),
            _ => String::new(),
        };
        if first.run_ns * 2 >= self.duration_ns {
            format!("for {first}{share}{}", first.activity(self.functions_from).unwrap_or_default())
        } else {
            format!("for {whom}, {first} the longest{share}")
        }
    }

    fn spent_quota(&self, delay: &DelayDetails) -> String {
        let Some(quota) = &delay.quota else {
            return "the CPU quota of its cgroup, or of one above it, was used up".into();
        };
        match &quota.cgroup {
            None => format!("it had used up its SCHED_DEADLINE runtime of {quota}"),
            own if *own == self.task.cgroup => {
                format!("its cgroup had used up its CPU quota of {quota}")
            }
            Some(holder) => format!("cgroup {holder} had used up its CPU quota of {quota}"),
        }
    }

    fn share(&self, time: u64) -> String {
        percent(time, self.duration_ns)
    }

    fn write_identity(&self, out: &mut Formatter) -> fmt::Result {
        if let Some(id) = &self.id {
            write_fact(out, "Incident", id)?;
        }
        let time = self.time.map(|time| humantime::format_rfc3339_millis(time).to_string());
        let time = time.unwrap_or_else(|| runlag_sched::Seconds(self.time_ns).to_string());
        write_fact(out, "When", format!("until {time}, on CPU {}", self.cpu))
    }

    fn write_delay(&self, delay: &DelayDetails, out: &mut Formatter) -> fmt::Result {
        let mut fact = |name: &str, value: String| write_fact(out, name, value);
        if let Some(waker) = &delay.waker {
            // A wakeup from an interrupt is not told apart from one by the task that it interrupted.
            let by = match waker.task.tid {
                0 => "an interrupt".into(),
                _ => format!("{} or an interrupt", waker.task),
            };
            fact("Woken", format!("by {by}, on CPU {}", waker.cpu))?;
        }
        for moved in &delay.migrations {
            let (from, to) = (moved.from_cpu, moved.to_cpu);
            fact(
                "Migrated",
                format!("from CPU {from} to CPU {to} after {}", ShortDuration(moved.after_ns)),
            )?;
        }
        if let Some(quota) = &delay.quota {
            let holder = quota.cgroup.as_deref().unwrap_or("the task (SCHED_DEADLINE)");
            fact("Quota", format!("{quota}, set on {holder}"))?;
        }
        let Some(times) = delay.causes else { return Ok(()) };
        let mut causes = Vec::from(Cause::ALL.map(|cause| (cause.name(), times[cause])));
        causes.retain(|&(_, time)| time * 200 >= self.duration_ns);
        causes.sort_by_key(|&(name, time)| (std::cmp::Reverse(time), name));
        let parts = causes
            .iter()
            .map(|(name, time)| format!("{name} {} ({})", ShortDuration(*time), self.share(*time)));
        if causes.is_empty() {
            Ok(())
        } else {
            fact("Causes", parts.collect::<Vec<_>>().join(", "))
        }
    }

    fn write_blocker(&self, out: &mut Formatter, blocker: &Blocker) -> fmt::Result {
        let samples = blocker.samples.map(|count| format!(", {}", samples(count)));
        self.write_time(out, blocker.run_ns, &format!("{blocker}{}", samples.unwrap_or_default()))?;
        write_stacks(out, &blocker.stacks)
    }

    fn write_time(&self, out: &mut Formatter, time: u64, what: &str) -> fmt::Result {
        writeln!(out, "  {:>4} {:>9}  {what}", self.share(time), ShortDuration(time))
    }
}

fn write_fact(out: &mut Formatter, name: &str, value: impl Display) -> fmt::Result {
    writeln!(out, "  {name:<10} {value}")
}

fn write_stacks(out: &mut Formatter, stacks: &[Stack]) -> fmt::Result {
    stacks.iter().try_for_each(|stack| writeln!(out, "{:>21.0}%  {stack}", stack.share * 100.0))
}

fn samples(count: u64) -> String {
    format!("{count} sample{}", if count == 1 { "" } else { "s" })
}

impl Display for Incident {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "{}\n", self.verdict())?;
        self.write_identity(out)?;
        let title = match &self.kind {
            IncidentKind::Delay(delay) => {
                self.write_delay(delay, out)?;
                "On the CPU meanwhile"
            }
            IncidentKind::SlowCall(call) => {
                call.write(self, out)?;
                if call.waiting_ns * 200 < self.duration_ns {
                    return Ok(());
                }
                "Waiting behind"
            }
        };
        let source = match self.functions_from {
            Some(FunctionSource::HardwareTrace) => "functions from hardware trace",
            Some(FunctionSource::StackSamples) => "functions from stack samples",
            Some(FunctionSource::NearbyStackSamples) => {
                "functions from stack samples around the delay"
            }
            None => "no functions were traced or sampled",
        };

        writeln!(out, "\n{title} ({source}):")?;
        self.summed_blockers().iter().try_for_each(|blocker| self.write_blocker(out, blocker))?;
        let rest = [
            (self.unlisted_ns(), "other tasks"),
            (self.idle_ns, "idle"),
            (self.unknown_ns, "not recorded"),
        ];
        rest.iter()
            .filter(|(time, _)| *time > 0)
            .try_for_each(|(time, what)| self.write_time(out, *time, what))?;
        self.runtime_notes().iter().try_for_each(|note| writeln!(out, "\n{note}"))
    }
}
