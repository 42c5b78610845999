//! Cuts a recorded stream into pieces at its sync points.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{fmt, io};

use super::config::Config;
use super::decoder::Decoder;
use super::describe::dump;
use super::sync::{LONGEST_PREAMBLE, find_sync, overlap, tsc_at};
use super::timer::Timer;
use crate::{Gap, Piece, Source, Storage, Stream, Walker};

/// Twice the longest period between sync points. Past it, trace is garbage and is cut anywhere.
const LONGEST_PIECE: usize = 128 << 20;

/// What lies between one buffer and the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Boundary {
    /// Nothing: the next buffer carries on.
    #[default]
    None,
    Lost,
    /// The next is a later snapshot, which may repeat some of this one.
    Snapshot,
}

/// A stretch of a stream in its [`Storage`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub position: u64,
    pub len: u64,
    /// The TSC when the buffer was saved, or 0.
    pub reference: u64,
    pub then: Boundary,
}

pub struct PtStream {
    source: Source,
    config: Arc<Config>,
    storage: Arc<dyn Storage>,
    buffers: VecDeque<Buffer>,
    /// Of all buffers together, overlaps included.
    len: u64,
    /// Read, but not yet in a piece.
    ahead: Vec<u8>,
    /// Of the first byte of `ahead`.
    offset: u64,
    reference: u64,
    /// Whether the first buffer's snapshot has been compared with the next.
    is_compared: bool,
    /// The times at which a PSB would not say which thread runs, in order.
    unclear: Vec<(u64, u64)>,
}

struct PtPiece {
    config: Arc<Config>,
    /// The piece, and then the PSB+ that the next one starts with.
    bytes: Vec<u8>,
    len: usize,
    offset: u64,
    reference: u64,
    gap: Option<Gap>,
}

impl PtStream {
    pub fn new(
        source: Source,
        config: Arc<Config>,
        storage: Arc<dyn Storage>,
        buffers: Vec<Buffer>,
    ) -> Self {
        let len = buffers.iter().fold(0, |sum, buffer| buffer.len.saturating_add(sum));
        let (buffers, ahead, unclear) = (buffers.into(), Vec::new(), Vec::new());
        Self {
            source,
            config,
            storage,
            buffers,
            len,
            ahead,
            offset: 0,
            reference: 0,
            is_compared: false,
            unclear,
        }
    }

    /// Keeps pieces from starting in the middle of a context switch.
    pub fn avoid_switches(&mut self, sideband: &crate::Sideband) {
        let cpu = self.source.cpu.filter(|_| sideband.switch_address().is_some());
        let switches = cpu.map_or(&[][..], |cpu| sideband.switches(cpu));
        let known = switches.iter().filter(|switch| switch.latest != u64::MAX);
        self.unclear = known.map(|switch| (switch.earliest, switch.latest)).collect();
    }

    /// Reads about `len` more bytes. At a boundary that breaks the stream, says what it is.
    fn read(&mut self, len: usize) -> io::Result<Option<Option<Gap>>> {
        self.drop_overlap()?;
        let Some(buffer) = self.buffers.front_mut() else { return Ok(Some(None)) };
        let (start, len) = (self.ahead.len(), buffer.len.min(len as u64));
        self.ahead.resize(start + len as usize, 0);
        self.storage.read_at(buffer.position, &mut self.ahead[start..])?;
        (buffer.position, buffer.len) = (buffer.position + len, buffer.len - len);
        self.reference = buffer.reference;
        if len > 0 {
            return Ok(None);
        }
        let boundary = buffer.then;
        self.buffers.pop_front();
        self.is_compared = false;
        Ok(match boundary {
            Boundary::Lost => Some(Some(Gap::Lost)),
            Boundary::Snapshot if !self.buffers.is_empty() => Some(Some(Gap::Unrecorded)),
            _ => None,
        })
    }

    /// Makes the first buffer end where the next starts, if the two are overlapping snapshots.
    fn drop_overlap(&mut self) -> io::Result<()> {
        let (Some(&earlier), Some(&later)) = (self.buffers.front(), self.buffers.get(1)) else {
            return Ok(());
        };
        if earlier.then != Boundary::Snapshot || std::mem::replace(&mut self.is_compared, true) {
            return Ok(());
        }
        let read = |buffer: Buffer| {
            let mut bytes = vec![0; buffer.len as usize];
            self.storage.read_at(buffer.position, &mut bytes).map(|()| bytes)
        };
        if let Some((kept, skipped)) = overlap(&read(earlier)?, &read(later)?) {
            self.buffers[0] = Buffer { len: kept as u64, then: Boundary::None, ..earlier };
            let (position, len) = (later.position + skipped as u64, later.len - skipped as u64);
            self.buffers[1] = Buffer { position, len, ..later };
        }
        Ok(())
    }

    fn is_clear(&self, at: usize) -> bool {
        let time = time_at(&self.config, self.reference, &self.ahead[at..]).unwrap_or(0);
        let begun = self.unclear.partition_point(|&(start, _)| start <= time);
        self.unclear[..begun].last().is_none_or(|&(_, end)| end < time)
    }

    fn cut(&mut self, len: usize, gap: Option<Gap>) -> Box<dyn Piece> {
        let rest = self.ahead[len..].to_vec();
        let mut bytes = std::mem::replace(&mut self.ahead, rest);
        bytes.truncate(len + LONGEST_PREAMBLE);
        let (config, offset, reference) = (self.config.clone(), self.offset, self.reference);
        self.offset += len as u64;
        Box::new(PtPiece { config, bytes, len, offset, reference, gap })
    }
}

/// The time of the PSB at the start of `bytes`.
pub fn time_at(config: &Config, reference: u64, bytes: &[u8]) -> Option<u64> {
    Some(Timer::new(config, reference).time_of(tsc_at(bytes)?))
}

impl Stream for PtStream {
    fn source(&self) -> Source {
        self.source.clone()
    }

    fn remaining(&self) -> Option<u64> {
        Some(self.len.saturating_sub(self.offset))
    }

    fn next_piece(&mut self, size: usize) -> io::Result<Option<Box<dyn Piece>>> {
        let mut searched = size.max(1);
        loop {
            let limit = self.ahead.len().saturating_sub(LONGEST_PREAMBLE);
            while searched < limit {
                match find_sync(&self.ahead[searched..]).map(|at| searched + at) {
                    Some(at) if at < limit && self.is_clear(at) => {
                        return Ok(Some(self.cut(at, None)));
                    }
                    Some(at) if at < limit => searched = at + 16,
                    _ => {
                        searched = searched.max(limit.saturating_sub(16));
                        break;
                    }
                }
            }
            if self.ahead.len() > LONGEST_PIECE {
                return Ok(Some(self.cut(self.ahead.len(), Some(Gap::BadPacket))));
            }
            if let Some(gap) = self.read(size.saturating_sub(self.ahead.len()) + (8 << 10))? {
                let is_over = gap.is_none() && self.ahead.is_empty();
                if is_over {
                    return Ok(None);
                }
                return Ok(Some(self.cut(self.ahead.len(), gap)));
            }
        }
    }
}

impl Piece for PtPiece {
    fn bytes(&self) -> u64 {
        self.len as u64
    }

    fn decode(&self, walker: &mut Walker) {
        let (own, next) = self.bytes.split_at(self.len);
        let mut decoder = Decoder::new(&self.config, self.offset, self.reference);
        decoder.push(own, walker);
        if next.is_empty() {
            decoder.finish(walker)
        } else {
            decoder.hand_over(next, walker)
        }
        if let Some(gap) = self.gap {
            walker.gap(gap);
        }
    }

    fn dump(&self, line: &mut dyn FnMut(u64, fmt::Arguments)) {
        dump(&self.bytes[..self.len], self.offset, line);
    }

    fn times(&self) -> Option<(u64, u64)> {
        let time = |at| time_at(&self.config, self.reference, &self.bytes[at..]);
        Some((time(find_sync(&self.bytes)?)?, time(self.len)?))
    }
}
