//! Decodes one CPU's trace, for as long as a budget lasts.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use runlag_decode::pt::{Config, Decoder};
use runlag_decode::{Batch, CodeCache, Gap, Sideband, Source, Stream, SuspendedWalker, Walker};
use runlag_pmu::Chunk;

use crate::thread_time;

/// The budget is looked at after so many bytes.
const SLICE: usize = 64 << 10;
/// What one thread may pile up for the replay in a round.
const MAX_BATCH_BYTES: usize = 64 << 20;

pub(crate) enum Work {
    /// PT carries on from one round to the next, in mid-packet if need be.
    Pt { config: Arc<Config>, reference: u64, chunks: Vec<Chunk> },
    /// CoreSight starts afresh with each AUX record.
    Pieces(Box<dyn Stream>),
}

impl Work {
    /// 0 where that is not known beforehand.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Pt { chunks, .. } => chunks.iter().map(|chunk| chunk.bytes.len()).sum(),
            Self::Pieces(_) => 0,
        }
    }
}

/// What one thread may still spend in this round.
pub(crate) struct RoundBudget {
    until: Duration,
    batch_bytes: usize,
    pub decoded_bytes: u64,
    pub has_dropped: bool,
}

impl RoundBudget {
    pub fn new(time: Duration) -> Self {
        Self {
            until: thread_time().saturating_add(time),
            batch_bytes: 0,
            decoded_bytes: 0,
            has_dropped: false,
        }
    }

    fn permits_more(&mut self) -> bool {
        self.has_dropped |= self.batch_bytes > MAX_BATCH_BYTES || thread_time() > self.until;
        !self.has_dropped
    }
}

pub(crate) struct CpuDecoder {
    pub source: Source,
    walker: Option<SuspendedWalker>,
    /// `None` where the walker has no flow to carry on with.
    decoder: Option<Decoder<'static>>,
    pub batches: VecDeque<Batch>,
}

impl CpuDecoder {
    pub fn new(source: Source) -> Self {
        Self { source, walker: None, decoder: None, batches: VecDeque::new() }
    }

    fn with_walker(
        &mut self,
        sideband: &Sideband,
        cache: CodeCache,
        act: impl FnOnce(&mut Self, &mut Walker),
    ) -> CodeCache {
        let mut walker = Walker::with_cache(sideband, cache);
        if let Some(suspended) = self.walker.take() {
            suspended.resume(&mut walker, &self.source);
        }
        act(self, &mut walker);
        let (suspended, cache) = walker.suspend();
        self.walker = Some(suspended);
        cache
    }

    pub fn decode(
        &mut self,
        sideband: &Sideband,
        cache: CodeCache,
        work: Work,
        budget: &mut RoundBudget,
    ) -> CodeCache {
        self.with_walker(sideband, cache, |decoder, walker| {
            let is_done = match work {
                Work::Pt { config, reference, chunks } => chunks
                    .iter()
                    .all(|chunk| decoder.decode_chunk(&config, reference, chunk, walker, budget)),
                Work::Pieces(stream) => decoder.decode_pieces(stream, walker, budget),
            };
            if !is_done {
                decoder.lose(Gap::Unrecorded, walker);
            }
        })
    }

    /// The trace does not carry on from here.
    pub fn interrupt(&mut self, sideband: &Sideband, cache: CodeCache) -> CodeCache {
        if self.walker.is_none() {
            return cache;
        }
        self.with_walker(sideband, cache, |decoder, walker| decoder.lose(Gap::Unrecorded, walker))
    }

    fn decode_chunk(
        &mut self,
        config: &Config,
        reference: u64,
        chunk: &Chunk,
        walker: &mut Walker,
        budget: &mut RoundBudget,
    ) -> bool {
        for slice in chunk.bytes.chunks(SLICE) {
            let decoder = self.decoder.get_or_insert_with(|| {
                walker.start(&self.source);
                Decoder::with(Cow::Owned(config.clone()), chunk.offset, reference)
            });
            if !budget.permits_more() {
                return false;
            }
            decoder.push(slice, walker);
            self.keep(walker, slice.len() as u64, budget);
        }
        if chunk.is_truncated {
            self.lose(Gap::Lost, walker);
        }
        true
    }

    fn decode_pieces(
        &mut self,
        mut stream: Box<dyn Stream>,
        walker: &mut Walker,
        budget: &mut RoundBudget,
    ) -> bool {
        while let Ok(Some(piece)) = stream.next_piece(SLICE) {
            if !budget.permits_more() {
                return false;
            }
            walker.start(&self.source);
            piece.decode(walker);
            self.keep(walker, piece.bytes(), budget);
        }
        true
    }

    fn keep(&mut self, walker: &mut Walker, bytes: u64, budget: &mut RoundBudget) {
        let batch = walker.take_batch();
        budget.batch_bytes += batch.size();
        budget.decoded_bytes += bytes;
        self.batches.push_back(batch);
    }

    fn lose(&mut self, gap: Gap, walker: &mut Walker) {
        if let Some(mut decoder) = self.decoder.take() {
            decoder.finish(walker);
        }
        walker.gap(gap);
        self.batches.push_back(walker.take_batch());
    }
}
