//! Adds to a slow call what the flight recorder knows: whom it waited for, and what it ran.

use anyhow::Result;
use runlag_incident::{Blocker, DelayDetails, Incident, IncidentKind, TaskInfo};
use runlag_sched::timeline::{Blame, Delay, Timeline};
use runlag_sched::{Event, Kind, Task};
use runlag_text::escape;
use rustc_hash::FxHashMap;

use super::analyzer::LEAD_NS;
use super::{Analyzer, Processes, functions};

impl Analyzer<'_> {
    /// Adds whom the call waited for and what it ran, and gives the events around it.
    pub fn complete(
        &self,
        incident: &mut Incident,
        processes: &mut Processes,
    ) -> Result<Vec<Event>> {
        let (task, end) = (Task::new(incident.task.tid, incident.task.pid, b""), incident.time_ns);
        anyhow::ensure!(
            incident.duration_ns <= end && end <= self.capture.now(),
            "the call is not over"
        );
        let whole = Delay { task, ready: end - incident.duration_ns, end, cpu: incident.cpu };
        let events = self.events(&whole, LEAD_NS)?;
        let (blame, cpus, cgroup) = waits_within(&whole, &events);

        let cgroup_of = |tid, recorded| match recorded {
            0 => self.capture.describe(tid).map(|task| task.cgroup),
            recorded => Some(recorded),
        };
        let path_of = |tid, recorded| {
            Some(escape(&self.capture.cgroup_path(cgroup_of(tid, recorded)?)?).into_owned())
        };
        let waits = Incident::of_delay(&whole, &blame, DelayDetails::default(), |task, id| {
            TaskInfo::new(task, path_of(task.tid, id))
        });
        incident.task.cgroup = path_of(task.tid, cgroup);
        incident.group = cgroup_of(task.tid, cgroup).and_then(|id| self.group(id));
        let known = blame.idle + blame.blockers.iter().map(|blocker| blocker.run).sum::<u64>();
        // The two sets of hooks read the clock at slightly different moments.
        let unknown_ns = incident.unknown_ns.saturating_sub(known);
        incident.unknown_ns = if unknown_ns * 200 > incident.duration_ns { unknown_ns } else { 0 };
        (incident.blockers, incident.other_blockers_ns) = (waits.blockers, waits.other_blockers_ns);
        incident.blocker_groups = waits.blocker_groups;
        incident.idle_ns = blame.idle;

        incident.blockers.insert(0, Blocker { task: incident.task.clone(), ..Blocker::default() });
        functions::add_from_samples_on(&cpus, incident, self.capture, processes);
        let own = incident.blockers.remove(0);
        if let IncidentKind::SlowCall(call) = &mut incident.kind {
            (call.stacks, call.samples) = (own.stacks, own.samples);
        }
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
            known.or_insert(runlag_sched::timeline::Blocker { run: 0, ..blocker }).run +=
                blocker.run;
        }
    }
    sum.blockers = blockers.into_values().collect();
    sum.blockers.sort_by_key(|blocker| (std::cmp::Reverse(blocker.run), blocker.task.tid));
    (sum, cpus, cgroup)
}
