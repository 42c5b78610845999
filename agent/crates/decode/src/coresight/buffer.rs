//! Stored trace, read a chunk at a time.
//!
//! Many units can share one framed buffer, and each has its own reader. So that they do not all
//! take the same frames apart, the latest chunks are kept, and for every chunk which ids it holds.

use runlag_sync::lock;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::frames::{BytesById, Deformatter, FrameSummary, Framing, IdBytes};
use crate::Storage;

const CHUNK: u64 = 64 << 10;
const KEPT_CHUNKS: usize = 64;

/// The chunks that were last taken apart, of all the buffers of a recording.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<Arc<BytesById>>>);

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
    summary: FrameSummary,
    by_id: Weak<BytesById>,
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
        let ids =
            |frames| lock::<Frames>(frames).chunks.iter().fold(0, |ids, at| ids | at.summary.ids);
        self.frames.as_ref().map_or(0, ids)
    }

    /// One id's part of a chunk, or `None` past the end. Ask for chunks in order.
    pub(super) fn read(
        &self,
        chunk: usize,
        id: u8,
        recent: &Recent,
    ) -> io::Result<Option<IdBytes>> {
        let start = self.range.start.saturating_add(chunk as u64 * CHUNK);
        if start >= self.range.end {
            return Ok(None);
        }
        let load = || {
            let mut bytes = vec![0; CHUNK.min(self.range.end - start) as usize];
            self.storage.read_at(start, &mut bytes).map(|()| bytes)
        };
        let Some(frames) = &self.frames else {
            return Ok(Some(IdBytes { bytes: load()?, barriers: Vec::new() }));
        };
        let Frames { deformatter, chunks } = &mut *lock(frames);
        let mut loaded = None;
        if chunk >= chunks.len() {
            let (start, mut summary) = (deformatter.clone(), FrameSummary::default());
            deformatter.push(loaded.insert(load()?), &mut summary);
            chunks.push(Chunk { start, summary, by_id: Weak::new() });
        }
        let (id, known) = (id & 0x7f, &mut chunks[chunk]);
        if known.summary.ids >> id & 1 == 0 {
            let barriers = Vec::from_iter(known.summary.has_barrier.then_some(0));
            return Ok(Some(IdBytes { bytes: Vec::new(), barriers }));
        }
        if let Some(by_id) = known.by_id.upgrade() {
            return Ok(Some(by_id.0[usize::from(id)].clone()));
        }
        let (frames, mut by_id) = (loaded.map_or_else(load, Ok)?, BytesById::default());
        by_id.0[usize::from(id)].bytes.reserve(frames.len());
        known.start.clone().push(&frames, &mut by_id);
        // Padding has the id 0.
        if known.summary.ids & !(1 << id | 1) == 0 {
            return Ok(Some(std::mem::take(&mut by_id.0[usize::from(id)])));
        }
        let share = by_id.0[usize::from(id)].clone();
        known.by_id = recent.keep(by_id);
        Ok(Some(share))
    }
}

impl Recent {
    fn keep(&self, by_id: BytesById) -> Weak<BytesById> {
        let mut recent = lock(&self.0);
        recent.truncate(KEPT_CHUNKS - 1);
        Arc::downgrade(recent.push_front_mut(Arc::new(by_id)))
    }
}
