//! The rounds of decoding.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::time::Duration;

use runlag_decode::{CodeCache, Gap, Replay, Sink, Source};
use runlag_pmu::{Description, Readout, Records};

use crate::classify::{CallClassifier, ClassifierState};
use crate::cpu_decoder::{CpuDecoder, RoundBudget, Work};
use crate::host_state::HostState;
use crate::protocol::Protocol;
use crate::{Call, Files, Name, Patterns, Waits, thread_time};

/// In all threads together, which is about 100 MiB.
const MAX_BLOCKS: usize = 1 << 20;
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
    /// Of those, the ones that the budget did not cover.
    pub dropped_bytes: u64,
    pub instructions: u64,
    /// How many gaps of each kind the trace had, and the image at fault with what is wrong with it.
    pub errors: Vec<(Gap, u64, Option<String>)>,
    pub lost_records: u64,
    /// Why none of the trace could be decoded.
    pub failure: Option<String>,
    /// The CPU time of threads other than the caller's.
    pub workers_time: Duration,
    /// Threads that have been gone for a while.
    pub exited: Vec<u32>,
}

/// The state of one session's decoding.
struct Run {
    protocol: Protocol,
    decoders: Vec<CpuDecoder>,
    replay: Replay<'static>,
    end: u64,
    clock_offset: u64,
}

/// Outlasts sessions, and with it what has been cached about the code.
pub struct LiveDecoder {
    host_state: HostState,
    state: ClassifierState,
    threads: usize,
    /// One for each thread that has been needed. The last is the caller's.
    cache: Vec<CodeCache>,
    run: Option<Run>,
    ignored: Option<u32>,
}

impl LiveDecoder {
    pub fn new(options: Options, files: Files) -> Self {
        let (Options { functions, shortest, threads }, mut host_state) =
            (options, HostState::new(files));
        if !functions.is_empty() {
            host_state.sideband.watch(shortest, move |image, entry| {
                functions.matches(&Name::new(Some(image), entry))
            });
        }
        Self {
            host_state,
            state: ClassifierState::default(),
            threads,
            cache: Vec::new(),
            run: None,
            ignored: None,
        }
    }

    /// From the next session on, passes over this process's own trace, where there is much of it.
    pub fn ignore_own_trace(&mut self) {
        self.ignored = Some(std::process::id());
    }

    pub fn files(&self) -> &Files {
        &self.host_state.files
    }

    /// Whether it is time for a new one with new files, to bound memory.
    pub fn is_full(&self) -> bool {
        self.host_state.is_full()
    }

    /// Starts on a session. `known` describes what was there before, and `window`, on perf's clock,
    /// cuts the calls that are not folded.
    pub fn begin(
        &mut self,
        description: &Description,
        known: &Records,
        window: RangeInclusive<u64>,
    ) {
        self.host_state.forget_tasks();
        self.add_synthesized(known);
        if description.plan.traces_kernel() {
            self.host_state.map_kernel();
        }
        let (protocol, clock) = Protocol::new(description);
        let source =
            |&cpu: &u32| Source { name: format!("cpu{cpu}"), cpu: Some(cpu), thread: None, clock };
        let sources: Vec<_> = description.online.iter().map(source).collect();
        self.state
            .begin(description.online.iter().map(|cpu| (*cpu, description.cpus.contains(cpu))));
        if description.plan.timing_problem().is_some() {
            self.state.unreliable_until = u64::MAX;
        }
        let end = *window.end();
        let replay = Replay::new(&self.host_state.sideband, &sources, window).detach();
        let decoders =
            sources.into_iter().map(|source| CpuDecoder::new(source, self.ignored)).collect();
        self.run = Some(Run { protocol, decoders, replay, end, clock_offset: 0 });
    }

    /// Takes the records of a [synthesizer](runlag_pmu::Synthesizer).
    pub fn add_synthesized(&mut self, known: &Records) {
        self.host_state.add(known);
        self.host_state.apply_until(0);
    }

    /// Decodes a readout with up to `budget` of CPU time in each thread, and drops the rest.
    pub fn round(
        &mut self,
        readout: &Readout,
        budget: Duration,
        waits: &Waits,
        listener: impl FnMut(&Call),
    ) -> Round {
        let Some(mut run) = self.run.take() else { return Round::default() };
        let bytes = readout.chunks.iter().map(|chunk| chunk.bytes.len() as u64).sum();
        let mut round = Round {
            bytes,
            lost_records: self.host_state.add(&readout.records),
            ..Round::default()
        };
        self.host_state.apply_until(readout.sideband_until);
        if round.lost_records > 0 || readout.is_stale {
            self.state.unreliable_until = self.state.unreliable_until.max(readout.sideband_until);
        }
        self.state.unreliable_until = self.state.unreliable_until.max(readout.holes_until);
        match run.protocol.divide(readout, &self.host_state) {
            Ok(work) => self.decode(&mut run.decoders, work, budget, &mut round),
            Err(failure) => (round.failure, round.dropped_bytes) = (Some(failure), bytes),
        }
        let exited = self.host_state.exited(readout.until);
        let sideband = &self.host_state.sideband;
        if readout.ends_in_pause {
            let cache = self.cache.pop().unwrap_or_default();
            self.cache.push(
                run.decoders.iter_mut().fold(cache, |it, decoder| decoder.interrupt(sideband, it)),
            );
        }
        while self.cache.iter().map(CodeCache::blocks).sum::<usize>() > MAX_BLOCKS {
            self.cache.sort_by_key(CodeCache::blocks);
            self.cache.pop();
        }

        run.clock_offset = readout.clock_offset;
        let (state, clock_offset) = (&mut self.state, run.clock_offset);
        let mut classifier = CallClassifier { state, sideband, waits, clock_offset, listener };
        let mut replay = run.replay.attach(sideband);
        // Trace that has a clock of its own, or none, has no place before or after the readout.
        let is_complete = readout.ends_in_pause || classifier.state.unreliable_until == u64::MAX;
        play(
            &mut replay,
            &mut run.decoders,
            run.end.min(if is_complete { u64::MAX } else { readout.until }),
            &mut classifier,
        );
        if readout.ends_in_pause {
            classifier.state.mark_all_untraced(readout.until);
        }
        classifier.state.note_untraced(sideband, readout.until);
        if let Some(exited) = exited.as_ref().filter(|exited| !exited.is_empty()) {
            replay.retire(|tid| exited.contains(&tid), &mut classifier);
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
        self.run = Some(Run { replay: replay.detach(), ..run });
        if let Some(exited) = exited {
            self.host_state.forget(&exited, readout.until);
            self.state.forget(&exited);
            round.exited.extend(exited);
        }
        round
    }

    /// The session is over. The calls that are still open reach `listener` as cut ones.
    pub fn end(&mut self, waits: &Waits, listener: impl FnMut(&Call)) {
        let Some(Run { mut decoders, replay, end, clock_offset, .. }) = self.run.take() else {
            return;
        };
        let (state, sideband) = (&mut self.state, &self.host_state.sideband);
        let mut classifier = CallClassifier { state, sideband, waits, clock_offset, listener };
        let mut replay = replay.attach(sideband);
        play(&mut replay, &mut decoders, end, &mut classifier);
        replay.finish(&mut classifier);
    }

    fn decode(
        &mut self,
        decoders: &mut [CpuDecoder],
        mut work: Vec<(u32, Work)>,
        time: Duration,
        round: &mut Round,
    ) {
        let mut jobs = Vec::new();
        for decoder in decoders {
            if let Some(index) = work.iter().position(|(cpu, _)| decoder.source.cpu == Some(*cpu)) {
                jobs.push((decoder, work.swap_remove(index).1));
            }
        }
        // Jobs are taken from the end, so a quiet CPU loses nothing to a busy one.
        jobs.sort_by_key(|(_, work)| Reverse(work.bytes()));
        let threads = self.threads.min(jobs.len()).min((round.bytes / BYTES_PER_THREAD) as usize);
        let (jobs, sideband) = (Mutex::new(jobs), &self.host_state.sideband);
        let next = || runlag_sync::lock(&jobs).pop();
        let decode_jobs = |cache: Option<CodeCache>| {
            let (mut budget, mut cache) = (RoundBudget::new(time), cache.unwrap_or_default());
            while let Some((decoder, work)) = next() {
                cache = decoder.decode(sideband, cache, work, &mut budget);
            }
            (budget, cache)
        };
        let spent = std::thread::scope(|scope| {
            let own = self.cache.pop();
            let spawn = |_| {
                let cache = self.cache.pop();
                std::thread::Builder::new()
                    .spawn_scoped(scope, || (decode_jobs(cache), thread_time()))
                    .ok()
            };
            let workers: Vec<_> = (1..threads).filter_map(spawn).collect();
            let (budget, own) = decode_jobs(own);
            let mut spent = vec![budget];
            for worker in workers.into_iter().rev() {
                let ((budget, cache), time) =
                    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                round.workers_time += time;
                spent.push(budget);
                self.cache.push(cache);
            }
            self.cache.push(own);
            spent
        });
        if spent.iter().any(|budget| budget.has_dropped) {
            round.dropped_bytes =
                round.bytes.saturating_sub(spent.iter().map(|it| it.decoded_bytes).sum());
        }
    }
}

/// Replays the CPUs' batches in time order, up to and including `until`.
fn play(replay: &mut Replay, decoders: &mut [CpuDecoder], until: u64, sink: &mut impl Sink) {
    let mut waiting: BinaryHeap<_> =
        (0..decoders.len()).map(|decoder| Reverse((0, decoder))).collect();
    while let Some(Reverse((_, decoder))) =
        waiting.pop().filter(|Reverse((time, _))| *time <= until)
    {
        let limit = waiting.peek().map_or(until, |Reverse((time, _))| until.min(*time));
        if let Some(next) = replay.play(decoder, limit, sink) {
            waiting.push(Reverse((next, decoder)));
        } else if let Some(batch) = decoders[decoder].batches.pop_front() {
            replay.load(decoder, batch);
            waiting.push(Reverse((0, decoder)));
        }
    }
}
