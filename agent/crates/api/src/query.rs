//! Questions about incidents and worst delays, and their answers.

use std::fmt;
use std::time::{Duration, SystemTime};

use humantime::format_rfc3339_seconds;
use runlag_capture::host;
use runlag_incident::Incident;
use serde::{Deserialize, Serialize};

use crate::{IncidentFilter, Selection, Unmatched};

/// How far back the worst delay is sought, unless the user says.
pub const DEFAULT_WORST_PERIOD: Duration = Duration::from_hours(1);
/// A directory full of damaged files must not make an answer as large.
const MAX_WARNINGS: usize = 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Query {
    pub wanted: Wanted,
    pub period: Period,
    pub selection: Selection,
    /// For [`Wanted::Incidents`].
    pub filter: IncidentFilter,
    /// Only the cgroups that are counted under this path.
    pub group: Option<String>,
    /// The inode of the pid namespace that the selection's ids are from.
    pub pid_namespace: u32,
}

impl Query {
    pub fn new(wanted: Wanted, period: Period, selection: Selection) -> Self {
        let (filter, pid_namespace) = (IncidentFilter::default(), host::pid_namespace());
        Self { wanted, period, selection, filter, group: None, pid_namespace }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Wanted {
    Incidents,
    Incident(u64),
    Worst,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub incidents: Vec<Incident>,
    /// Incidents that belong in `incidents` too. They are read one at a time, to spare memory.
    pub listed: Vec<u64>,
    /// How many more were selected, but did not pass the filter.
    pub filtered_out: usize,
    /// Such as files that were passed over, and why.
    pub warnings: Vec<String>,
    /// How much of the period the evidence covers.
    pub coverage: Vec<String>,
    pub unmatched: Unmatched,
    /// The agent's `incident-threshold`, if an agent answered.
    pub threshold_ns: Option<u64>,
}

impl Answer {
    pub fn skip(&mut self, error: impl fmt::Display) {
        warn_of_skipped(&mut self.warnings, error);
    }
}

/// Adds to an answer's warnings that a file was passed over.
pub fn warn_of_skipped(warnings: &mut Vec<String>, error: impl fmt::Display) {
    match warnings.len() {
        ..MAX_WARNINGS => warnings.push(format!("skipped {error}")),
        MAX_WARNINGS => warnings.push("skipped more files, which are not listed".into()),
        _ => {}
    }
}

/// What the agent sends a client that follows the incidents, several times a second.
#[derive(Serialize, Deserialize)]
pub struct NewIncident {
    pub incident: Option<Incident>,
    /// How many were dropped since the last reply, because the client had stopped reading.
    pub missed: u64,
}

/// A span of wall-clock time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    /// `None` for as far back as anything is kept.
    pub since: Option<SystemTime>,
    /// `None` for the moment of the answer.
    pub until: Option<SystemTime>,
}

impl Period {
    pub fn last(length: Duration) -> Self {
        Self { since: SystemTime::now().checked_sub(length), until: None }
    }

    pub fn start(&self) -> SystemTime {
        self.since.unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub fn end(&self) -> SystemTime {
        self.until.unwrap_or_else(SystemTime::now)
    }

    pub fn contains(&self, time: SystemTime) -> bool {
        time >= self.start() && self.until.is_none_or(|until| time <= until)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "from {} to ", format_rfc3339_seconds(self.start()))?;
        match self.until {
            Some(until) => format_rfc3339_seconds(until).fmt(out),
            None => out.write_str("now"),
        }
    }
}
