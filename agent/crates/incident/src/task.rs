//! The tasks that an incident names. Names are escaped text, and what is unknown is `None`.

use std::collections::{BTreeMap, BTreeSet};

use runlag_host::{PodDirectory, PodNames};
use runlag_sched::Task;
use runlag_symbols::Location;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskInfo {
    pub tid: u32,
    pub pid: Option<u32>,
    pub comm: Option<String>,
    pub cgroup: Option<String>,
    /// `NAMESPACE/NAME`.
    pub pod: Option<String>,
    pub container: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waker {
    #[serde(flatten)]
    pub task: TaskInfo,
    pub cpu: u32,
}

/// A task, or all tasks of one cgroup and name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Blocker {
    /// For a group, its longest task.
    #[serde(flatten)]
    pub task: TaskInfo,
    /// How many tasks a group has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<usize>,
    /// A group's tasks, for finding their samples.
    #[serde(skip)]
    pub tids: BTreeSet<u32>,
    pub run_ns: u64,
    /// Where its time went, most first, and then their callers.
    pub functions: Vec<String>,
    pub stacks: Vec<Stack>,
    /// How many stack samples the functions rest on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub common_function: Option<CommonFunction>,
    /// Where the functions without a name are, by what stands for their names.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unnamed_functions: BTreeMap<String, Location>,
}

/// The deepest function that most of a blocker's samples share, or failing that their file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommonFunction {
    pub name: String,
    /// How many samples have it.
    pub samples: u64,
}

impl Blocker {
    pub fn includes(&self, tid: u32) -> bool {
        tid == self.task.tid || self.tids.contains(&tid)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// Of the blocker's samples or traced time, from 0 to 1.
    pub share: f64,
    /// Innermost first.
    pub frames: Vec<String>,
    /// How many of the frames are the kernel's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel_frames: Option<usize>,
}

impl TaskInfo {
    pub fn new(task: &Task, cgroup: Option<String>) -> Self {
        let comm = match task.tid {
            0 => Some("<idle>".into()),
            _ => (!task.name.is_empty()).then(|| task.name.text().into_owned()),
        };
        Self { tid: task.tid, pid: task.pid, comm, cgroup, ..Self::default() }
    }

    pub(crate) fn name_pod(&mut self, directory: &PodDirectory) {
        if let (Some(cgroup), None) = (&self.cgroup, &self.pod) {
            PodNames { pod: self.pod, container: self.container } = directory.names(cgroup);
        }
    }
}
