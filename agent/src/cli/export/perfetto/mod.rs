//! Perfetto's native trace format, written as a stream.
//!
//! Scheduling goes in as ftrace events, from which Perfetto builds its own CPU tracks, thread
//! states and wakeup arrows. Calls and gaps go in as slices.

pub mod calls;
pub mod scheduling;
mod schema;
pub mod writer;
