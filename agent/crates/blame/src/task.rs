//! Victims and blockers: as the scheduler's events give them, and by name.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use runlag_sched::Name;
use serde::{Deserialize, Serialize};

/// Threads of one name in one cgroup are accounted together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskKey {
    /// The source's number for it; 0 for none.
    pub cgroup: u32,
    pub name: Name,
}

/// Each switch hashes several, and the derived hash of a byte array is much slower.
impl Hash for TaskKey {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u32(self.cgroup);
        hasher.write_u128(u128::from_le_bytes(*self.name.padded()));
    }
}

/// What has a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Occupant {
    Task(TaskKey),
    Idle,
    Unknown,
}

/// The tasks of one name in one cgroup. All is escaped text, and what is unknown is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Workload {
    /// The pod or unit that they are counted under, as in the metrics.
    pub cgroup: Option<Arc<str>>,
    /// `NAMESPACE/NAME`.
    pub pod: Option<Arc<str>>,
    pub comm: Option<Arc<str>>,
}

impl Workload {
    pub fn without_comm(&self) -> Self {
        Self { comm: None, ..self.clone() }
    }
}
