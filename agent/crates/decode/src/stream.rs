//! How a protocol plugs in: as streams that are cut into independent pieces.

use std::{fmt, io};

use crate::{Source, Walker};

/// The trace of one CPU or thread.
pub trait Stream: Send {
    fn source(&self) -> Source;

    /// About how many bytes are not yet in a piece, if that is known.
    fn remaining(&self) -> Option<u64> {
        None
    }

    /// The next `size` bytes or so, cut at a sync point.
    fn next_piece(&mut self, size: usize) -> io::Result<Option<Box<dyn Piece>>>;
}

/// A part of a stream that can be decoded without the parts before it.
pub trait Piece: Send {
    fn bytes(&self) -> u64;

    /// Tells `walker`, which knows nothing of earlier pieces, what the packets say.
    fn decode(&self, walker: &mut Walker);

    /// Calls `line` with the offset and description of each packet.
    fn dump(&self, line: &mut dyn FnMut(u64, fmt::Arguments));

    /// The times of the piece's start and end, if they are known without decoding it.
    fn times(&self) -> Option<(u64, u64)> {
        None
    }
}

/// Wherever the trace is kept.
pub trait Storage: Send + Sync {
    /// Fills all of `bytes`.
    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()>;
}

impl Storage for Vec<u8> {
    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(position as usize..).unwrap_or_default(), bytes)
    }
}
