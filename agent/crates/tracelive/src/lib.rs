//! Decodes hardware trace as it arrives, into timed calls.
//!
//! ```text
//! Readout ─▶ HostState ─▶ a CpuDecoder per CPU ─▶ Replay ─▶ CallClassifier ─▶ Call
//!                         └── on any thread ──┘                   ▲ Waits
//! ```
//!
//! Each round first lets the sideband grow, then decodes every CPU's new bytes, then replays them
//! in time order up to the moment that all CPUs have reached. The rest waits for the next round.

mod classify;
mod cpu_decoder;
mod cpu_time;
mod decoding;
mod files;
mod histograms;
mod host_state;
mod memory;
mod names;
mod own_trace;
mod protocol;
mod waits;

pub use classify::Call;
pub use cpu_time::thread_time;
pub use decoding::{LiveDecoder, Options, Round};
pub use files::Files;
pub use histograms::{Histogram, Histograms};
pub use names::{Name, Patterns};
pub use waits::Waits;
