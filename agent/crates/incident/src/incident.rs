//! An incident: a scheduling delay or a slow call, with the tasks that had the CPU meanwhile.

use std::time::SystemTime;

use runlag_capture::{Cause, Causes};
use runlag_host::PodDirectory;
use runlag_sched::Task;
use runlag_sched::timeline::{Blame, Delay};
use serde::{Deserialize, Serialize};

use crate::{Blocker, CallDetails, TaskInfo, Waker, blockers};

const MAX_BLOCKERS: usize = 16;
const MAX_MIGRATIONS: usize = 16;

/// What `explain` prints, and the store and the history keep. The `format` module has its JSON.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Incident {
    /// Given by the store.
    pub id: Option<String>,
    /// When it ended, or was last seen going on.
    pub time: Option<SystemTime>,
    /// The same moment, on the clock of the recording.
    pub time_ns: u64,
    pub task: TaskInfo,
    /// The pod or unit that the task's cgroup is counted under.
    pub group: Option<String>,
    pub cpu: u32,
    pub duration_ns: u64,
    /// The tasks that ran while this one waited for a CPU, longest first.
    pub blockers: Vec<Blocker>,
    /// The time of the blockers that the list has no room for.
    pub other_blockers_ns: u64,
    /// All blockers, added up by cgroup and name before the list was cut. Empty if that would
    /// change nothing.
    pub blocker_groups: Vec<Blocker>,
    pub idle_ns: u64,
    /// The part of the wait that the flight recorder does not cover.
    pub unknown_ns: u64,
    pub functions_from: Option<FunctionSource>,
    pub kind: IncidentKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum IncidentKind {
    Delay(DelayDetails),
    SlowCall(CallDetails),
}

impl Default for IncidentKind {
    fn default() -> Self {
        Self::Delay(DelayDetails::default())
    }
}

/// What only a scheduling delay has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DelayDetails {
    /// The task had not run yet.
    pub is_ongoing: bool,
    /// The delay's end was not seen, so it lasted at least this long.
    pub is_end_unknown: bool,
    /// The task asked to run last: nice above 0, `SCHED_IDLE`, or `cpu.idle` at any level.
    pub is_background: bool,
    /// The main cause.
    pub cause: Option<Cause>,
    pub causes: Option<Causes>,
    /// The CPU quota that throttled the task.
    pub quota: Option<Quota>,
    pub waker: Option<Waker>,
    pub migrations: Vec<Migration>,
}

/// A limit of `runtime_ns` of CPU time in every `period_ns`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    /// The cgroup that it is set on. `None` for a `SCHED_DEADLINE` task's own.
    pub cgroup: Option<String>,
    pub runtime_ns: u64,
    pub period_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    /// Since the task became ready.
    pub after_ns: u64,
    pub from_cpu: u32,
    pub to_cpu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FunctionSource {
    HardwareTrace,
    StackSamples,
    /// No sample fell inside the delay, so these are from the moments around it.
    NearbyStackSamples,
}

impl Incident {
    /// A delay, whose waker and migrations are added to `details`.
    /// `describe` takes a task and its cgroup's number, or 0 if no event gave one.
    pub fn of_delay(
        delay: &Delay,
        blame: &Blame,
        details: DelayDetails,
        mut describe: impl FnMut(&Task, u32) -> TaskInfo,
    ) -> Self {
        let mut blockers = Vec::from_iter(blame.blockers.iter().map(|blocker| Blocker {
            task: describe(&blocker.task, blocker.cgroup),
            run_ns: blocker.run,
            ..Blocker::default()
        }));
        let mut blocker_groups = blockers::add_up(&blockers).unwrap_or_default();
        blocker_groups.truncate(MAX_BLOCKERS);
        let rest = blockers.split_off(blockers.len().min(MAX_BLOCKERS));
        let migrations = blame.moves.iter().take(MAX_MIGRATIONS).map(|moved| Migration {
            after_ns: moved.time - delay.ready,
            from_cpu: moved.from,
            to_cpu: moved.to,
        });
        Self {
            time_ns: delay.end,
            blockers,
            blocker_groups,
            task: describe(&delay.task, 0),
            cpu: delay.cpu,
            duration_ns: delay.length(),
            kind: IncidentKind::Delay(DelayDetails {
                waker: blame.waker.map(|(task, cpu)| Waker { task: describe(&task, 0), cpu }),
                migrations: migrations.collect(),
                ..details
            }),
            other_blockers_ns: rest.iter().map(|blocker| blocker.run_ns).sum(),
            idle_ns: blame.idle,
            unknown_ns: blame.unknown,
            ..Self::default()
        }
    }

    pub fn delay(&self) -> Option<&DelayDetails> {
        match &self.kind {
            IncidentKind::Delay(delay) => Some(delay),
            IncidentKind::SlowCall(_) => None,
        }
    }

    pub fn is_slow_call(&self) -> bool {
        matches!(self.kind, IncidentKind::SlowCall(_))
    }

    pub fn is_background(&self) -> bool {
        self.delay().is_some_and(|delay| delay.is_background)
    }

    /// One blocker for each cgroup and name, longest first.
    pub fn summed_blockers(&self) -> &[Blocker] {
        if self.blocker_groups.is_empty() { &self.blockers } else { &self.blocker_groups }
    }

    /// The time of the blockers that [`summed_blockers`](Self::summed_blockers) has no room for.
    pub fn unlisted_ns(&self) -> u64 {
        let sum = |list: &[Blocker]| list.iter().fold(0, |sum, it| it.run_ns.saturating_add(sum));
        let all = sum(&self.blockers).saturating_add(self.other_blockers_ns);
        all.saturating_sub(sum(self.summed_blockers()))
    }

    /// The longest blocker, unless the time mainly went to something else, such as a quota.
    pub fn main_blocker(&self) -> Option<&Blocker> {
        let is_behind_tasks = match &self.kind {
            IncidentKind::Delay(delay) => matches!(
                delay.cause,
                None | Some(Cause::OwnCgroup | Cause::OtherCgroup | Cause::KernelThread)
            ),
            IncidentKind::SlowCall(call) => call.waiting_ns >= self.duration_ns / 2,
        };
        self.summed_blockers().first().filter(|_| is_behind_tasks)
    }

    /// Names the pods that have no name yet.
    pub fn name_pods(&mut self, directory: &PodDirectory) {
        self.task.name_pod(directory);
        for blocker in self.blockers.iter_mut().chain(&mut self.blocker_groups) {
            blocker.task.name_pod(directory);
        }
        if let IncidentKind::Delay(DelayDetails { waker: Some(waker), .. }) = &mut self.kind {
            waker.task.name_pod(directory);
        }
    }

    /// Keeps only what the history has room for.
    pub fn shortened(mut self) -> Self {
        let rest = self.blockers.split_off(self.blockers.len().min(3));
        self.other_blockers_ns += rest.iter().map(|blocker| blocker.run_ns).sum::<u64>();
        self.blocker_groups.truncate(3);
        for blocker in self.blockers.iter_mut().chain(&mut self.blocker_groups) {
            blocker.tids.clear();
            blocker.functions.truncate(4);
            blocker.stacks.truncate(1);
            blocker.drop_unused_locations();
        }
        self.blockers.shrink_to_fit();
        self.blocker_groups.shrink_to_fit();
        self
    }
}

#[cfg(test)]
mod tests {
    use runlag_sched::timeline;

    use super::*;

    /// Each part is a name, a cgroup, a number of tasks, and the milliseconds that each ran.
    fn behind(parts: &[(&str, u32, u32, u64)]) -> Incident {
        let mut blame = Blame::default();
        for &(name, cgroup, tasks, ms) in parts {
            for _ in 0..tasks {
                let task = Task::new(100 + blame.blockers.len() as u32, None, name.as_bytes());
                blame.blockers.push(timeline::Blocker { task, cgroup, run: ms * 1_000_000 });
            }
        }
        let end = blame.blockers.iter().map(|it| it.run).sum();
        let delay = Delay { task: Task::new(1, None, b"api"), ready: 0, end, cpu: 0 };
        Incident::of_delay(&delay, &blame, DelayDetails::default(), |task, cgroup| {
            TaskInfo::new(task, Some(format!("/{cgroup}")))
        })
    }

    #[test]
    fn many_short_tasks_outweigh_one_long_one_and_stay_so_in_the_history() {
        let incident = behind(&[("make", 1, 1, 10), ("cc1", 2, 1, 2), ("cc1", 1, 88, 1)]);
        assert_eq!((incident.blockers.len(), incident.other_blockers_ns), (16, 74_000_000));
        let stored = serde_json::to_string(&incident.clone().shortened()).unwrap();
        for incident in [incident, serde_json::from_str(&stored).unwrap()] {
            let text = incident.to_string();
            assert!(
                text.starts_with("api[1] in /0 waited 100.0 ms for cc1 ×88 in /1 (88%)."),
                "{text}"
            );
            assert!(text.contains("cc1[101] in /2") && !text.contains("other tasks"), "{text}");
            assert!(incident.listing().ends_with("cc1 ×88 in /1"));
        }
    }

    #[test]
    fn what_the_list_has_no_room_for_is_still_counted() {
        let parts = Vec::from_iter((1..=20).map(|cgroup| ("job", cgroup, 2, 1)));
        assert!(behind(&parts).to_string().ends_with("20%    8.0 ms  other tasks\n"));
    }
}
