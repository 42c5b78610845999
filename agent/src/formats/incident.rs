//! An incident as `explain` gives it.

use std::fmt::{self, Display, Formatter};

use runlag_incident::Incident;
use serde::Serialize;

/// Without `coverage`, its JSON is also a line of `incidents --json`.
#[derive(Serialize)]
pub struct Explanation<'a> {
    #[serde(flatten)]
    pub incident: &'a Incident,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub coverage: &'a [String],
}

impl Display for Explanation<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{}", self.incident)?;
        if !self.coverage.is_empty() {
            writeln!(out, "\nWhat this answer covers:")?;
        }
        self.coverage.iter().try_for_each(|note| writeln!(out, "  - {note}"))
    }
}

pub fn no_incident(id: u64) -> String {
    format!("there is no incident {id}; `runlag incidents` lists those that are kept")
}
