//! Cuts the trace of a CPU or thread into pieces that decode independently.
//!
//! Nothing carries over from one buffer to the next, or across a barrier. Within such a run, a
//! piece ends at a sync packet, and also holds a copy of what follows: see [`flow`](super::flow).

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, mem};

use super::flow::TAIL;
use super::packets::{Parser, find_sync};
use super::piece::{Start, UnitPiece};
use super::{Buffer, Identity, Protocol, Recent, Unit, etm3, etm4};
use crate::{Clock, Piece, Source, Stream, Thread};

/// What timestamps are turned into.
#[derive(Clone, Default)]
pub enum Timebase {
    #[default]
    None,
    /// They give order, and stay in the ticks of the trace's own clock.
    Relative,
    Kernel(Arc<dyn Fn(u64) -> u64 + Send + Sync>),
}

impl Timebase {
    #[inline]
    pub(super) fn convert(&self, ticks: u64) -> Option<u64> {
        match self {
            // A counter that was never started.
            _ if ticks == 0 => None,
            Self::None => None,
            Self::Relative => Some(ticks),
            Self::Kernel(convert) => Some(convert(ticks)),
        }
    }

    pub fn clock(&self) -> Clock {
        match self {
            Self::None => Clock::None,
            Self::Relative => Clock::Relative,
            Self::Kernel(_) => Clock::Kernel,
        }
    }
}

/// What holds for all of a stream.
#[derive(Clone, Default)]
pub struct Setup {
    pub identity: Identity,
    pub timebase: Timebase,
    /// Report trace that contradicts the code, but keep following it. Memory dumps need this.
    pub is_tolerant: bool,
}

/// One unit's share of a buffer.
#[derive(Clone)]
pub struct Capture {
    pub buffer: Arc<Buffer>,
    pub unit: Unit,
    /// The thread that ran, for a unit that does not say.
    pub thread: Option<Thread>,
    /// When the buffer was closed, on the sideband's clock.
    pub time: Option<u64>,
    /// Trace was lost after this.
    pub is_truncated: bool,
}

pub struct UnitStream {
    source: Source,
    setup: Arc<Setup>,
    recent: Arc<Recent>,
    captures: Box<dyn Iterator<Item = Capture> + Send>,
    /// The capture being read, and its next chunk.
    current: Option<(Capture, usize)>,
    /// Read, and not yet cut. All but the last are complete.
    run_cache: VecDeque<Run>,
    offset: u64,
}

struct Run {
    bytes: Vec<u8>,
    /// How many of them are in pieces already.
    taken: usize,
    /// No cut is possible before this offset.
    searched: usize,
    start: Start,
}

impl Run {
    fn new(start: Start) -> Self {
        Self { bytes: Vec::new(), taken: 0, searched: 0, start }
    }

    fn extend(&mut self, bytes: &[u8]) {
        self.bytes.drain(..self.taken);
        self.searched = self.searched.saturating_sub(mem::take(&mut self.taken));
        self.bytes.extend(bytes);
    }

    /// The first sync after `size` bytes that has a whole tail behind it.
    fn find_cut(&mut self, sync: &[u8], size: usize) -> Option<usize> {
        let last = self.bytes.len().checked_sub(TAIL)?;
        let from = self.searched.max(self.taken.saturating_add(size.max(1)));
        let cut = find_sync(sync, &self.bytes[..last + sync.len()], from);
        self.searched = cut.unwrap_or(last);
        cut
    }
}

impl UnitStream {
    /// The streams of one recording share `recent`.
    pub fn new(
        source: Source,
        setup: Setup,
        recent: &Arc<Recent>,
        captures: impl Iterator<Item = Capture> + Send + 'static,
    ) -> Self {
        let source = Source { clock: setup.timebase.clock(), ..source };
        let (setup, recent, captures) = (Arc::new(setup), recent.clone(), Box::new(captures));
        Self {
            source,
            setup,
            recent,
            captures,
            current: None,
            run_cache: VecDeque::new(),
            offset: 0,
        }
    }

    /// False at the end of the capture.
    fn read_more(&mut self) -> io::Result<bool> {
        let Some((Capture { buffer, unit, .. }, chunk)) = &mut self.current else {
            return Ok(false);
        };
        let Some(share) = buffer.read(*chunk, unit.trace_id, &self.recent)? else {
            return Ok(false);
        };
        *chunk += 1;
        let mut from = 0;
        for (to, is_barrier) in
            share.barriers.iter().map(|&at| (at, true)).chain([(share.bytes.len(), false)])
        {
            if let Some(run) = self.run_cache.back_mut() {
                run.extend(&share.bytes[from..to]);
            }
            if is_barrier {
                self.run_cache.push_back(Run::new(Start::Barrier));
            }
            from = to;
        }
        Ok(true)
    }
}

impl Stream for UnitStream {
    fn source(&self) -> Source {
        self.source.clone()
    }

    fn next_piece(&mut self, size: usize) -> io::Result<Option<Box<dyn Piece>>> {
        loop {
            let is_complete = self.run_cache.len() > 1;
            let (Some(run), Some((capture, _))) = (self.run_cache.front_mut(), &self.current)
            else {
                let Some(capture) = self.captures.next() else { return Ok(None) };
                self.current = Some((capture, 0));
                self.run_cache.push_back(Run::new(Start::Nothing));
                continue;
            };
            let capture = capture.clone();
            let sync = match capture.unit.protocol {
                Protocol::Etm3(_) => etm3::Parser::SYNC,
                Protocol::Etm4(_) => etm4::Parser::SYNC,
            };
            let (bytes, own, start) = if let Some(cut) = run.find_cut(sync, size) {
                let from = mem::replace(&mut run.taken, cut);
                let bytes = run.bytes[from..cut + TAIL].to_vec();
                (bytes, cut - from, mem::replace(&mut run.start, Start::Split))
            } else if !is_complete && self.read_more()? {
                continue;
            } else if let Some(Run { mut bytes, taken, start, .. }) = self.run_cache.pop_front() {
                bytes.drain(..taken);
                let own = bytes.len();
                (bytes, own, start)
            } else {
                continue;
            };
            let ends_in_loss = capture.is_truncated && self.run_cache.is_empty();
            if own > 0 || ends_in_loss {
                let (setup, offset) = (self.setup.clone(), self.offset);
                self.offset += own as u64;
                let piece = UnitPiece { setup, capture, bytes, own, offset, start, ends_in_loss };
                return Ok(Some(Box::new(piece)));
            }
        }
    }
}
