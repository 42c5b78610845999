//! Makes a delay's incident from the flight recorder's events.

use std::time::Duration;

use anyhow::Result;
use runlag_capture::{Capture, Cause, Causes, NotableDelay, Quota};
use runlag_host::CgroupLevel;
use runlag_incident::attribution::Relation;
use runlag_incident::{DelayDetails, Incident, TaskInfo, attribution};
use runlag_sched::timeline::{Blame, Blocker, Delay, Timeline};
use runlag_sched::{Event, Task};
use runlag_text::escape;

use crate::services::events::EventConverter;

/// How much of the time before a delay an incident's recording shows.
pub const LEAD_NS: u64 = 20_000_000;
/// Past this, only the events of the CPU that ended the delay are taken, and the task's own.
const MAX_EVENTS: usize = 20_000;
const PATIENCE: Duration = Duration::from_secs(25);

pub struct Analyzer<'a> {
    pub capture: &'a Capture,
    pub level: CgroupLevel,
}

/// What made a delay as long as it was.
pub enum Measured {
    All(Causes),
    /// The flight recorder keeps only some. The others follow from the blockers.
    Recorded(Causes),
}

pub struct ObservedDelay {
    pub delay: Delay,
    pub cgroup: u32,
    pub causes: Measured,
    pub is_ongoing: bool,
    /// The task asked to run last.
    pub is_background: bool,
    /// What throttled it, if a notice said.
    pub quota: Option<Quota>,
}

impl From<&NotableDelay> for ObservedDelay {
    fn from(notable: &NotableDelay) -> Self {
        let NotableDelay { time, cpu, task, cgroup, causes, is_ongoing, is_background, quota } =
            *notable;
        let task = Task::new(task.tid, Some(task.pid), &task.comm);
        let delay = Delay { task, ready: time.saturating_sub(causes.total()), end: time, cpu };
        Self { delay, cgroup, causes: Measured::All(causes), is_ongoing, is_background, quota }
    }
}

impl Analyzer<'_> {
    pub fn group(&self, cgroup: u32) -> Option<String> {
        self.capture.cgroup_path(cgroup).map(|path| self.level.group(&path))
    }

    /// The events from `lead` before a delay until its end, or as many as the rings still hold.
    pub fn events(&self, delay: &Delay, lead: u64) -> Result<Vec<Event>> {
        use runlag_capture::Event::{Migration, Switch};
        let start = delay.ready.saturating_sub(lead);
        let (mut stream, mut records) = (self.capture.stream(start), Vec::new());
        let mut is_narrow = false;
        let is_close = |record: &runlag_capture::Event| match record {
            Switch(switch) => switch.cpu == delay.cpu,
            Migration(migration) => migration.task.tid == delay.task.tid,
            _ => true,
        };
        stream.read_until(self.capture, delay.end, PATIENCE, |record| {
            if !is_narrow || is_close(&record) {
                records.push(record);
            }
            if records.len() > MAX_EVENTS && !is_narrow {
                is_narrow = true;
                records.retain(is_close);
            }
        });
        let (mut converter, mut events, mut part) =
            (EventConverter::new(start), Vec::new(), Vec::new());
        converter.add(&records)?;
        converter.finish()?;
        while converter.take(u64::MAX, &mut part)? {
            events.append(&mut part);
        }
        Ok(events)
    }

    /// Who had the CPU during a delay.
    fn blame(&self, delay: &Delay, events: &[Event]) -> Blame {
        let mut timeline = Timeline::default();
        let cpus = 0..self.capture.recorded_cpus();
        cpus.for_each(|cpu| timeline.lose(cpu, delay.end));
        events.iter().for_each(|event| _ = timeline.observe(event));
        let blame = timeline.blame(delay);
        // A busy task's CPU may have had no event at all.
        let quiet = blame.moves.iter().map(|moved| moved.from).chain([delay.cpu]);
        let mut has_learnt = false;
        for cpu in quiet.filter(|_| blame.unknown > 0).collect::<Vec<_>>() {
            if let Some(tid) = self.capture.ran_throughout(cpu, delay.ready..=delay.end) {
                timeline.lose(cpu, 0);
                timeline.assume_running(cpu, &self.look_up(tid));
                has_learnt = true;
            }
        }
        if has_learnt { timeline.blame(delay) } else { blame }
    }

    /// With no events, the incident has the causes but no blockers.
    pub fn incident(&self, observed: &ObservedDelay, events: &[Event]) -> Incident {
        let (delay, blame) = (&observed.delay, self.blame(&observed.delay, events));

        let cgroup_of = |task: &Task, recorded| match recorded {
            _ if task.tid == delay.task.tid => Some(observed.cgroup),
            0 => self.capture.describe(task.tid).map(|task| task.cgroup),
            recorded => Some(recorded),
        };
        let group = self.group(observed.cgroup);
        let relation = |blocker: &Blocker| {
            if self.capture.describe(blocker.task.tid).is_some_and(|task| task.is_kernel) {
                Relation::KernelThread
            } else if cgroup_of(&blocker.task, blocker.cgroup).and_then(|id| self.group(id))
                == group
            {
                Relation::SameGroup
            } else {
                Relation::OtherGroup
            }
        };
        let causes = match observed.causes {
            Measured::All(causes) => Some(causes),
            Measured::Recorded(recorded) => {
                attribution::split(delay.length(), recorded, &blame, relation)
            }
        };
        let was_throttled = causes.is_some_and(|causes| causes[Cause::Throttled] > 0);
        let details = DelayDetails {
            is_ongoing: observed.is_ongoing,
            is_background: observed.is_background,
            cause: causes.as_ref().and_then(attribution::main_cause),
            causes,
            quota: if was_throttled { self.quota(observed) } else { None },
            ..DelayDetails::default()
        };
        let incident = Incident::of_delay(delay, &blame, details, |task, recorded| {
            let path = cgroup_of(task, recorded).and_then(|id| self.capture.cgroup_path(id));
            let task = if task.name.is_empty() { &self.look_up(task.tid) } else { task };
            TaskInfo::new(task, path.map(|path| escape(&path).into_owned()))
        });
        Incident { group, time: Some(self.capture.wall_clock(delay.end)), ..incident }
    }

    fn quota(&self, observed: &ObservedDelay) -> Option<runlag_incident::Quota> {
        let Quota { cgroup, runtime_ns, period_ns } = match observed.causes {
            Measured::All(_) => observed.quota?,
            Measured::Recorded(_) => {
                self.capture.quota_near(observed.cgroup, observed.delay.end)?
            }
        };
        let cgroup = match cgroup {
            Some(id) => Some(escape(&self.capture.cgroup_path(id)?).into_owned()),
            None => None,
        };
        Some(runlag_incident::Quota { cgroup, runtime_ns, period_ns })
    }

    fn look_up(&self, tid: u32) -> Task {
        match self.capture.task(tid) {
            Some(task) => Task::new(tid, Some(task.pid), &task.comm),
            None => Task { tid, ..Task::default() },
        }
    }
}
