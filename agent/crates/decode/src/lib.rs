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
//! batches in time order, keeps each thread's call stack, and feeds a [`Sink`]. [`decode`] runs
//! all of that on several threads.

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
mod stack;
mod stream;
mod walker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use event::{Batch, Gap, Range, Taken};
pub use image::{Contents, Extent, Function, Image, ImageId};
pub use isa::{Branch, BranchKind, Instruction, Isa, Mode, Role, scan};
pub use pipeline::{Options, Summary, decode};
pub use process::{keep_heaps, warm_up};
pub use profile::{FunctionTimes, Profile};
pub use replay::{Context, Replay, Sink, Totals};
pub use sideband::{Mapping, Place, Sideband, Space, Thread};
pub use stack::Call;
pub use stream::{Clock, Piece, Source, Storage, Stream};
pub use walker::{Block, Cause, Detail, Learnt, ParkedWalker, Position, Walker};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
