//! What `timehist`, `latency` and `record` share.

pub mod file;
pub mod flight;
pub mod input;
pub mod output;
pub mod progress;
pub mod stacks;
