//! The long delays that this agent did not keep, so that its answers can say so.

use std::time::SystemTime;

use runlag_incident::{Incident, IncidentHeader};
use rustc_hash::FxHashMap;

const MAX_TASKS: usize = 1024;

#[derive(Default)]
pub struct Losses {
    /// Each thread's latest delay that passed the threshold and was not admitted.
    skipped: FxHashMap<u32, Incident>,
    /// The latest write to the state directory that failed, and why.
    pub failed_write: Option<(SystemTime, String)>,
}

impl Losses {
    pub fn skip(&mut self, incident: Incident) {
        self.skipped.insert(incident.task.tid, incident);
        if self.skipped.len() > MAX_TASKS
            && let Some(oldest) =
                self.skipped.values().min_by_key(|it| (!it.is_background(), it.time))
        {
            self.skipped.remove(&oldest.task.tid.clone());
        }
    }

    pub fn latest_skipped(&self, picks: impl Fn(&IncidentHeader) -> bool) -> Option<&Incident> {
        self.skipped.values().filter(|&it| picks(&it.into())).max_by_key(|it| it.time)
    }
}
