//! Decodes pieces on several threads, and replays them in time order.
//!
//! Where streams are cut does not depend on the number of threads, so neither does the output.

use runlag_sync::lock;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::{Batch, Detail, Profile, Replay, Sideband, Sink, Source, Stream, Totals, Walker};

/// For output that is many times the size of its trace.
const DETAILED_PIECE: usize = 8 << 10;
const SMALLEST_PROFILE_PIECE: usize = 32 << 10;
/// For a piece of each stream together, as the replay holds a batch of each.
const LARGEST_PROFILE_PIECES: usize = 2 << 20;
/// How much each thread may decode ahead of the replay: so many pieces, or else so much memory.
const PIECES_AHEAD: usize = 2;
const BYTES_AHEAD: usize = 2 << 20;

#[derive(Clone, Debug)]
pub struct Options {
    pub detail: Detail,
    /// Whether the sink gets a line for each packet.
    pub log: bool,
    pub threads: NonZeroUsize,
    /// The times to decode.
    pub window: Option<RangeInclusive<u64>>,
    /// The bytes in a piece, if not the size that suits the detail.
    pub piece_size: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        let (detail, threads) = (Detail::default(), NonZeroUsize::MIN);
        Self { detail, log: false, threads, window: None, piece_size: None }
    }
}

pub struct Summary {
    pub totals: Totals,
    pub profile: Profile,
}

/// A decoded piece and its size; `None` at the end of the stream.
type Outcome = io::Result<Option<(Batch, u64)>>;

/// One stream's pieces that are being decoded or are waiting for the replay.
#[derive(Default)]
struct Queue {
    slots: VecDeque<Option<Outcome>>,
    /// How many slots the replay has taken.
    taken: usize,
    /// How far the stream's decoded pieces reach in time.
    latest_time: u64,
    is_being_cut: bool,
    has_ended: bool,
}

struct WorkState {
    queues: Vec<Queue>,
    /// The slots of all queues.
    ahead: usize,
    /// The memory in those that are decoded.
    ahead_bytes: usize,
    is_closed: bool,
}

struct Shared<'a> {
    streams: Vec<Mutex<Box<dyn Stream>>>,
    sources: &'a [Source],
    state: Mutex<WorkState>,
    changed: Condvar,
    window: RangeInclusive<u64>,
    piece_size: Option<usize>,
    threads: usize,
}

fn weight(outcome: &Outcome) -> usize {
    let batch = outcome.as_ref().ok().and_then(Option::as_ref);
    size_of::<Outcome>() + batch.map_or(0, |(batch, _)| batch.size())
}

/// Decodes all of `streams` into `sink`. Only reading a stream can fail; bad trace makes gaps.
pub fn decode(
    sideband: &Sideband,
    streams: Vec<Box<dyn Stream>>,
    options: &Options,
    sink: &mut impl Sink,
) -> io::Result<Summary> {
    let sources: Vec<_> = streams.iter().map(|stream| stream.source()).collect();
    // Only the replay knows of the window, so it has to see every call.
    let is_cut = options.window.is_some() && options.detail == Detail::Profile;
    let detail = if is_cut { Detail::Calls } else { options.detail };
    let shared = Shared {
        state: Mutex::new(WorkState {
            queues: sources.iter().map(|_| Queue::default()).collect(),
            ahead: 0,
            ahead_bytes: 0,
            is_closed: false,
        }),
        streams: streams.into_iter().map(Mutex::new).collect(),
        sources: &sources,
        changed: Condvar::new(),
        window: options.window.clone().unwrap_or(0..=u64::MAX),
        piece_size: options.piece_size.or((detail != Detail::Profile).then_some(DETAILED_PIECE)),
        threads: options.threads.get(),
    };
    let new_walker = || Walker::new(sideband, detail, options.log);
    let mut replay = Replay::new(sideband, &sources, shared.window.clone());
    std::thread::scope(|scope| {
        let workers: Vec<_> = (1..options.threads.get())
            .map(|_| scope.spawn(|| shared.run_worker(new_walker)))
            .collect();
        let mut walker = new_walker();
        let guard = CloseGuard(&shared);
        let outcome = shared.replay(&mut replay, &mut walker, sink);
        drop(guard);
        replay.finish(sink);
        // The replay's own is the smaller.
        let replayed = std::mem::replace(&mut replay.profile, walker.into_profile());
        replay.profile.merge(&replayed);
        for worker in workers {
            let profile = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            replay.profile.merge(&profile);
        }
        outcome
    })?;
    Ok(Summary { totals: replay.totals, profile: replay.profile })
}

/// Lets no thread wait for one that has finished or panicked.
struct CloseGuard<'a>(&'a Shared<'a>);

impl Drop for CloseGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared<'_> {
    fn replay(
        &self,
        replay: &mut Replay,
        walker: &mut Walker,
        sink: &mut impl Sink,
    ) -> io::Result<()> {
        let mut waiting: BinaryHeap<_> =
            (0..self.sources.len()).map(|it| Reverse((0, it))).collect();
        while let Some(Reverse((time, source))) = waiting.pop() {
            if time > *self.window.end() || sink.is_done() {
                break;
            }
            // At equal times the lower stream goes first.
            let limit = waiting.peek().map_or(u64::MAX, |&Reverse((time, other))| {
                if source < other { time } else { time.saturating_sub(1) }
            });
            if let Some(next) = replay.play(source, limit.min(*self.window.end()), sink) {
                waiting.push(Reverse((next, source)));
            } else if let Some((batch, bytes)) = self.next_batch(source, walker)? {
                replay.totals.bytes += bytes;
                sink.progress(replay.totals.bytes);
                replay.load(source, batch);
                waiting.push(Reverse((replay.time(source), source)));
            }
        }
        Ok(())
    }

    /// Waits for the next batch of `source`, decoding whatever is useful meanwhile.
    fn next_batch(&self, source: usize, walker: &mut Walker) -> Outcome {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let queue = &mut state.queues[source];
            if let Some(outcome) = queue.slots.pop_front_if(|slot| slot.is_some()).flatten() {
                queue.taken += 1;
                state.ahead -= 1;
                state.ahead_bytes -= weight(&outcome);
                self.changed.notify_all();
                return outcome;
            }
            let chosen = if queue.slots.is_empty() { Some(source) } else { self.choose(&state) };
            state = match chosen {
                Some(chosen) => self.work(state, chosen, walker),
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
        Ok(None)
    }

    fn run_worker<'a>(&self, new_walker: impl Fn() -> Walker<'a>) -> Profile {
        let _guard = CloseGuard(self);
        let mut walker = None;
        let mut state = lock(&self.state);
        while !state.is_closed {
            state = match self.choose(&state) {
                Some(source) => self.work(state, source, walker.get_or_insert_with(&new_walker)),
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
        drop(state);
        walker.map(Walker::into_profile).unwrap_or_default()
    }

    /// The stream whose next piece the replay is likely to need first.
    fn choose(&self, state: &WorkState) -> Option<usize> {
        let ready =
            state.queues.iter().enumerate().filter(|(_, it)| !it.has_ended && !it.is_being_cut);
        let (source, _) = ready.min_by_key(|(_, queue)| (queue.latest_time, queue.slots.len()))?;
        let has_room = state.ahead < PIECES_AHEAD * self.threads
            || self.threads > 1 && state.ahead_bytes < BYTES_AHEAD * self.threads;
        has_room.then_some(source)
    }

    /// Long pieces put the threads in different phases of a program, so that less of its code is
    /// cached twice. Short ones at the end let them finish together.
    fn piece_size(&self, stream: &dyn Stream) -> usize {
        self.piece_size.unwrap_or_else(|| {
            let usual = 2 * SMALLEST_PROFILE_PIECE;
            let largest = (LARGEST_PROFILE_PIECES / self.sources.len().max(4)).max(usual);
            let share = stream.remaining().map_or(usual as u64, |bytes| bytes / 6);
            share.clamp(SMALLEST_PROFILE_PIECE as u64, largest as u64) as usize
        })
    }

    /// Cuts and decodes one piece, with the state unlocked meanwhile.
    fn work<'a>(
        &'a self,
        mut state: MutexGuard<'a, WorkState>,
        source: usize,
        walker: &mut Walker,
    ) -> MutexGuard<'a, WorkState> {
        state.ahead += 1;
        let queue = &mut state.queues[source];
        let number = queue.taken + queue.slots.len();
        queue.slots.push_back(None);
        queue.is_being_cut = true;
        drop(state);

        let mut stream = lock(&self.streams[source]);
        let size = self.piece_size(&**stream);
        let piece = loop {
            match stream.next_piece(size) {
                Ok(Some(it))
                    if *self.window.start() > 0
                        && it.times().is_some_and(|(_, end)| end < *self.window.start()) => {}
                piece => break piece,
            }
        };
        drop(stream);
        let mut state = lock(&self.state);
        state.queues[source].is_being_cut = false;
        state.queues[source].has_ended = !matches!(piece, Ok(Some(_)));
        drop(state);
        self.changed.notify_all();

        let outcome = piece.map(|piece| {
            let piece = piece?;
            walker.start(&self.sources[source]);
            piece.decode(walker);
            Some((walker.take_batch(), piece.bytes()))
        });
        let mut state = lock(&self.state);
        state.ahead_bytes += weight(&outcome);
        let queue = &mut state.queues[source];
        queue.latest_time = queue.latest_time.max(walker.time());
        queue.slots[number - queue.taken] = Some(outcome);
        self.changed.notify_all();
        state
    }
}
