//! What `timehist`, `latency` and `record` share.

pub mod input;
pub mod output;
mod progress;
