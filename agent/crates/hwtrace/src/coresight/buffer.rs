//! Stored trace, read a chunk at a time.
//!
//! Many units can share one framed buffer, and each has its own reader. So that they do not all
//! take the same frames apart, the latest chunks are kept, and for every chunk which ids it holds.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::frames::{Deformatter, Framing, Share, Shares};
use crate::Storage;

const CHUNK: u64 = 64 << 10;
const KEPT_CHUNKS: usize = 64;

/// The chunks that were last taken apart, of all the buffers of a recording.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<Arc<Shares>>>);

/// Trace that was captured in one go: an AUX record's, or a snapshot's buffer.
pub struct Buffer {
    storage: Arc<dyn Storage>,
    range: Range<u64>,
    /// `None` for the bare trace of one unit, as TRBE stores it.
    frames: Option<Mutex<Frames>>,
}

struct Frames {
    /// As it stands after the last of `chunks`.
    deformatter: Deformatter,
    chunks: Vec<Chunk>,
}

struct Chunk {
    start: Deformatter,
    /// One bit for each id that has bytes here.
    ids: u128,
    has_barrier: bool,
    shares: Weak<Shares>,
}

impl Buffer {
    pub fn new(storage: Arc<dyn Storage>, range: Range<u64>, framing: Option<Framing>) -> Self {
        let frames = |framing| Frames { deformatter: Deformatter::new(framing), chunks: vec![] };
        Self { storage, range, frames: framing.map(frames).map(Mutex::new) }
    }

    pub fn is_framed(&self) -> bool {
        self.frames.is_some()
    }

    /// The ids in the frames read so far, one bit each.
    pub fn ids(&self) -> u128 {
        let ids = |frames| lock::<Frames>(frames).chunks.iter().fold(0, |ids, at| ids | at.ids);
        self.frames.as_ref().map_or(0, ids)
    }

    /// One id's part of a chunk, or `None` past the end. Ask for chunks in order.
    pub(super) fn read(&self, chunk: usize, id: u8, recent: &Recent) -> io::Result<Option<Share>> {
        let start = self.range.start.saturating_add(chunk as u64 * CHUNK);
        if start >= self.range.end {
            return Ok(None);
        }
        let load = || {
            let mut bytes = vec![0; CHUNK.min(self.range.end - start) as usize];
            self.storage.read_at(start, &mut bytes).map(|()| bytes)
        };
        let Some(frames) = &self.frames else {
            return Ok(Some(Share { bytes: load()?, barriers: Vec::new() }));
        };
        let unframe = |deformatter: &mut Deformatter| {
            let mut shares = Shares::default();
            deformatter.push(&load()?, &mut shares);
            io::Result::Ok(recent.keep(Arc::new(shares)))
        };
        let Frames { deformatter, chunks } = &mut *lock(frames);
        let id = id & 0x7f;
        let shares = match chunks.get_mut(chunk) {
            Some(known) if known.ids >> id & 1 == 0 => {
                let barriers = Vec::from_iter(known.has_barrier.then_some(0));
                return Ok(Some(Share { bytes: Vec::new(), barriers }));
            }
            Some(known) => {
                let kept = known.shares.upgrade();
                let shares = kept.map_or_else(|| unframe(&mut known.start.clone()), Ok)?;
                known.shares = Arc::downgrade(&shares);
                shares
            }
            None => {
                let (start, shares) = (deformatter.clone(), unframe(deformatter)?);
                let present =
                    shares.0.iter().rev().map(|share| u128::from(!share.bytes.is_empty()));
                let ids = present.fold(0, |ids, bit| ids << 1 | bit);
                let has_barrier = !shares.0[0].barriers.is_empty();
                chunks.push(Chunk { start, ids, has_barrier, shares: Arc::downgrade(&shares) });
                shares
            }
        };
        Ok(Some(shares.0[usize::from(id)].clone()))
    }
}

impl Recent {
    fn keep(&self, shares: Arc<Shares>) -> Arc<Shares> {
        let mut recent = lock(&self.0);
        recent.truncate(KEPT_CHUNKS - 1);
        recent.push_front(shares.clone());
        shares
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
