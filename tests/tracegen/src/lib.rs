//! Makes hardware trace without the hardware, together with the truth that it should decode to.
//!
//! 1. [`run`]: a real program runs under QEMU's user mode, and a plugin logs each block.
//! 2. [`timeline`]: its threads are scheduled on simulated CPUs, with time and interrupts.
//! 3. [`pt`] or [`coresight`] encodes that as the hardware would, into a [`recording`].
//! 4. A decoder's output is compared with the [`truth`].
//!
//! No code is shared with runlag's decoders. That the encoding is right is shown by the [`peers`],
//! which decode it to the same truth.

pub mod coresight;
pub mod harness;
pub mod peers;
pub mod pt;
pub mod recording;
pub mod run;
pub mod scenarios;
pub mod timeline;
pub mod truth;
pub mod workloads;

/// Changes whenever the generator does, and so tells when a cached recording is stale.
pub const SOURCE_HASH: &str = env!("SOURCE_HASH");
