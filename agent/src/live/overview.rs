//! What `top` cannot learn from the switches: each cgroup's causes, and who is still waiting.

use runlag_capture::{Capture, Causes};
use runlag_sched::Task;
use serde::{Deserialize, Serialize};

use crate::pods::Pods;

const LONG_WAIT_NS: u64 = 250_000_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Overview {
    pub cgroups: Vec<CgroupCauses>,
    /// Each cgroup's few longest delays that have not ended, if they are long.
    pub waiting: Vec<Waiting>,
}

#[derive(Serialize, Deserialize)]
pub struct CgroupCauses {
    pub id: u32,
    /// The pod or unit that it is counted under.
    pub group: String,
    /// The name of that pod.
    pub pod: Option<String>,
    /// Counters that start anywhere, and wrap.
    pub causes_ns: [u64; Causes::NAMES.len()],
}

#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub task: Task,
    pub cgroup: Option<Vec<u8>>,
    pub cpu: u32,
    pub delay_ns: u64,
}

impl Overview {
    pub fn of(capture: &Capture, pods: &Pods) -> Self {
        let cgroups = capture.cause_counters().into_iter();
        let cgroups = cgroups.map(|(id, group, it)| {
            let pod = pods.directory().names(&group).label();
            CgroupCauses { id, group, pod, causes_ns: it.0 }
        });
        let waiting = capture.ongoing_delays(LONG_WAIT_NS).into_iter().map(|delay| Waiting {
            task: Task::new(delay.task.tid, Some(delay.task.pid), &delay.task.comm),
            cgroup: capture.cgroup_path(delay.cgroup),
            cpu: delay.cpu,
            delay_ns: delay.causes.total(),
        });
        Self { cgroups: cgroups.collect(), waiting: waiting.collect() }
    }
}
