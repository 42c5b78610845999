//! The parts of the agent. Each owns its settings, threads and counters, and is handed what it needs.

pub mod blame;
pub mod events;
pub mod incidents;
pub mod metrics;
pub mod pods;
pub mod reports;
pub mod tracer;
