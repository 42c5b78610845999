//! `runlag catch`: finds a function in a process, probes it, and tells of its first slow call.
//!
//! The probes are always this process's own, so the kernel decides whom the user may probe. The
//! agent is only handed the finished story.

mod exits;
mod sleeps;
pub mod target;
pub mod tree;

use std::time::{Duration, Instant};

use anyhow::Result;
use runlag_capture::calls::{CallTimer, SlowCall};
use runlag_sched::Task;
use rustix::event::{PollFd, PollFlags, poll};

use crate::incidents::call::{CAUSE, Call};
use crate::incidents::narrate::Short;
use crate::incidents::story::{Story, Who};
use sleeps::Sleeps;
use target::Target;

const PAUSE: Duration = Duration::from_millis(10);

pub struct Trap<'a> {
    target: &'a Target,
    limit_ns: u64,
    timer: CallTimer,
    sleeps: Sleeps,
}

impl<'a> Trap<'a> {
    pub fn set(target: &'a Target, limit: Duration) -> Result<Self> {
        let limit_ns = limit.as_nanos().try_into().unwrap_or(u64::MAX);
        let (mut timer, sleeps) = (CallTimer::load(limit_ns)?, Sleeps::new(target.pid.get()));
        for (probe, file, offset) in &target.probes {
            timer.attach(*probe, target.pid, file, *offset)?;
        }
        Ok(Self { target, limit_ns, timer, sleeps })
    }

    /// Waits for a slow call. `reason_to_stop` is asked many times a second.
    pub fn wait(&mut self, mut reason_to_stop: impl FnMut() -> Option<String>) -> Result<Story> {
        let mut reason = None;
        loop {
            let call = self.timer.slow_call();
            let start = Instant::now();
            while let Some(sleep) = self.timer.next_sleep() {
                self.sleeps.add(&sleep);
                if call.is_none() && start.elapsed() > PAUSE {
                    break;
                }
            }
            match (call, reason) {
                (Some(call), _) => return Ok(self.story(&call)),
                (None, Some(reason)) => anyhow::bail!("{reason}; {}", self.summary()?),
                (None, None) => {}
            }
            let exit = &mut [PollFd::new(&self.target.handle, PollFlags::IN)];
            let has_exited = poll(exit, PAUSE.try_into().ok().as_ref()) == Ok(1);
            reason =
                has_exited.then(|| "the process has ended".into()).or_else(&mut reason_to_stop);
        }
    }

    fn summary(&self) -> Result<String> {
        let (counts, name) = (self.timer.counts()?, &self.target.function);
        let mut text = match counts.timed {
            0 if counts.begun == 0 => format!("{name} was not called (inlined calls are not seen)"),
            0 => format!("no call of {name} was seen to return"),
            timed => {
                format!("the slowest of {timed} calls of {name} took {}", Short(counts.longest_ns))
            }
        };
        if let open @ 1.. = counts.begun.saturating_sub(counts.timed) {
            text += &format!(" ({open} began and were not seen to end)");
        }
        Ok(text)
    }

    fn story(&mut self, &SlowCall { start, end, thread }: &SlowCall) -> Story {
        let duration = end.time - start.time;
        let asleep_ns = end.asleep.saturating_sub(start.asleep).min(duration);
        let waiting_ns = end.waiting.saturating_sub(start.waiting).min(duration - asleep_ns);
        let call = Call {
            function: self.target.function.clone(),
            file: self.target.file.clone(),
            limit_ns: self.limit_ns,
            on_cpu_ns: duration - asleep_ns - waiting_ns,
            waiting_ns,
            asleep_ns,
            sleeps: self.sleeps.longest(&thread, start.time..end.time),
            ..Call::default()
        };
        let age = Duration::from_nanos(runlag_capture::host::now().saturating_sub(end.time));
        Story {
            time: Some(std::time::SystemTime::now() - age),
            time_ns: end.time,
            task: Who::new(&Task::new(thread.tid, Some(thread.pid), &thread.comm), None),
            cpu: thread.cpu as u32,
            delay_ns: duration,
            cause: Some(CAUSE.into()),
            unknown_ns: waiting_ns,
            call: Some(call.into()),
            ..Story::default()
        }
    }
}
