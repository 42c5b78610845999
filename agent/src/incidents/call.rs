//! The story of a slow call: what `catch` measured, and what the flight recorder adds.
//!
//! Its [`Story::delay_ns`] is the call's whole duration, and its blockers are those of the part in
//! which the thread waited for a CPU.

use std::fmt::{self, Formatter};

use anyhow::Result;
use runlag_sched::blame::{Blame, Delay, Timeline};
use runlag_sched::{Event, Kind, Task};
use runlag_text::escape;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::inquiry::LEAD_NS;
use super::narrate::Short;
use super::story::{Blocker, Stack, Story, Waker, Who};
use super::{Inquiry, Processes, functions};

pub const CAUSE: &str = "slow_call";
const MAX_INDENTS: u32 = 40;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Call {
    pub function: String,
    pub file: String,
    pub limit_ns: u64,
    /// These four add up to the duration.
    pub on_cpu_ns: u64,
    pub waiting_ns: u64,
    pub asleep_ns: u64,
    /// Next to a switch that the kernel did not report, or all of a call that changed threads.
    pub unknown_ns: u64,
    /// Longest first.
    pub sleeps: Vec<Sleep>,
    /// Where the stack sampler met the thread on a CPU.
    pub stacks: Vec<Stack>,
    /// From hardware trace.
    pub tree: Option<Tree>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tree {
    /// Shorter calls may be left out.
    pub shortest_ns: u64,
    /// The trace covers the call without a gap.
    pub is_whole: bool,
    /// Each before its callees, and longest first.
    pub branches: Vec<Branch>,
}

/// The calls of one function that were reached by the same path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Branch {
    pub function: String,
    pub depth: u32,
    pub count: u64,
    pub duration_ns: u64,
}

/// The sleeps with one stack and one waker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sleep {
    pub asleep_ns: u64,
    pub count: u64,
    /// Innermost first.
    pub frames: Vec<String>,
    /// Either this or `interrupt` is known.
    pub waker: Option<Waker>,
    pub interrupt: Option<String>,
    pub waker_frames: Vec<String>,
}

impl Inquiry<'_> {
    /// Adds whom the call waited for and what it ran, and gives the events around it.
    pub fn complete(&self, story: &mut Story, processes: &mut Processes) -> Result<Vec<Event>> {
        let (task, end) = (Task::new(story.task.tid, story.task.pid, b""), story.time_ns);
        anyhow::ensure!(story.delay_ns <= end && end <= self.capture.now(), "the call is not over");
        let whole = Delay { task, ready: end - story.delay_ns, end, cpu: story.cpu };
        let events = self.events(&whole, LEAD_NS)?;
        let (blame, cpus, cgroup) = waits_within(&whole, &events);

        let cgroup_of = |tid, recorded| match recorded {
            0 => self.capture.describe(tid).map(|task| task.cgroup),
            recorded => Some(recorded),
        };
        let path_of = |tid, recorded| {
            Some(escape(&self.capture.cgroup_path(cgroup_of(tid, recorded)?)?).into_owned())
        };
        let waits = Story::new(&whole, &blame, |task, id| Who::new(task, path_of(task.tid, id)));
        story.task.cgroup = path_of(task.tid, cgroup);
        story.group = cgroup_of(task.tid, cgroup).and_then(|id| self.group(id));
        let known = blame.idle + blame.blockers.iter().map(|blocker| blocker.run).sum::<u64>();
        // The two sets of hooks read the clock at slightly different moments.
        story.unknown_ns = Some(story.unknown_ns.saturating_sub(known))
            .filter(|&unknown| unknown * 200 > story.delay_ns)
            .unwrap_or(0);
        (story.blockers, story.other_blockers_ns) = (waits.blockers, waits.other_blockers_ns);
        story.idle_ns = blame.idle;

        story.blockers.insert(0, Blocker { task: story.task.clone(), ..Blocker::default() });
        functions::add_from_samples_on(&cpus, story, self.capture, processes);
        let own = story.blockers.remove(0);
        story.call.iter_mut().for_each(|call| call.stacks.clone_from(&own.stacks));
        Ok(events)
    }
}

/// The blame for all of a task's delays in a span, the CPUs that it was on, and its cgroup.
fn waits_within(span: &Delay, events: &[Event]) -> (Blame, Vec<u32>, u32) {
    let (mut timeline, mut blockers) = (Timeline::default(), FxHashMap::default());
    let (mut sum, mut cpus, mut cgroup) = (Blame::default(), vec![span.cpu], 0);
    for event in events {
        if let Kind::Switch(switch) = &event.kind
            && switch.prev.tid == span.task.tid
        {
            cgroup = switch.cgroup;
            cpus.push(event.cpu);
        }
        let is_inside = |it: &Delay| it.task.tid == span.task.tid && it.ready >= span.ready;
        let Some(delay) = timeline.observe(event).filter(is_inside) else { continue };
        let blame = timeline.blame(&delay);
        sum.idle += blame.idle;
        for blocker in blame.blockers {
            let known = blockers.entry(blocker.task.tid);
            known.or_insert(runlag_sched::blame::Blocker { run: 0, ..blocker }).run += blocker.run;
        }
    }
    sum.blockers = blockers.into_values().collect();
    sum.blockers.sort_by_key(|blocker| (std::cmp::Reverse(blocker.run), blocker.task.tid));
    (sum, cpus, cgroup)
}

impl Call {
    pub(super) fn verdict(&self, story: &Story) -> String {
        let parts = [
            (self.on_cpu_ns, "on a CPU"),
            (self.waiting_ns, "waiting for one"),
            (self.asleep_ns, "asleep"),
        ];
        let mut parts = parts.map(|(time, what)| format!("{} {what}", Short(time))).join(", ");
        if self.unknown_ns > 0 {
            parts += &format!(", {} unknown", Short(self.unknown_ns));
        }
        let (who, duration) = (story.task.placed(), Short(story.delay_ns));
        format!("{who} spent {duration} in {}: {parts}.", self.function)
    }

    /// All but the blockers.
    pub(super) fn write(&self, story: &Story, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "  {:<10} {} in {}", "Function", self.function, self.file)?;
        writeln!(out, "  {:<10} {}", "Limit", Short(self.limit_ns))?;
        if let Some(Tree { shortest_ns, is_whole, branches }) = &self.tree {
            let (shortest, gaps) =
                (Short(*shortest_ns), if *is_whole { "" } else { ", with gaps" });
            writeln!(out, "\nCalls of {shortest} or more (from hardware trace{gaps}):")?;
            for Branch { function, depth, count, duration_ns } in branches {
                let indent = "  ".repeat(*depth.min(&MAX_INDENTS) as usize);
                story.write_time(out, *duration_ns, &format!("{indent}{function} ({count}x)"))?;
            }
        }
        if !self.stacks.is_empty() {
            writeln!(out, "\nOn a CPU (from stack samples):")?;
            super::narrate::write_stacks(out, &self.stacks)?;
        }
        if self.asleep_ns > 0 {
            writeln!(out, "\nAsleep:")?;
        }
        for sleep in &self.sleeps {
            let times =
                if sleep.count == 1 { "once".into() } else { format!("{} times", sleep.count) };
            let by = sleep.waker.as_ref().map(|waker| waker.task.to_string());
            let by = by.as_deref().or(sleep.interrupt.as_deref()).unwrap_or("?");
            story.write_time(out, sleep.asleep_ns, &format!("{times}, woken by {by}"))?;
            let waker_frames = if sleep.waker.is_some() { &sleep.waker_frames[..] } else { &[] };
            for (label, frames) in [("in", &sleep.frames[..]), ("waker in", waker_frames)] {
                if !frames.is_empty() {
                    writeln!(out, "{label:>16}  {}", frames.join(" < "))?;
                }
            }
        }
        match self.asleep_ns.saturating_sub(self.sleeps.iter().map(|it| it.asleep_ns).sum()) {
            0 => Ok(()),
            rest => story.write_time(out, rest, "other sleeps"),
        }
    }
}
