//! Questions about where delay came from, and their answers.

use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use runlag_blame::{Profile, Step};
use serde::{Deserialize, Serialize};

use crate::{Selection, Unmatched};

pub const DEFAULT_PERIOD: Duration = Duration::from_mins(15);

#[derive(Serialize, Deserialize)]
pub struct BlameQuery {
    pub since: SystemTime,
    pub until: SystemTime,
    /// The victims.
    pub selection: Selection,
    /// Only the delay that these cgroups caused in others.
    pub blockers: Vec<OsString>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct BlameAnswer {
    pub profile: Profile,
    /// Delay of the selected tasks' cgroups that may be theirs: it is not known by task name.
    pub unnamed_ns: u64,
    /// Files that were passed over, and why.
    pub warnings: Vec<String>,
    pub unmatched: Unmatched,
    /// The same delay over time, for the page.
    #[serde(skip)]
    pub steps: Vec<Step>,
}
