//! Picks incidents by what caused them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use runlag_capture::Cause;
use runlag_host::cgroup::is_within;
use runlag_incident::{Incident, SLOW_CALL, TaskInfo};
use runlag_sched::Name;
use runlag_text::{fits, unescape};
use serde::{Deserialize, Serialize};

/// An incident must match some value of each list that is not empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IncidentFilter {
    /// Main causes, from [`cause_names`](Self::cause_names).
    pub causes: Vec<String>,
    /// The main blocker's cgroup, pod or name, or a pattern of one.
    pub blockers: Vec<OsString>,
}

impl IncidentFilter {
    pub fn cause_names() -> impl Iterator<Item = &'static str> {
        Cause::ALL.map(Cause::name).into_iter().chain([SLOW_CALL])
    }

    pub fn is_empty(&self) -> bool {
        self.causes.is_empty() && self.blockers.is_empty()
    }

    pub fn picks(&self, incident: &Incident) -> bool {
        let has_cause = |name: &String| incident.cause_name() == Some(name);
        let has_blocker = |typed: &OsString| {
            incident.main_blocker().is_some_and(|it| is_meant(&it.task, typed.as_bytes()))
        };
        (self.causes.is_empty() || self.causes.iter().any(has_cause))
            && (self.blockers.is_empty() || self.blockers.iter().any(has_blocker))
    }
}

fn is_meant(task: &TaskInfo, typed: &[u8]) -> bool {
    let [cgroup, pod, comm] =
        [&task.cgroup, &task.pod, &task.comm].map(|it| it.as_deref().map(unescape));
    cgroup.is_some_and(|path| is_within(&path, typed))
        || pod.is_some_and(|pod| fits(&pod, typed))
        || comm.is_some_and(|comm| Name::new(&comm).matches(typed))
}
