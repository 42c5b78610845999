//! Turns batches, taken in time order, into calls on each thread's stack.

mod live;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use crate::event::Event;
use crate::stack::{Observer, ThreadStack};
use crate::{
    Batch, Call, Cause, Clock, Gap, Profile, PtWrite, Range, Sideband, Source, Space, Taken, Thread,
};

/// Where and when something happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// The index of the stream.
    pub source: usize,
    pub thread: Option<Thread>,
    pub space: Space,
    /// 0 until the stream has given a time.
    pub time: u64,
}

/// Receives the decoded trace in time order, in as much [`Detail`](crate::Detail) as was asked for.
pub trait Sink {
    fn range(&mut self, _: &Context, _: &Range) {}
    fn branch(&mut self, _: &Context, _: &Taken) {}
    /// An address that a quick decode came across.
    fn sample(&mut self, _: &Context, _address: u64) {}
    fn ptwrite(&mut self, _: &Context, _: &PtWrite) {}
    /// Only the function, depth and start of the call are known yet.
    fn enter(&mut self, _: &Context, _: &Call) {}
    fn exit(&mut self, _: &Context, _: &Call) {}
    /// A call of a [watched](Sideband::watch) function that the walker saw whole, and whose depth
    /// is not known. The other calls of such a function come to [`exit`](Self::exit).
    fn whole(&mut self, _: &Context, _: &Call) {}
    /// `depth` is that of the thread's stack.
    fn gap(&mut self, _: &Context, _: Gap, _address: Option<u64>, _depth: usize) {}
    fn log(&mut self, _: &Context, _line: &str) {}
    /// This many bytes of trace have been decoded.
    fn progress(&mut self, _bytes: u64) {}
    /// Whether to stop decoding, as when nobody reads the output any more.
    fn is_done(&self) -> bool {
        false
    }
}

impl Sink for () {}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub bytes: u64,
    pub packets: u64,
    pub instructions: u64,
    /// Call instructions.
    pub calls: u64,
    /// Gaps that are errors.
    pub errors: u64,
    /// The gaps of each cause, and the bytes of trace that they cost.
    pub losses: BTreeMap<Cause, (u64, u64)>,
    /// The first and last time in the trace.
    pub times: Option<(u64, u64)>,
}

/// One stream's progress.
struct StreamState {
    source: Source,
    context: Context,
    /// The stack of `context.thread`, from the first event that needs it.
    stack: Option<usize>,
    is_tracing: bool,
    /// Why the flow was last lost, and whether it still is.
    cause: Option<Cause>,
    is_lost: bool,
    batch: Batch,
    next_event: usize,
    next_text: usize,
}

pub struct Replay<'a> {
    sideband: &'a Sideband,
    window: RangeInclusive<u64>,
    streams: Vec<StreamState>,
    /// Each stack, and where it was last seen.
    stacks: Vec<(ThreadStack, Context)>,
    stack_numbers: FxHashMap<(Option<u32>, Option<usize>), usize>,
    pub totals: Totals,
    /// The calls that the batches reported.
    pub profile: Profile,
}

/// Passes on the calls that overlap the window, cut to it.
struct WindowFilter<'a, S> {
    sink: &'a mut S,
    profile: &'a mut Profile,
    context: &'a Context,
    is_open: bool,
}

impl<S: Sink> Observer for WindowFilter<'_, S> {
    fn enter(&mut self, call: &Call) {
        if self.is_open {
            self.sink.enter(self.context, call);
        }
    }

    fn exit(&mut self, call: &Call) {
        if self.is_open {
            self.profile.add(call);
            self.sink.exit(self.context, call);
        }
    }
}

impl<'a> Replay<'a> {
    /// Whatever happens outside `window` is left out.
    pub fn new(sideband: &'a Sideband, sources: &[Source], window: RangeInclusive<u64>) -> Self {
        let stream = |(index, source): (usize, &Source)| StreamState {
            source: source.clone(),
            context: Context { source: index, thread: source.thread, ..Context::default() },
            stack: None,
            is_tracing: false,
            cause: None,
            is_lost: false,
            batch: Batch::default(),
            next_event: 0,
            next_text: 0,
        };
        Self {
            sideband,
            window,
            streams: sources.iter().enumerate().map(stream).collect(),
            stacks: Vec::new(),
            stack_numbers: FxHashMap::default(),
            totals: Totals::default(),
            profile: Profile::default(),
        }
    }

    /// Queues the next batch of a source whose previous one has been played.
    pub fn load(&mut self, source: usize, batch: Batch) {
        let stream = &mut self.streams[source];
        self.totals.packets += batch.packets;
        for &(cause, bytes) in &batch.skipped {
            if let Some(cause) = cause.or(stream.cause) {
                self.totals.losses.entry(cause).or_default().1 += bytes;
            }
        }
        (stream.batch, stream.next_event, stream.next_text) = (batch, 0, 0);
    }

    /// Plays the batch of `source` up to and including the time `limit`.
    ///
    /// Returns the time of its next event, or `None` at the end of the batch.
    pub fn play(&mut self, source: usize, limit: u64, sink: &mut impl Sink) -> Option<u64> {
        let stream = &mut self.streams[source];
        let (events, first) = (std::mem::take(&mut stream.batch.events), stream.next_event);
        for (index, event) in events.iter().enumerate().skip(first) {
            let stream = &mut self.streams[source];
            match *event {
                Event::Range(ref range) if self.window.contains(&stream.context.time) => {
                    sink.range(&stream.context, range)
                }
                Event::Branch(ref taken) if self.window.contains(&stream.context.time) => {
                    sink.branch(&stream.context, taken)
                }
                Event::Time(time) if time > limit => {
                    (stream.batch.events, stream.next_event) = (events, index);
                    return Some(time);
                }
                Event::Time(time) => {
                    stream.context.time = stream.context.time.max(time);
                    let (first, last) = self.totals.times.unwrap_or((time, time));
                    self.totals.times = Some((first.min(time), last.max(time)));
                }
                _ => self.apply(source, *event, sink),
            }
        }
        None
    }

    /// The time that `source` has reached.
    pub fn time(&self, source: usize) -> u64 {
        self.streams[source].context.time
    }

    fn apply(&mut self, source: usize, event: Event, sink: &mut impl Sink) {
        let stream = &mut self.streams[source];
        let is_open = self.window.contains(&stream.context.time);
        match event {
            Event::Sample(address) if is_open => sink.sample(&stream.context, address),
            Event::PtWrite(ptwrite) if is_open => sink.ptwrite(&stream.context, &ptwrite),
            Event::Progress { instructions, calls } if is_open => {
                self.totals.instructions += instructions;
                self.totals.calls += calls;
            }
            Event::Log(len) => {
                stream.next_text += len;
                if is_open {
                    sink.log(
                        &stream.context,
                        &stream.batch.text[stream.next_text - len..stream.next_text],
                    );
                }
            }
            Event::Thread(thread) if thread != stream.context.thread => {
                self.catch_up(source, sink);
                let stream = &mut self.streams[source];
                (stream.context.thread, stream.stack) = (thread, None);
            }
            Event::Whole { function, start, end, own } => {
                let (saw_entry, is_whole) = (true, true);
                let call =
                    Call { function, depth: 0, start, end, own, off_cpu: 0, saw_entry, is_whole };
                sink.whole(&stream.context, &call);
            }
            Event::Space(space) => stream.context.space = space,
            Event::Begin { .. }
            | Event::End
            | Event::Gap { .. }
            | Event::Move { .. }
            | Event::Open { .. }
            | Event::Folded(_) => self.apply_to_stack(source, event, is_open, sink),
            _ => {}
        }
    }

    fn apply_to_stack(&mut self, source: usize, event: Event, is_open: bool, sink: &mut impl Sink) {
        let is_back = self.streams[source].stack.is_none() || matches!(event, Event::Begin { .. });
        let number = self.stack_of(source);
        let (stream, (stack, seen)) = (&mut self.streams[source], &mut self.stacks[number]);
        let context = &stream.context;
        let mut filter = WindowFilter { sink, profile: &mut self.profile, context, is_open };
        if seen.space.program != context.space.program && seen.thread.is_some() {
            stack.replace_program(&mut filter);
        }
        *seen = *context;
        if is_open && stack.now() < *self.window.start() {
            stack.open_window(*self.window.start(), &mut filter);
        }
        if let (true, Some(thread), Clock::Kernel) = (is_back, context.thread, stream.source.clock)
        {
            stack.back_on_cpu(context.time, self.sideband.time_off_cpu(thread.tid, context.time));
        }
        stack.advance(context.time);
        match event {
            Event::Begin { at, resumes } => {
                if is_open && !(resumes && stream.is_tracing) {
                    let begin = Taken { to: at.address, begins_trace: true, ..Taken::default() };
                    filter.sink.branch(context, &begin);
                }
                (stream.is_tracing, stream.is_lost) = (true, false);
                stack.begin(at, &mut filter);
            }
            Event::End => {
                stream.is_tracing = false;
                stack.end();
            }
            Event::Gap { gap, address, cause } => {
                let address = Some(address).filter(|address| *address != 0);
                let goes_on = stream.is_lost && gap.can_last() && stream.cause == Some(cause);
                (stream.is_tracing, stream.is_lost, stream.cause) = (false, true, Some(cause));
                stack.gap(&mut filter);
                if is_open && !goes_on {
                    if gap.is_error() {
                        self.totals.errors += 1;
                    }
                    self.totals.losses.entry(cause).or_default().0 += 1;
                    filter.sink.gap(context, gap, address, stack.depth());
                }
            }
            Event::Move { role, to, return_to } => stack.branch(role, to, return_to, &mut filter),
            Event::Open { function, link, return_to } => {
                stack.push(function, link, return_to, &mut filter);
            }
            Event::Folded(time) => stack.spend_elsewhere(time),
            _ => {}
        }
    }

    #[inline(always)]
    fn stack_of(&mut self, source: usize) -> usize {
        let stream = &mut self.streams[source];
        *stream.stack.get_or_insert_with(|| {
            // Idle tasks share an id, and without a clock a thread cannot be followed across CPUs.
            let tid = stream.context.thread.map(|thread| thread.tid);
            let is_local = tid.is_none_or(|tid| tid == 0) || stream.source.clock == Clock::None;
            let key = (tid, is_local.then_some(source));
            let number = *self.stack_numbers.entry(key).or_insert(self.stacks.len());
            if number == self.stacks.len() {
                self.stacks.push((ThreadStack::default(), stream.context));
            }
            number
        })
    }

    /// Brings the stack of the thread that `source` is tracing up to the source's time.
    fn catch_up(&mut self, source: usize, sink: &mut impl Sink) {
        let stream = &self.streams[source];
        if stream.is_tracing && stream.stack.is_some() {
            let is_open = self.window.contains(&stream.context.time);
            self.apply_to_stack(source, Event::Folded(0), is_open, sink);
        }
    }

    /// Ends the calls that are still open, as partial ones.
    pub fn finish(&mut self, sink: &mut impl Sink) {
        (0..self.streams.len()).for_each(|source| self.catch_up(source, sink));
        for (stack, seen) in &mut self.stacks {
            let context = &Context { time: stack.now(), ..*seen };
            let is_open = self.window.contains(&context.time);
            stack.abandon(&mut WindowFilter { sink, profile: &mut self.profile, context, is_open });
        }
    }
}
