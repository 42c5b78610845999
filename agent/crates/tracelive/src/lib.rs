//! Decodes hardware trace as it arrives, into timed calls.
//!
//! ```text
//! Harvest ─▶ World (sideband, images) ─▶ a Lane per CPU ─▶ Replay ─▶ Judge ─▶ Call
//!                                       └ on any thread ┘            ▲ Waits
//! ```
//!
//! Each round first lets the sideband grow, then decodes every CPU's new bytes, then replays them
//! in time order up to the moment that all CPUs have reached. The rest waits for the next round.

mod decoding;
mod files;
mod histograms;
mod judge;
mod lane;
mod names;
mod protocol;
mod waits;
mod world;

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub use decoding::{Decoding, Options, Round};
pub use files::Files;
pub use histograms::{Histogram, Histograms};
pub use judge::Call;
pub use names::{Name, Patterns};
pub use waits::Waits;

/// The CPU time of the calling thread.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
