//! The rounds of decoding.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use runlag_decode::{Gap, Learnt, Replay, Sink, Source};
use runlag_pmu::{Description, Harvest, Records};

use crate::judge::{Judge, Notes};
use crate::lane::{Allowance, Lane, Work};
use crate::protocol::Protocol;
use crate::world::World;
use crate::{Call, Files, Name, Patterns, Waits, thread_time};

/// In all threads together, which is about 100 MiB.
const MOST_BLOCKS: usize = 1 << 20;
/// Less trace than this is not worth another thread.
const BYTES_PER_THREAD: u64 = 128 << 10;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The functions whose calls are wanted.
    pub functions: Patterns,
    /// Calls that take fewer nanoseconds may be left out.
    pub shortest: u64,
    pub threads: usize,
}

/// What one round did.
#[derive(Debug, Default)]
pub struct Round {
    pub bytes: u64,
    /// Of those, the ones that the allowance did not cover.
    pub dropped_bytes: u64,
    pub instructions: u64,
    /// How many gaps of each kind the trace had, and the image at fault with what is wrong with it.
    pub errors: Vec<(Gap, u64, Option<String>)>,
    pub lost_records: u64,
    /// Why none of the trace could be decoded.
    pub failure: Option<String>,
    /// The CPU time of threads other than the caller's.
    pub helpers_time: Duration,
    /// Threads that have been gone for a while.
    pub departed: Vec<u32>,
}

/// The state of one session's decoding.
struct Run {
    protocol: Protocol,
    lanes: Vec<Lane>,
    replay: Replay<'static>,
    end: u64,
    clock_offset: u64,
}

/// Outlasts sessions, and with it what has been learnt of the code.
pub struct Decoding {
    world: World,
    notes: Notes,
    threads: usize,
    /// One for each thread that has been needed. The last is the caller's.
    learnt: Vec<Learnt>,
    run: Option<Run>,
}

impl Decoding {
    pub fn new(options: Options, files: Files) -> Self {
        let (Options { functions, shortest, threads }, mut world) = (options, World::new(files));
        if !functions.is_empty() {
            world.sideband.watch(shortest, move |image, entry| {
                functions.matches(&Name::new(Some(image), entry))
            });
        }
        Self { world, notes: Notes::default(), threads, learnt: Vec::new(), run: None }
    }

    pub fn files(&self) -> &Files {
        &self.world.files
    }

    /// Whether it is time for a new one with new files, to bound memory.
    pub fn is_full(&self) -> bool {
        self.world.is_full()
    }

    /// Starts on a session. `known` describes what was there before, and `window`, on perf's clock,
    /// cuts the calls that are not folded.
    pub fn begin(
        &mut self,
        description: &Description,
        known: &Records,
        window: RangeInclusive<u64>,
    ) {
        self.world.forget_tasks();
        self.learn(known);
        if description.plan.traces_kernel() {
            self.world.know_kernel();
        }
        let (protocol, clock) = Protocol::new(description);
        let source =
            |&cpu: &u32| Source { name: format!("cpu{cpu}"), cpu: Some(cpu), thread: None, clock };
        let sources: Vec<_> = description.online.iter().map(source).collect();
        self.notes
            .begin(description.online.iter().map(|cpu| (*cpu, description.cpus.contains(cpu))));
        if description.plan.timing_problem().is_some() {
            self.notes.doubt_until = u64::MAX;
        }
        let end = *window.end();
        let replay = Replay::new(&self.world.sideband, &sources, window).parked();
        let lanes = sources.into_iter().map(Lane::new).collect();
        self.run = Some(Run { protocol, lanes, replay, end, clock_offset: 0 });
    }

    /// Takes the records of a [census](runlag_pmu::Census).
    pub fn learn(&mut self, known: &Records) {
        self.world.add(known);
        self.world.settle(0);
    }

    /// Decodes a harvest with up to `allowance` of CPU time in each thread, and drops the rest.
    pub fn round(
        &mut self,
        harvest: &Harvest,
        allowance: Duration,
        waits: &Waits,
        listener: impl FnMut(&Call),
    ) -> Round {
        let Some(mut run) = self.run.take() else { return Round::default() };
        let bytes = harvest.chunks.iter().map(|chunk| chunk.bytes.len() as u64).sum();
        let mut round =
            Round { bytes, lost_records: self.world.add(&harvest.records), ..Round::default() };
        self.world.settle(harvest.sideband_until);
        if round.lost_records > 0 || harvest.is_stale {
            self.notes.doubt_until = self.notes.doubt_until.max(harvest.sideband_until);
        }
        match run.protocol.divide(harvest) {
            Ok(work) => self.decode(&mut run.lanes, work, allowance, &mut round),
            Err(failure) => (round.failure, round.dropped_bytes) = (Some(failure), bytes),
        }
        let departed = self.world.departed(harvest.until);
        let sideband = &self.world.sideband;
        if harvest.ends_in_pause {
            let learnt = self.learnt.pop().unwrap_or_default();
            self.learnt
                .push(run.lanes.iter_mut().fold(learnt, |it, lane| lane.interrupt(sideband, it)));
        }
        while self.learnt.iter().map(Learnt::blocks).sum::<usize>() > MOST_BLOCKS {
            self.learnt.sort_by_key(Learnt::blocks);
            self.learnt.pop();
        }

        run.clock_offset = harvest.clock_offset;
        let (notes, clock_offset) = (&mut self.notes, run.clock_offset);
        let mut judge = Judge { notes, sideband, waits, clock_offset, listener };
        let mut replay = run.replay.moved(sideband);
        // Trace that has a clock of its own, or none, has no place before or after the harvest.
        let is_complete = harvest.ends_in_pause || judge.notes.doubt_until == u64::MAX;
        play(
            &mut replay,
            &mut run.lanes,
            run.end.min(if is_complete { u64::MAX } else { harvest.until }),
            &mut judge,
        );
        if harvest.ends_in_pause {
            judge.notes.blind_all(harvest.until);
        }
        judge.notes.note_blind(sideband, harvest.until);
        if let Some(departed) = departed.as_ref().filter(|departed| !departed.is_empty()) {
            replay.retire(|tid| departed.contains(&tid), &mut judge);
        }
        let totals = std::mem::take(&mut replay.totals);
        round.instructions = totals.instructions;
        for (cause, (count, _)) in
            totals.losses.into_iter().filter(|(cause, _)| cause.gap.is_error())
        {
            let image = cause.image.map(|image| sideband.image(image));
            let problem =
                image.and_then(|image| Some(format!("{}: {}", image.name(), image.problem()?)));
            round.errors.push((cause.gap, count, problem));
        }
        self.run = Some(Run { replay: replay.parked(), ..run });
        if let Some(departed) = departed {
            self.world.forget(&departed, harvest.until);
            self.notes.forget(&departed);
            round.departed.extend(departed);
        }
        round
    }

    /// The session is over. The calls that are still open reach `listener` as cut ones.
    pub fn end(&mut self, waits: &Waits, listener: impl FnMut(&Call)) {
        let Some(Run { mut lanes, replay, end, clock_offset, .. }) = self.run.take() else {
            return;
        };
        let (notes, sideband) = (&mut self.notes, &self.world.sideband);
        let mut judge = Judge { notes, sideband, waits, clock_offset, listener };
        let mut replay = replay.moved(sideband);
        play(&mut replay, &mut lanes, end, &mut judge);
        replay.finish(&mut judge);
    }

    fn decode(
        &mut self,
        lanes: &mut [Lane],
        mut work: Vec<(u32, Work)>,
        time: Duration,
        round: &mut Round,
    ) {
        let mut jobs = Vec::new();
        for lane in lanes {
            if let Some(index) = work.iter().position(|(cpu, _)| lane.source.cpu == Some(*cpu)) {
                jobs.push((lane, work.swap_remove(index).1));
            }
        }
        // Jobs are taken from the end, so a quiet CPU loses nothing to a busy one.
        jobs.sort_by_key(|(_, work)| Reverse(work.bytes()));
        let threads = self.threads.min(jobs.len()).min((round.bytes / BYTES_PER_THREAD) as usize);
        let (jobs, sideband) = (Mutex::new(jobs), &self.world.sideband);
        let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let labour = |learnt: Option<Learnt>| {
            let (mut allowance, mut learnt) = (Allowance::new(time), learnt.unwrap_or_default());
            while let Some((lane, work)) = next() {
                learnt = lane.decode(sideband, learnt, work, &mut allowance);
            }
            (allowance, learnt)
        };
        let spent = std::thread::scope(|scope| {
            let own = self.learnt.pop();
            let spawn = |_| {
                let learnt = self.learnt.pop();
                std::thread::Builder::new()
                    .spawn_scoped(scope, || (labour(learnt), thread_time()))
                    .ok()
            };
            let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
            let (allowance, own) = labour(own);
            let mut spent = vec![allowance];
            for helper in helpers.into_iter().rev() {
                let ((allowance, learnt), time) =
                    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                round.helpers_time += time;
                spent.push(allowance);
                self.learnt.push(learnt);
            }
            self.learnt.push(own);
            spent
        });
        if spent.iter().any(|allowance| allowance.has_dropped) {
            round.dropped_bytes =
                round.bytes.saturating_sub(spent.iter().map(|it| it.decoded_bytes).sum());
        }
    }
}

/// Replays the lanes' batches in time order, up to and including `until`.
fn play(replay: &mut Replay, lanes: &mut [Lane], until: u64, sink: &mut impl Sink) {
    let mut waiting: BinaryHeap<_> = (0..lanes.len()).map(|lane| Reverse((0, lane))).collect();
    while let Some(Reverse((_, lane))) = waiting.pop().filter(|Reverse((time, _))| *time <= until) {
        let limit = waiting.peek().map_or(until, |Reverse((time, _))| until.min(*time));
        if let Some(next) = replay.play(lane, limit, sink) {
            waiting.push(Reverse((next, lane)));
        } else if let Some(batch) = lanes[lane].batches.pop_front() {
            replay.load(lane, batch);
            waiting.push(Reverse((0, lane)));
        }
    }
}
