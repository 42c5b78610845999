//! What `top` cannot learn from the switches: each cgroup's causes, and who is still waiting.

use runlag_capture::Causes;
use runlag_sched::Task;
use serde::{Deserialize, Serialize};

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
