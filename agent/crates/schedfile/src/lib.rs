//! Scheduler events from and to perf.data.
//!
//! [`Recording`] reads what `perf sched record` wrote, on any kernel, or a recording of chosen tasks, and
//! gives its events in time
//! order. [`EventWriter`] writes events so that perf and [`Recording`] read them.

mod copied_stacks;
mod coverage;
mod decode;
mod error;
mod formats;
mod ids;
mod infer;
mod options;
mod per_task;
mod recording;
mod scan;
mod sorter;
mod stacks;
mod tracepoints;
mod write;

pub use error::{Error, Result};
pub use options::Options;
pub use recording::Recording;
pub use sorter::{Chunker, Chunks, Sorter};
pub use stacks::{SharedStacks, Stacks};
pub use write::EventWriter;
