//! The half of reading that runs on a thread of its own: from bytes to chunks of events.

use std::collections::VecDeque;
use std::sync::mpsc::SyncSender;

use runlag_perfdata::{Error, Reader, Result, kind};
use runlag_sched::{Coverage, Task};

use crate::decode::Decoder;
use crate::{Chunker, Chunks};

const BATCH_EVENTS: u64 = 8192;
/// Bounds a batch of a file that has few scheduler events, so that progress is seen.
const BATCH_BYTES: u64 = 8 << 20;

/// perf promises order after one round. But a loss is reported only with its CPU's next record,
/// and must be known before the events beside it are given out. So events wait for a further
/// round, and in a file also for this many events.
const HELD_ROUNDS: usize = 2;
const HELD_EVENTS: u64 = 20_000;

pub(crate) struct Scanner {
    reader: Reader<'static>,
    decoder: Decoder,
    chunker: Chunker,
    /// The count of events and the latest time at the end of each round that is held back, and of the one
    /// before them.
    rounds: VecDeque<(u64, u64)>,
}

pub(crate) struct Batch {
    pub chunks: Chunks,
    pub status: Status,
    /// What [`Decoder::host_ids`] has gained.
    pub host_ids: Vec<(u32, Task)>,
    /// How reading ended, in the last batch.
    pub end: Option<Result<()>>,
}

#[derive(Clone, Default)]
pub(crate) struct Status {
    /// All events up to this time have been sent.
    pub complete: Option<u64>,
    /// The recorder was in a pid namespace of its own.
    pub is_in_pid_namespace: bool,
    pub coverage: Coverage,
    pub lost: u64,
    pub progress: (u64, Option<u64>),
}

impl Scanner {
    pub fn new(reader: Reader<'static>, decoder: Decoder) -> Self {
        Self { reader, decoder, chunker: Chunker::default(), rounds: VecDeque::new() }
    }

    /// Runs until the recording ends or nobody listens.
    pub fn run(mut self, batches: &SyncSender<Batch>) {
        loop {
            let end = match self.step() {
                Ok(true) => None,
                Ok(false) => Some(Ok(())),
                Err(error) => Some(Err(error)),
            };
            let is_last = end.is_some();
            if let Some(end) = &end {
                let is_whole = match end {
                    Err(Error::Truncated { .. }) => self.reader.lacks_only_features(),
                    end => end.is_ok(),
                };
                self.decoder.finish(is_whole, &mut self.chunker);
            }
            self.chunker.seal();
            let is_root = self.decoder.ids.is_root;
            let status = Status {
                // Names and forks can be used only once the recorder's pid namespace is known.
                complete: if is_last { Some(u64::MAX) } else { is_root.and(self.release()) },
                is_in_pid_namespace: is_root == Some(false),
                coverage: self.decoder.detector.coverage.clone(),
                lost: self.decoder.lost[0].max(self.decoder.lost[1]),
                progress: self.reader.progress(),
            };
            let (chunks, host_ids) =
                (self.chunker.take(), std::mem::take(&mut self.decoder.host_ids));
            if batches.send(Batch { chunks, status, host_ids, end }).is_err() || is_last {
                return;
            }
        }
    }

    /// The time up to which events need wait no longer.
    fn release(&mut self) -> Option<u64> {
        let (count, (_, size)) = (self.chunker.count(), self.reader.progress());
        let old = self.rounds.iter().take(self.rounds.len().saturating_sub(HELD_ROUNDS));
        let old = old.take_while(|(end, _)| size.is_none() || end + HELD_EVENTS <= count).count();
        self.rounds.drain(..old.checked_sub(1)?);
        self.rounds.front().map(|&(_, latest)| latest)
    }

    /// Reads enough to be worth waking the other thread for. False at the end of the recording.
    fn step(&mut self) -> Result<bool> {
        let Self { reader, decoder, chunker, rounds } = self;
        let (has_rounds, (start, size)) = (!reader.has_parts(), reader.progress());
        let enough = chunker.count() + BATCH_EVENTS;
        while chunker.count() < enough && reader.progress().0 - start < BATCH_BYTES {
            reader.visit_buffered(|record| decoder.decode(record, chunker))?;
            let Some(record) = reader.next_record()? else { return Ok(false) };
            if record.kind != kind::FINISHED_ROUND || !has_rounds {
                decoder.decode(&record, chunker)?;
                continue;
            }
            let latest = decoder.finish_round(rounds.back().map_or(0, |&(_, latest)| latest));
            if rounds.back().is_none_or(|&(count, _)| count < chunker.count()) {
                rounds.push_back((chunker.count(), latest));
            }
            // A pipe's next round may be long in coming.
            if size.is_none() && !reader.has_buffered() {
                break;
            }
        }
        Ok(true)
    }
}
