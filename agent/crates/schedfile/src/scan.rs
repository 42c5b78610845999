//! The half of reading that runs on a thread of its own: from bytes to chunks of events.

use std::sync::mpsc::SyncSender;

use runlag_perfdata::{Error, Reader, Result, kind};

use crate::decode::Decoder;
use crate::{Chunker, Chunks};

const PIECE_CHUNKS: usize = 16;
/// Bounds a piece of a file that has few scheduler events, so that progress is seen.
const PIECE_BYTES: u64 = 8 << 20;

pub(crate) struct Scanner {
    reader: Reader<'static>,
    decoder: Decoder,
    chunker: Chunker,
    /// The latest times at the ends of the last three rounds. perf promises that no later record
    /// is older than the second. Waiting for the first lets a gap be announced before it begins.
    rounds: [Option<u64>; 3],
}

pub(crate) struct Piece {
    pub chunks: Chunks,
    pub status: Status,
    /// How reading ended, in the last piece.
    pub end: Option<Result<()>>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    /// All events up to this time have been sent.
    pub complete: Option<u64>,
    /// The recorder was in a pid namespace of its own.
    pub is_foreign: bool,
    pub lost: u64,
    pub progress: (u64, Option<u64>),
}

impl Scanner {
    pub fn new(reader: Reader<'static>, decoder: Decoder) -> Self {
        Self { reader, decoder, chunker: Chunker::default(), rounds: [None; 3] }
    }

    /// Runs until the recording ends or nobody listens.
    pub fn run(mut self, pieces: &SyncSender<Piece>) {
        loop {
            let end = self.step().map(|has_more| (!has_more).then_some(())).transpose();
            if let Some(Err(error)) = &end
                && !(matches!(error, Error::Truncated { .. }) && self.reader.lacks_only_features())
            {
                self.decoder.break_off(&mut self.chunker);
            }
            let is_last = end.is_some();
            if is_last {
                self.chunker.seal();
            }
            let is_root = self.decoder.ids.is_root;
            let status = Status {
                // Names and forks can be used only once the recorder's pid namespace is known.
                complete: if is_last { Some(u64::MAX) } else { is_root.and(self.rounds[0]) },
                is_foreign: is_root == Some(false),
                lost: self.decoder.lost[0].max(self.decoder.lost[1]),
                progress: self.reader.progress(),
            };
            if pieces.send(Piece { chunks: self.chunker.take(), status, end }).is_err() || is_last {
                return;
            }
        }
    }

    /// Reads enough to be worth waking the other thread for. False at the end of the recording.
    fn step(&mut self) -> Result<bool> {
        let Self { reader, decoder, chunker, rounds } = self;
        let (has_rounds, (start, size)) = (!reader.has_parts(), reader.progress());
        while chunker.ended() < PIECE_CHUNKS && reader.progress().0 - start < PIECE_BYTES {
            reader.visit_buffered(|record| decoder.decode(record, chunker))?;
            let Some(record) = reader.next_record()? else { return Ok(false) };
            if record.kind != kind::FINISHED_ROUND || !has_rounds {
                decoder.decode(&record, chunker)?;
                continue;
            }
            decoder.finish_round(rounds[2].unwrap_or(0));
            *rounds = [rounds[1], rounds[2], Some(chunker.seal())];
            // A pipe's next round may be long in coming.
            if size.is_none() {
                break;
            }
        }
        Ok(true)
    }
}
