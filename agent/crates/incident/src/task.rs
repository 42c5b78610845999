//! The tasks that an incident names. Names are escaped text, and what is unknown is `None`.

use runlag_host::{PodDirectory, PodNames};
use runlag_sched::Task;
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Blocker {
    #[serde(flatten)]
    pub task: TaskInfo,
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
