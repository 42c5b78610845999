//! Decoded hardware trace as slices: each thread's calls, and which thread each CPU was tracing.

use runlag_decode::{Call, Clock, Context, Function, Gap, Sideband, Sink, Source, Thread};
use rustc_hash::FxHashMap;

use super::writer::{Label, Track, Writer};
use crate::cli::decode::names::Names;
use crate::cli::progress::Progress;

/// One thread's calls. A slice begins only once it is known to be long enough.
struct Stack {
    track: Track,
    open: Vec<Call>,
    /// So many of the open calls, from the outermost, have begun in the trace.
    begun: usize,
}

/// The thread that a source has been tracing without a break.
#[derive(Clone, Copy)]
struct TimeSlice {
    thread: Option<Thread>,
    stack: usize,
    start: u64,
    end: u64,
}

#[derive(Default)]
struct SourceState {
    running: Option<TimeSlice>,
    track: Option<Track>,
}

pub struct Calls<'a, 'w> {
    writer: &'a mut Writer<'w>,
    sideband: &'a Sideband,
    sources: &'a [Source],
    names: Names<'a>,
    labels: Vec<Option<Label>>,
    states: Vec<SourceState>,
    stacks: Vec<Stack>,
    /// By tid, or else by source.
    stack_numbers: FxHashMap<Result<u32, usize>, usize>,
    pub shortest: u64,
    pub progress: (Progress, Option<u64>),
    slices: u64,
}

impl<'a, 'w> Calls<'a, 'w> {
    pub fn new(writer: &'a mut Writer<'w>, sideband: &'a Sideband, sources: &'a [Source]) -> Self {
        Self {
            writer,
            sideband,
            sources,
            names: Names::new(sideband, false),
            labels: Vec::new(),
            states: sources.iter().map(|_| SourceState::default()).collect(),
            stacks: Vec::new(),
            stack_numbers: FxHashMap::default(),
            shortest: 0,
            progress: (Progress::Off, None),
            slices: 0,
        }
    }

    /// Gives the number of calls.
    pub fn finish(mut self) -> u64 {
        (0..self.states.len()).for_each(|source| self.end_time_slice(source));
        self.slices
    }

    /// `None` until the trace has given a time.
    #[inline]
    fn stack_of(&mut self, context: &Context) -> Option<usize> {
        match &mut self.states[context.source].running {
            _ if context.time == 0 => None,
            Some(running) if running.thread == context.thread => {
                running.end = running.end.max(context.time);
                Some(running.stack)
            }
            _ => Some(self.begin_time_slice(context)),
        }
    }

    #[cold]
    fn begin_time_slice(&mut self, context: &Context) -> usize {
        let &Context { source, thread, time, .. } = context;
        let stack = self.stack_number(context);
        // Calls that are still open at the end are closed at their thread's last moment.
        if self.states[source].running.is_none_or(|running| running.end <= time) {
            self.end_time_slice(source);
            self.states[source].running = Some(TimeSlice { thread, stack, start: time, end: time });
        }
        stack
    }

    fn stack_number(&mut self, context: &Context) -> usize {
        let thread = context.thread.filter(|thread| thread.tid != 0);
        let key = match (thread, context.thread) {
            (Some(thread), _) => Ok(thread.tid),
            (_, idle) => Err(2 * context.source + usize::from(idle.is_some())),
        };
        *self.stack_numbers.entry(key).or_insert_with(|| {
            let name = name_of(self.sideband, context.thread, context.time);
            let track = match thread {
                Some(Thread { pid, tid }) => self.writer.thread_track(pid, tid, name),
                None => self.writer.track(format!("{} {name}", self.sources[context.source].name)),
            };
            self.stacks.push(Stack { track, open: Vec::new(), begun: 0 });
            self.stacks.len() - 1
        })
    }

    fn end_time_slice(&mut self, source: usize) {
        let state = &mut self.states[source];
        let (Some(running), Some(cpu)) = (state.running.take(), self.sources[source].cpu) else {
            return;
        };
        let Some(thread) = running.thread.filter(|_| running.end > running.start) else { return };
        let track =
            state.track.get_or_insert_with(|| self.writer.track(format!("CPU {cpu} trace")));
        let name =
            format!("{}[{}]", name_of(self.sideband, running.thread, running.end), thread.tid);
        self.writer.slice(*track, running.start..running.end, &name, None);
    }

    #[inline]
    fn label(&mut self, function: Function) -> Label {
        if self.labels.len() <= function.index() {
            self.labels.resize(function.index() + 1, None);
        }
        *self.labels[function.index()]
            .get_or_insert_with(|| self.writer.label(&self.names.function(function).name))
    }
}

fn name_of(sideband: &Sideband, thread: Option<Thread>, time: u64) -> &str {
    match thread {
        Some(Thread { tid: 0, .. }) => "idle",
        Some(Thread { tid, .. }) => sideband.thread_name(tid, time).map_or("", |(name, _)| name),
        None => "unknown thread",
    }
}

impl Sink for Calls<'_, '_> {
    #[inline]
    fn enter(&mut self, context: &Context, call: &Call) {
        if self.sources[context.source].clock != Clock::None {
            let number = self.stack_of(context).unwrap_or_else(|| self.stack_number(context));
            self.stacks[number].open.push(*call);
        }
    }

    #[inline]
    fn exit(&mut self, context: &Context, call: &Call) {
        let number = self.stack_of(context).unwrap_or_else(|| self.stack_number(context));
        let stack = &mut self.stacks[number];
        let Some(innermost) = stack.open.last_mut() else { return };
        *innermost = *call;
        let (track, begun, depth) = (stack.track, stack.begun, stack.open.len());
        if begun == depth || call.start != 0 && call.end - call.start >= self.shortest {
            for index in begun..depth {
                let open = self.stacks[number].open[index];
                // A caller from before the first time in the trace starts with its call.
                let start = if open.start == 0 { call.start } else { open.start };
                let label = self.label(open.function);
                self.writer.begin(track, start, label);
            }
            let note = ("partial", "the trace does not show all of this call");
            self.writer.end(track, call.end, if call.is_whole { None } else { Some(note) });
            (self.stacks[number].begun, self.slices) = (depth - 1, self.slices + 1);
        }
        self.stacks[number].open.pop();
    }

    fn gap(&mut self, context: &Context, gap: Gap, _: Option<u64>, _: usize) {
        if let Some(number) = self.stack_of(context) {
            self.writer.instant(self.stacks[number].track, context.time, &format!("gap: {gap}"));
        }
    }

    fn progress(&mut self, bytes: u64) {
        self.progress.0.update((bytes, self.progress.1));
    }

    fn is_done(&self) -> bool {
        self.writer.has_failed()
    }
}
