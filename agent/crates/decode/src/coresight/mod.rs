//! Arm CoreSight instruction trace: ETMv3, PTM, ETMv4 and ETE.
//!
//! ```text
//! perf, snapshot ─▶ Buffer ─▶ frames ─▶ stream ─▶ packets ─▶ etm3, etm4 ─▶ Walker
//! ```
//!
//! [`perf`] and [`snapshot`] describe a recording as streams, one for each CPU or thread. A stream
//! reads its share of some buffers, and starts afresh with each.

mod buffer;
pub mod etm3;
pub mod etm4;
mod flow;
mod frames;
mod identity;

mod opened;
mod packets;
pub mod perf;
mod piece;
pub mod snapshot;
mod stream;
mod unit;

pub use buffer::{Buffer, Recent};
pub use frames::{BytesById, Deformatter, Framing, IdBytes};
pub use identity::{Identity, ThreadIds};

pub use opened::{Opened, UnknownIds};
pub use stream::{Capture, Setup, Timebase, UnitStream};
pub use unit::{Protocol, Unit, Unsupported};
