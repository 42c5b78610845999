//! A slow call in plain words.

use std::fmt::{self, Formatter};

use crate::{Branch, CallDetails, Incident, ShortDuration, Tree};

const MAX_INDENTS: u32 = 40;

impl CallDetails {
    pub(super) fn verdict(&self, incident: &Incident) -> String {
        let parts = [
            (self.on_cpu_ns, "on a CPU"),
            (self.waiting_ns, "waiting for one"),
            (self.asleep_ns, "asleep"),
        ];
        let mut parts =
            parts.map(|(time, what)| format!("{} {what}", ShortDuration(time))).join(", ");
        if self.unknown_ns > 0 {
            parts += &format!(", {} unknown", ShortDuration(self.unknown_ns));
        }
        let (task, duration) = (incident.task.with_location(), ShortDuration(incident.duration_ns));
        format!("{task} spent {duration} in {}: {parts}.", self.function)
    }

    /// All but the blockers.
    pub(super) fn write(&self, incident: &Incident, out: &mut Formatter) -> fmt::Result {
        super::write_fact(out, "Function", format!("{} in {}", self.function, self.file))?;
        super::write_fact(out, "Limit", ShortDuration(self.limit_ns))?;
        if let Some(Tree { shortest_ns, is_whole, branches }) = &self.tree {
            let (shortest, gaps) =
                (ShortDuration(*shortest_ns), if *is_whole { "" } else { ", with gaps" });
            writeln!(out, "\nCalls of {shortest} or more (from hardware trace{gaps}):")?;
            for Branch { function, depth, count, duration_ns } in branches {
                let indent = "  ".repeat(*depth.min(&MAX_INDENTS) as usize);
                incident.write_time(
                    out,
                    *duration_ns,
                    &format!("{indent}{function} ({count}x)"),
                )?;
            }
        }
        if !self.stacks.is_empty() {
            let count = self.samples.map(|count| format!(", {count} in all")).unwrap_or_default();
            writeln!(out, "\nOn a CPU (from stack samples{count}):")?;
            super::write_stacks(out, &self.stacks)?;
        }
        if self.asleep_ns > 0 {
            writeln!(out, "\nAsleep:")?;
        }
        for sleep in &self.sleeps {
            let times =
                if sleep.count == 1 { "once".into() } else { format!("{} times", sleep.count) };
            let by = sleep.waker.as_ref().map(|waker| waker.task.to_string());
            let by = by.as_deref().or(sleep.interrupt.as_deref()).unwrap_or("?");
            incident.write_time(out, sleep.asleep_ns, &format!("{times}, woken by {by}"))?;
            let waker_frames = if sleep.waker.is_some() { &sleep.waker_frames[..] } else { &[] };
            for (label, frames) in [("in", &sleep.frames[..]), ("waker in", waker_frames)] {
                if !frames.is_empty() {
                    writeln!(out, "{label:>16}  {}", frames.join(" < "))?;
                }
            }
        }
        match self.asleep_ns.saturating_sub(self.sleeps.iter().map(|it| it.asleep_ns).sum()) {
            0 => Ok(()),
            rest => incident.write_time(out, rest, "other sleeps"),
        }
    }
}
