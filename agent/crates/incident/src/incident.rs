//! An incident: a scheduling delay or a slow call, with the tasks that had the CPU meanwhile.

use std::time::SystemTime;

use runlag_capture::{Cause, Causes};
use runlag_host::PodDirectory;
use runlag_sched::Task;
use runlag_sched::blame::{Blame, Delay};
use serde::{Deserialize, Serialize};

use crate::{Blocker, CallDetails, TaskInfo, Waker};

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
        let (listed, rest) = blame.blockers.split_at(blame.blockers.len().min(MAX_BLOCKERS));
        let blockers = listed.iter().map(|blocker| Blocker {
            task: describe(&blocker.task, blocker.cgroup),
            run_ns: blocker.run,
            ..Blocker::default()
        });
        let migrations = blame.moves.iter().take(MAX_MIGRATIONS).map(|moved| Migration {
            after_ns: moved.time - delay.ready,
            from_cpu: moved.from,
            to_cpu: moved.to,
        });
        Self {
            time_ns: delay.end,
            blockers: blockers.collect(),
            task: describe(&delay.task, 0),
            cpu: delay.cpu,
            duration_ns: delay.length(),
            kind: IncidentKind::Delay(DelayDetails {
                waker: blame.waker.map(|(task, cpu)| Waker { task: describe(&task, 0), cpu }),
                migrations: migrations.collect(),
                ..details
            }),
            other_blockers_ns: rest.iter().map(|blocker| blocker.run).sum(),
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

    /// Names the pods that have no name yet.
    pub fn name_pods(&mut self, directory: &PodDirectory) {
        self.task.name_pod(directory);
        for blocker in &mut self.blockers {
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
        for blocker in &mut self.blockers {
            blocker.functions.truncate(4);
            blocker.stacks.truncate(1);
        }
        self
    }
}
