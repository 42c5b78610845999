//! Questions about incidents and worst delays, and their answers.

use std::time::{Duration, SystemTime};

use runlag_incident::Incident;
use serde::{Deserialize, Serialize};

use crate::{Selection, Unmatched};

/// A directory full of damaged files must not make an answer as large.
const MAX_WARNINGS: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct Query {
    pub wanted: Wanted,
    pub since: Option<Duration>,
    pub selection: Selection,
    /// Only the cgroups that are counted under this path.
    pub group: Option<String>,
    /// The inode of the pid namespace that the selection's ids are from.
    pub pid_namespace: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Wanted {
    Incidents,
    Incident(u64),
    Worst,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub incidents: Vec<Incident>,
    /// Incidents that belong in `incidents` too. They are read one at a time, to spare memory.
    pub listed: Vec<u64>,
    /// Such as files that were passed over, and why.
    pub warnings: Vec<String>,
    /// What the evidence covers, where that is less than was asked about.
    pub coverage: Vec<String>,
    pub unmatched: Unmatched,
    /// The agent's `incident-threshold`, if an agent answered.
    pub threshold_ns: Option<u64>,
}

impl Answer {
    pub fn skip(&mut self, error: impl std::fmt::Display) {
        match self.warnings.len() {
            ..MAX_WARNINGS => self.warnings.push(format!("skipped {error}")),
            MAX_WARNINGS => self.warnings.push("skipped more files, which are not listed".into()),
            _ => {}
        }
    }
}

impl Query {
    pub fn start(&self) -> SystemTime {
        let start = self.since.and_then(|since| SystemTime::now().checked_sub(since));
        start.unwrap_or(SystemTime::UNIX_EPOCH).max(SystemTime::UNIX_EPOCH)
    }
}
