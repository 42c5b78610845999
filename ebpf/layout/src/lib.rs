//! The memory that runlag's eBPF programs share with user space.
//!
//! Linux 5.10 gives BPF no fence and no compare-and-swap, so every word has one writer, and
//! whatever spans several words can be validated by its reader.

#![no_std]
#![forbid(unsafe_code)]

mod config;
mod counters;
mod record;
mod task;

pub use config::*;
pub use counters::*;
pub use record::*;
pub use task::*;
