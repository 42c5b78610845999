//! The account of one delay: what `explain` prints, and what the store keeps.
//!
//! Stored stories must open in every later version, so fields are only ever added, with defaults.
//! Names are escaped text, and what is unknown is `None`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use runlag_capture::Causes;
use runlag_sched::Task;
use runlag_sched::blame::{Blame, Delay};
use serde::{Deserialize, Serialize};

use crate::pods::{Directory, Names};

const MAX_BLOCKERS: usize = 16;
const MAX_MIGRATIONS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Story {
    /// Only incidents have one.
    pub id: Option<String>,
    /// When the delay ended, or was last seen going on.
    #[serde(with = "humantime_serde")]
    pub time: Option<SystemTime>,
    /// The same moment, on the clock of the recording.
    pub time_ns: u64,
    #[serde(flatten)]
    pub task: Who,
    /// The pod or unit that the task's cgroup is counted under.
    pub group: Option<String>,
    pub cpu: u32,
    pub delay_ns: u64,
    /// The task had not run yet.
    pub is_ongoing: bool,
    /// The delay's end was not seen, so it lasted at least this long.
    pub is_end_unknown: bool,
    /// The task asked to run last: nice above 0, `SCHED_IDLE`, or `cpu.idle` at any level.
    pub is_background: bool,
    pub cause: Option<String>,
    pub causes_ns: Option<BTreeMap<String, u64>>,
    /// The CPU quota that throttled the task.
    pub quota: Option<Quota>,
    pub waker: Option<Waker>,
    pub migrations: Vec<Migration>,
    /// Longest first.
    pub blockers: Vec<Blocker>,
    /// The time of the blockers that the list has no room for.
    pub other_blockers_ns: u64,
    pub idle_ns: u64,
    /// The part of the delay that the record does not cover.
    pub unknown_ns: u64,
    pub functions_from: Option<FunctionSource>,
    /// Only what `catch` kept has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Box<super::call::Call>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Who {
    pub tid: u32,
    pub pid: Option<u32>,
    pub comm: Option<String>,
    pub cgroup: Option<String>,
    /// `NAMESPACE/NAME`.
    pub pod: Option<String>,
    pub container: Option<String>,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waker {
    #[serde(flatten)]
    pub task: Who,
    pub cpu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    /// Since the task became ready.
    pub after_ns: u64,
    pub from_cpu: u32,
    pub to_cpu: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Blocker {
    #[serde(flatten)]
    pub task: Who,
    pub run_ns: u64,
    /// Where its time went, most first, and then their callers.
    pub functions: Vec<String>,
    pub stacks: Vec<Stack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// Of the blocker's samples or traced time, from 0 to 1.
    pub share: f64,
    /// Innermost first.
    pub frames: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FunctionSource {
    HardwareTrace,
    StackSamples,
    /// No sample fell inside the delay, so these are from the moments around it.
    NearbyStackSamples,
}

impl Who {
    pub fn new(task: &Task, cgroup: Option<String>) -> Self {
        let comm = match task.tid {
            0 => Some("<idle>".into()),
            _ => (!task.name.is_empty()).then(|| task.name.text().into_owned()),
        };
        Self { tid: task.tid, pid: task.pid, comm, cgroup, ..Self::default() }
    }

    fn name_pod(&mut self, directory: &Directory) {
        if let (Some(cgroup), None) = (&self.cgroup, &self.pod) {
            Names { pod: self.pod, container: self.container } = directory.names(cgroup);
        }
    }
}

impl Story {
    /// `who` takes a task and its cgroup's number, or 0 if no event gave one.
    pub fn new(delay: &Delay, blame: &Blame, mut who: impl FnMut(&Task, u32) -> Who) -> Self {
        let (listed, rest) = blame.blockers.split_at(blame.blockers.len().min(MAX_BLOCKERS));
        let blockers = listed.iter().map(|blocker| Blocker {
            task: who(&blocker.task, blocker.cgroup),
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
            task: who(&delay.task, 0),
            cpu: delay.cpu,
            delay_ns: delay.length(),
            waker: blame.waker.map(|(task, cpu)| Waker { task: who(&task, 0), cpu }),
            migrations: migrations.collect(),
            other_blockers_ns: rest.iter().map(|blocker| blocker.run).sum(),
            idle_ns: blame.idle,
            unknown_ns: blame.unknown,
            ..Self::default()
        }
    }

    pub fn set_causes(&mut self, causes: Causes) {
        let named = Causes::NAMES.into_iter().zip(causes.0);
        self.cause = named.clone().max_by_key(|&(_, time)| time).map(|(name, _)| name.into());
        self.causes_ns = Some(named.map(|(name, time)| (name.into(), time)).collect());
    }

    /// Names the pods that have no name yet.
    pub fn name_pods(&mut self, directory: &Directory) {
        let blockers = self.blockers.iter_mut().map(|blocker| &mut blocker.task);
        let waker = self.waker.iter_mut().map(|waker| &mut waker.task);
        blockers.chain(waker).chain([&mut self.task]).for_each(|who| who.name_pod(directory));
    }

    /// Keeps only what the history has room for.
    pub fn abridged(mut self) -> Self {
        let rest = self.blockers.split_off(self.blockers.len().min(3));
        self.other_blockers_ns += rest.iter().map(|blocker| blocker.run_ns).sum::<u64>();
        for blocker in &mut self.blockers {
            blocker.functions.truncate(4);
            blocker.stacks.truncate(1);
        }
        self
    }
}
