//! Decodes one CPU's trace, for as long as an allowance lasts.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use runlag_decode::pt::{Config, Decoder};
use runlag_decode::{Batch, Gap, Learnt, ParkedWalker, Sideband, Source, Stream, Walker};
use runlag_pmu::Chunk;

use crate::thread_time;

/// The allowance is looked at after so many bytes.
const SLICE: usize = 64 << 10;
/// What one thread may pile up for the replay in a round.
const MOST_BATCH_BYTES: usize = 64 << 20;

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
pub(crate) struct Allowance {
    until: Duration,
    batch_bytes: usize,
    pub decoded_bytes: u64,
    pub has_dropped: bool,
}

impl Allowance {
    pub fn new(time: Duration) -> Self {
        Self {
            until: thread_time().saturating_add(time),
            batch_bytes: 0,
            decoded_bytes: 0,
            has_dropped: false,
        }
    }

    fn permits_more(&mut self) -> bool {
        self.has_dropped |= self.batch_bytes > MOST_BATCH_BYTES || thread_time() > self.until;
        !self.has_dropped
    }
}

pub(crate) struct Lane {
    pub source: Source,
    walker: Option<ParkedWalker>,
    /// `None` where the walker has no flow to carry on with.
    decoder: Option<Decoder<'static>>,
    pub batches: VecDeque<Batch>,
}

impl Lane {
    pub fn new(source: Source) -> Self {
        Self { source, walker: None, decoder: None, batches: VecDeque::new() }
    }

    fn with_walker(
        &mut self,
        sideband: &Sideband,
        learnt: Learnt,
        act: impl FnOnce(&mut Self, &mut Walker),
    ) -> Learnt {
        let mut walker = Walker::knowing(sideband, learnt);
        if let Some(parked) = self.walker.take() {
            parked.resume(&mut walker, &self.source);
        }
        act(self, &mut walker);
        let (parked, learnt) = walker.park();
        self.walker = Some(parked);
        learnt
    }

    pub fn decode(
        &mut self,
        sideband: &Sideband,
        learnt: Learnt,
        work: Work,
        allowance: &mut Allowance,
    ) -> Learnt {
        self.with_walker(sideband, learnt, |lane, walker| {
            let is_done = match work {
                Work::Pt { config, reference, chunks } => chunks
                    .iter()
                    .all(|chunk| lane.feed(&config, reference, chunk, walker, allowance)),
                Work::Pieces(stream) => lane.decode_pieces(stream, walker, allowance),
            };
            if !is_done {
                lane.lose(Gap::Unrecorded, walker);
            }
        })
    }

    /// The trace does not carry on from here.
    pub fn interrupt(&mut self, sideband: &Sideband, learnt: Learnt) -> Learnt {
        if self.walker.is_none() {
            return learnt;
        }
        self.with_walker(sideband, learnt, |lane, walker| lane.lose(Gap::Unrecorded, walker))
    }

    fn feed(
        &mut self,
        config: &Config,
        reference: u64,
        chunk: &Chunk,
        walker: &mut Walker,
        allowance: &mut Allowance,
    ) -> bool {
        for slice in chunk.bytes.chunks(SLICE) {
            let decoder = self.decoder.get_or_insert_with(|| {
                walker.start(&self.source);
                Decoder::with(Cow::Owned(config.clone()), chunk.offset, reference)
            });
            if !allowance.permits_more() {
                return false;
            }
            decoder.feed(slice, walker);
            self.keep(walker, slice.len() as u64, allowance);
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
        allowance: &mut Allowance,
    ) -> bool {
        while let Ok(Some(piece)) = stream.next_piece(SLICE) {
            if !allowance.permits_more() {
                return false;
            }
            walker.start(&self.source);
            piece.decode(walker);
            self.keep(walker, piece.bytes(), allowance);
        }
        true
    }

    fn keep(&mut self, walker: &mut Walker, bytes: u64, allowance: &mut Allowance) {
        let batch = walker.take_batch();
        allowance.batch_bytes += batch.size();
        allowance.decoded_bytes += bytes;
        self.batches.push_back(batch);
    }

    fn lose(&mut self, gap: Gap, walker: &mut Walker) {
        self.decoder.take().iter_mut().for_each(|decoder| decoder.finish(walker));
        walker.gap(gap);
        self.batches.push_back(walker.take_batch());
    }
}
