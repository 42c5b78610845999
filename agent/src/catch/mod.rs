//! `runlag catch`: finds a function in a process, probes it, and reports its first slow call.
//!
//! The probes are always this process's own, so the kernel decides whom the user may probe. The
//! agent is only handed the finished incident.

mod code;
mod open_calls;
mod overhead;
mod probes;
mod process;
mod sleeps;
mod summary;
pub mod target;
pub mod tree;
pub mod watcher;
