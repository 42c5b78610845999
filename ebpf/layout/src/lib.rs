//! The memory that runlag's eBPF programs share with user space, and the arithmetic on it.
//!
//! Linux 5.10 gives BPF no fence and no compare-and-swap, so every word has one writer, and
//! whatever spans several words can be validated by its reader.

#![no_std]
#![forbid(unsafe_code)]

mod calls;
mod causes;
mod config;
mod counters;
mod gap;
mod histogram;
mod interruptions;
mod notice;
mod python;
mod record;
mod sample;
mod task;

pub use calls::*;
pub use causes::*;
pub use config::*;
pub use counters::*;
pub use gap::*;
pub use histogram::*;
pub use interruptions::*;
pub use notice::*;
pub use python::*;
pub use record::*;
pub use sample::*;
pub use task::*;
