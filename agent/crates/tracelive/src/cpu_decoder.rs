//! Decodes one CPU's trace, for as long as a budget lasts.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use runlag_decode::pt::{Config, Decoder};
use runlag_decode::{Batch, CodeCache, Gap, Sideband, Source, Stream, SuspendedWalker, Walker};
use runlag_pmu::Chunk;

use crate::{own_trace, thread_time};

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
    /// The process whose trace is passed over.
    ignored: Option<u32>,
}

impl CpuDecoder {
    pub fn new(source: Source, ignored: Option<u32>) -> Self {
        Self { source, walker: None, decoder: None, batches: VecDeque::new(), ignored }
    }

    fn is_ignored(&self, sideband: &Sideband, from: u64, to: u64) -> bool {
        let chosen = self.ignored.zip(self.source.cpu);
        chosen.is_some_and(|(pid, cpu)| sideband.ran_alone(pid, cpu, from..=to))
    }

    fn pass_over(&mut self, bytes: u64, walker: &mut Walker, budget: &mut RoundBudget) {
        budget.decoded_bytes += bytes;
        self.lose(Gap::Unrecorded, walker);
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
        if let Some(decoder) = &mut self.decoder {
            decoder.update(config.clone());
        }
        let is_own = |from, to| self.is_ignored(walker.sideband(), from, to);
        let own = own_trace::stretches(config, reference, &chunk.bytes, is_own);
        let (mut at, end) = (0, chunk.bytes.len());
        for stretch in own.into_iter().chain(std::iter::once(end..end)) {
            for slice in chunk.bytes[at..stretch.start].chunks(SLICE) {
                let decoder = self.decoder.get_or_insert_with(|| {
                    walker.start(&self.source);
                    Decoder::with(Cow::Owned(config.clone()), chunk.offset + at as u64, reference)
                });
                if !budget.permits_more() {
                    return false;
                }
                decoder.push(slice, walker);
                self.keep(walker, slice.len() as u64, budget);
            }
            if !stretch.is_empty() {
                self.pass_over(stretch.len() as u64, walker, budget);
            }
            at = stretch.end;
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
            // Finding a piece's times costs as much as decoding a short one.
            let times = if piece.bytes() >= SLICE as u64 { piece.times() } else { None };
            if times.is_some_and(|(from, to)| self.is_ignored(walker.sideband(), from, to)) {
                self.pass_over(piece.bytes(), walker, budget);
                continue;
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

#[cfg(test)]
mod tests {
    use runlag_decode::{Clock, Image, ImageSpan, Replay, Thread};

    use super::*;

    const OWN: Thread = Thread { pid: 5, tid: 6 };
    const OTHER: Thread = Thread { pid: 7, tid: 7 };
    const TURNS: u64 = 60;

    /// A PSB+, and then `TURNS` turns of the loop at 0x1000, and an interrupt.
    fn period(time: u64) -> Vec<u8> {
        let sync = [&[0x02, 0x82].repeat(8)[..], &[0x19], &time.to_le_bytes()[..7], &[0x02, 0x23]];
        let turns = [0xfe].repeat(TURNS as usize / 6);
        [&sync.concat()[..], &[0x99, 0x01, 0x31, 0x00, 0x10], &turns, &[0x3d, 0x00, 0x10, 0x01]]
            .concat()
    }

    fn instructions(ignored: Option<u32>) -> u64 {
        let mut sideband = Sideband::default();
        // jne .
        let image = sideband.add_image(Image::from_bytes("loop", vec![0x75, 0xfe, 0xc3]));
        sideband.map(None, 0, ImageSpan { start: 0x1000, len: 3, offset: 0, image });
        for (time, from, to) in [(2500, OTHER, OWN), (8500, OWN, OTHER)] {
            sideband.switch_out(Some(0), time, from, Some(to));
            sideband.switch_in(Some(0), time, to);
        }
        let bytes = Arc::new(Vec::from_iter((1..=10).flat_map(|it| period(1000 * it))));
        let chunks = vec![Chunk { owner: 0, offset: 0, bytes, is_truncated: false }];
        let source = Source { cpu: Some(0), clock: Clock::Kernel, ..Source::default() };
        let mut replay = Replay::new(&sideband, std::slice::from_ref(&source), 0..=u64::MAX);
        let mut decoder = CpuDecoder::new(source, ignored);
        let work = Work::Pt { config: Arc::default(), reference: 0, chunks };
        decoder.decode(&sideband, CodeCache::default(), work, &mut RoundBudget::new(Duration::MAX));
        for batch in decoder.batches {
            replay.load(0, batch);
            replay.play(0, u64::MAX, &mut ());
        }
        assert_eq!(replay.totals.errors, 0);
        replay.totals.instructions
    }

    #[test]
    fn own_trace_is_passed_over_between_the_syncs_of_a_time_slice() {
        assert_eq!(instructions(None), 10 * TURNS);
        // The periods from 3000 to 8000 hold nothing else.
        assert_eq!(instructions(Some(OWN.pid)), 5 * TURNS);
    }
}
