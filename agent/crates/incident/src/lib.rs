//! Incidents, the history of each minute's worst delays, and their files in the state directory.
//!
//! Every stored format is defined in this crate.

pub mod archive;
pub mod attribution;
pub mod blame_history;
mod blockers;
mod call;
pub mod disk;
mod display;
mod eviction;
mod format;
pub mod header;
pub mod history;
mod incident;
pub mod minute;
pub mod store;
mod task;
mod unnamed;

pub use archive::DEFAULT_STATE_DIR;
pub use call::{Branch, CallDetails, Sleep, Tree};
pub use display::{LISTING_HEADER, ShortDuration, percent};
pub use format::SLOW_CALL;
pub use header::IncidentHeader;
pub use incident::{DelayDetails, FunctionSource, Incident, IncidentKind, Migration, Quota};
pub use task::{Blocker, CommonFunction, Stack, TaskInfo, Waker};

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
