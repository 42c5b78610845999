//! A story in plain words.

use std::fmt::{self, Display, Formatter};

use runlag_capture::Cause;

use super::story::{Blocker, FunctionSource, Quota, Stack, Story, Who};

const STACK_FRAMES: usize = 5;
pub const LISTING_HEADER: &str =
    "   ID  TIME                      DELAY  CAUSE          TASK                          CGROUP";

/// A duration to three or four digits.
pub struct Short(pub u64);

impl Display for Short {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let time = self.0 as f64;
        out.pad(&match self.0 {
            ..1_000_000 => format!("{:.0} us", time / 1e3),
            1_000_000..1_000_000_000 => format!("{:.1} ms", time / 1e6),
            _ => format!("{:.2} s", time / 1e9),
        })
    }
}

impl Display for Quota {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{} ms per {} ms", self.runtime_ns as f64 / 1e6, self.period_ns as f64 / 1e6)
    }
}

impl Display for Who {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let comm = self.comm.as_deref().unwrap_or("?");
        out.pad(&match self.pid {
            _ if self.tid == 0 => comm.into(),
            Some(pid) if pid != self.tid => format!("{comm}[{}/{pid}]", self.tid),
            _ => format!("{comm}[{}]", self.tid),
        })
    }
}

impl Who {
    pub(super) fn placed(&self) -> String {
        self.place().map_or_else(|| self.to_string(), |place| format!("{self} in {place}"))
    }

    /// A pod's name says more than its cgroup's path.
    fn place(&self) -> Option<String> {
        match (&self.pod, &self.container) {
            (Some(pod), Some(container)) => Some(format!("pod {pod} ({container})")),
            (Some(pod), None) => Some(format!("pod {pod}")),
            (None, _) => self.cgroup.clone(),
        }
    }
}

impl Story {
    /// A line of the list of incidents.
    pub fn listing(&self) -> String {
        let known = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
        format!(
            "{:>5}  {:<20} {:>10}  {:<13}  {:<28}  {}",
            known(&self.id),
            known(&self.time.map(|time| humantime::format_rfc3339_seconds(time).to_string())),
            format!(
                "{}{}",
                if self.is_ongoing || self.is_end_unknown { ">" } else { "" },
                Short(self.delay_ns)
            ),
            known(&self.cause),
            self.task,
            known(&self.task.place()),
        )
    }

    /// One sentence: who waited, how long, and why.
    pub fn verdict(&self) -> String {
        if let Some(call) = &self.call {
            return call.verdict(self);
        }
        let waited = if self.is_ongoing {
            "was still waiting after"
        } else if self.is_end_unknown {
            "waited at least"
        } else {
            "waited"
        };
        format!("{} {waited} {} {}.", self.task.placed(), Short(self.delay_ns), self.reason())
    }

    fn reason(&self) -> String {
        let whom = match self.cause.as_deref().and_then(Cause::named) {
            Some(Cause::Throttled) => return format!("because {}", self.spent_quota()),
            Some(Cause::IdleCpu) if self.causes_ns.is_none() => {
                return "while its CPU was idle: a CPU quota, or a slow wake-up".into();
            }
            Some(Cause::IdleCpu) => return "for an idle CPU to wake up".into(),
            Some(Cause::OwnCgroup) => "tasks of its own cgroup",
            Some(Cause::OtherCgroup) => "tasks of other cgroups",
            Some(Cause::KernelThread) => "kernel threads",
            None if self.unknown_ns * 2 > self.delay_ns => {
                return "for a reason that is not on record".into();
            }
            None => "other tasks",
        };
        match self.blockers.first() {
            Some(first) if first.run_ns * 2 >= self.delay_ns => {
                let doing = first
                    .functions
                    .first()
                    .filter(|name| *name != runlag_symbols::UNKNOWN)
                    .map(|name| format!(", which was running {name}"));
                format!("for {}{}", first.task.placed(), doing.unwrap_or_default())
            }
            Some(first) => format!("for {whom}, {} the longest", first.task.placed()),
            None => format!("for {whom}"),
        }
    }

    fn spent_quota(&self) -> String {
        let Some(quota) = &self.quota else {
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
        format!("{:.0}%", 100.0 * time as f64 / self.delay_ns.max(1) as f64)
    }

    fn write_facts(&self, out: &mut Formatter) -> fmt::Result {
        let mut fact = |name: &str, value: String| writeln!(out, "  {name:<10} {value}");
        self.id.clone().map(|id| fact("Incident", id)).transpose()?;
        let time = self.time.map(|time| humantime::format_rfc3339_millis(time).to_string());
        let time = time.unwrap_or_else(|| runlag_sched::Seconds(self.time_ns).to_string());
        fact("When", format!("until {time}, on CPU {}", self.cpu))?;
        if let Some(waker) = &self.waker {
            // A wakeup from an interrupt is not told apart from one by the task that it interrupted.
            fact("Woken", format!("from CPU {}, which was running {}", waker.cpu, waker.task))?;
        }
        for moved in &self.migrations {
            let (from, to) = (moved.from_cpu, moved.to_cpu);
            fact(
                "Migrated",
                format!("from CPU {from} to CPU {to} after {}", Short(moved.after_ns)),
            )?;
        }
        if let Some(quota) = &self.quota {
            let holder = quota.cgroup.as_deref().unwrap_or("the task (SCHED_DEADLINE)");
            fact("Quota", format!("{quota}, set on {holder}"))?;
        }
        let mut causes: Vec<_> = self.causes_ns.iter().flatten().collect();
        causes.retain(|(_, time)| **time * 200 >= self.delay_ns);
        causes.sort_by_key(|(_, time)| std::cmp::Reverse(**time));
        let parts = causes
            .iter()
            .map(|(name, time)| format!("{name} {} ({})", Short(**time), self.share(**time)));
        if causes.is_empty() {
            Ok(())
        } else {
            fact("Causes", parts.collect::<Vec<_>>().join(", "))
        }
    }

    fn write_blocker(&self, out: &mut Formatter, blocker: &Blocker) -> fmt::Result {
        self.write_time(out, blocker.run_ns, &blocker.task.placed())?;
        write_stacks(out, &blocker.stacks)
    }

    pub(super) fn write_time(&self, out: &mut Formatter, time: u64, what: &str) -> fmt::Result {
        writeln!(out, "  {:>4} {:>9}  {what}", self.share(time), Short(time))
    }
}

pub(super) fn write_stacks(out: &mut Formatter, stacks: &[Stack]) -> fmt::Result {
    stacks.iter().try_for_each(|stack| {
        let frames = stack.frames[..stack.frames.len().min(STACK_FRAMES)].join(" < ");
        writeln!(out, "{:>21.0}%  {frames}", stack.share * 100.0)
    })
}

impl Display for Story {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "{}\n", self.verdict())?;
        self.write_facts(out)?;
        if let Some(call) = &self.call {
            call.write(self, out)?;
            if call.waiting_ns * 200 < self.delay_ns {
                return Ok(());
            }
        }
        let source = match self.functions_from {
            Some(FunctionSource::HardwareTrace) => "functions from hardware trace",
            Some(FunctionSource::StackSamples) => "functions from stack samples",
            Some(FunctionSource::NearbyStackSamples) => {
                "functions from stack samples around the delay"
            }
            None => "no functions were traced or sampled",
        };
        let heading = if self.call.is_some() { "Waiting behind" } else { "On the CPU meanwhile" };
        writeln!(out, "\n{heading} ({source}):")?;
        self.blockers.iter().try_for_each(|blocker| self.write_blocker(out, blocker))?;
        let rest = [
            (self.other_blockers_ns, "other tasks"),
            (self.idle_ns, "idle"),
            (self.unknown_ns, "not on record"),
        ];
        rest.iter()
            .filter(|(time, _)| *time > 0)
            .try_for_each(|(time, what)| self.write_time(out, *time, what))
    }
}
