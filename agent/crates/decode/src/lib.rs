//! Hardware trace decoders that give calls, time and threads. Nothing here does I/O.
//!
//! ```text
//! Stream ─▶ Piece ─▶ protocol ─▶ Walker ─▶ Batch ─▶ Replay ─▶ Sink
//!          └────────── on any thread ──────────┘   └ in time order ┘
//! ```
//!
//! A [`Stream`] is cut at sync points into pieces that decode independently. A protocol parses a
//! piece's packets and tells a [`Walker`] what they say. The walker follows the code that the
//! [`Sideband`] maps, and notes in a [`Batch`] what it cannot settle alone. A [`Replay`] reads the
//! batches in time order, keeps each thread's call stack, and calls a [`Sink`]. [`decode`] runs
//! all of that on several threads.

mod bits;
pub mod coresight;
mod event;
mod image;
mod isa;
mod pipeline;
mod process;
mod profile;
pub mod pt;
mod replay;
mod sideband;
mod source;
mod stack;
mod stream;
mod walker;

pub use event::{Batch, Cause, Gap, PtWrite, Taken};
pub use image::{Contents, Extent, Function, Image, ImageId};
pub use isa::{Branch, BranchKind, Instruction, Isa, Mode, Range, Role, Special, scan};
pub use pipeline::{Options, Summary, decode};
pub use process::{keep_heaps, warm_up};
pub use profile::{FunctionTimes, Profile};
pub use replay::{Context, Replay, Sink, Totals};
pub use sideband::{ImageSpan, Place, Sideband, Space, Thread};
pub use source::{Clock, Source};
pub use stack::Call;
pub use stream::{Piece, Storage, Stream};
pub use walker::{Block, CodeCache, Detail, Position, SuspendedWalker, Walker};
