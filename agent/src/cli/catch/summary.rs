//! What `catch` says when it ends without a slow call.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use runlag_capture::calls::CallCounts;
use runlag_incident::ShortDuration;

use super::open_calls::RunningCall;
use super::overhead::Overload;

pub enum StopReason {
    /// `--duration` has passed, or a signal has come.
    Requested,
    ProcessEnded,
    /// By exec or `dlclose`.
    CodeReplaced,
    /// With the function whose probes cost the most, if that is not the one being timed.
    TooCostly(Overload, Option<String>),
}

pub struct Summary {
    pub reason: StopReason,
    pub function: String,
    pub limit: Duration,
    pub counts: CallCounts,
    /// Oldest first.
    pub running: Vec<RunningCall>,
    /// How often the probes had to be set again.
    pub interruptions: u32,
}

impl Summary {
    fn untimed(&self) -> u64 {
        self.counts.begun.saturating_sub(self.counts.timed + self.running.len() as u64)
    }

    fn write_reason(&self, out: &mut Formatter) -> fmt::Result {
        let (function, limit) = (&self.function, humantime::format_duration(self.limit));
        let is_overdue = |call: &RunningCall| Duration::from_nanos(call.age_ns) > self.limit;
        match &self.reason {
            StopReason::Requested if self.running.iter().any(is_overdue) => {
                write!(out, "a call slower than {limit} has not returned yet")
            }
            StopReason::Requested if self.untimed() > 0 || self.interruptions > 0 => {
                write!(out, "no timed call was slower than {limit}")
            }
            StopReason::Requested => write!(out, "no call was slower than {limit}"),
            StopReason::ProcessEnded => write!(out, "the process has ended"),
            StopReason::CodeReplaced => {
                write!(
                    out,
                    "the process has called exec or unloaded {function}, so run catch again"
                )
            }
            StopReason::TooCostly(load, tail_called) => {
                write!(
                    out,
                    "removed the probes, which cost the process about {:.0}% of a core ({:.0} calls \
                     and {:.0} probe hits a second); the limit is {}%. ",
                    load.percent, load.calls_per_second, load.hits_per_second, load.limit_percent
                )?;
                if let Some(other) = tail_called {
                    write!(out, "The busiest probe was in {other}, which {function} jumps to. ")?;
                }
                write!(out, "Time a function that is called less often, or raise --max-overhead")
            }
        }
    }
}

impl Display for Summary {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        self.write_reason(out)?;
        let (function, longest) = (&self.function, ShortDuration(self.counts.longest_ns));
        match self.counts.timed {
            0 if self.counts.begun == 0 => write!(
                out,
                "\n  {function} was not called (calls that are inlined or began earlier are not seen)"
            )?,
            0 => {}
            1 => write!(out, "\n  the only timed call of {function} took {longest}")?,
            timed => write!(out, "\n  the slowest of {timed} calls of {function} took {longest}")?,
        }
        if let [oldest, others @ ..] = &self.running[..] {
            let (age, tid) = (ShortDuration(oldest.age_ns), oldest.tid);
            write!(out, "\n  a call of {function} in thread {tid} is still running after {age}")?;
            if !others.is_empty() {
                write!(out, ", as well as {} more recent", others.len())?;
            }
        }
        if self.untimed() > 0 {
            write!(
                out,
                "\n  {} of {} calls of {function} could not be timed: their end was not seen (an \
                 exception, longjmp, an exit, a suspended coroutine, or a jump to unprobed code)",
                self.untimed(),
                self.counts.begun
            )?;
        }
        if self.interruptions > 0 {
            write!(out, "\n  calls may have been missed while the probes moved to another thread")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headline(begun: u64, timed: u64, running_ms: &[u64]) -> String {
        let running = |ms| RunningCall { tid: 7, age_ns: ms * 1_000_000 };
        let summary = Summary {
            reason: StopReason::Requested,
            function: "serve".into(),
            limit: Duration::from_millis(100),
            counts: CallCounts { begun, timed, ..CallCounts::default() },
            running: running_ms.iter().copied().map(running).collect(),
            interruptions: 0,
        };
        summary.to_string().lines().next().unwrap().into()
    }

    #[test]
    fn no_call_is_said_to_be_slow_only_when_all_are_accounted_for() {
        assert_eq!(headline(3, 2, &[5]), "no call was slower than 100ms");
        assert_eq!(headline(3, 2, &[]), "no timed call was slower than 100ms");
        assert_eq!(headline(3, 2, &[2000]), "a call slower than 100ms has not returned yet");
    }
}
