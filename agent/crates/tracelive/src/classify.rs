//! Decides whether a call was seen whole, and splits its duration.
//!
//! The decoder knows of a gap in the thread that it was following. It cannot know of the threads
//! that came and went on a CPU while that was untraced, but the sideband does.

use std::sync::Arc;

use runlag_decode::{Context, Gap, Sideband, Sink, Taken, Thread};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::waits::WaitTotals;
use crate::{Name, Waits};

/// A call that has ended, or whose end will not be seen. Times are on the caller's clock.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub thread: Thread,
    pub comm: Comm<'a>,
    /// Where it returned.
    pub cpu: u32,
    pub name: &'a Arc<Name>,
    pub start: u64,
    pub duration: u64,
    /// Not in its calls, and on a CPU.
    pub own: u64,
    pub off_cpu: u64,
    /// The part of `off_cpu` in which the thread was ready to run.
    pub waiting: Option<u64>,
    /// If not, a gap or an edge of the trace cut it, and the times are only of what was seen.
    pub is_whole: bool,
}

/// A thread's name, looked up only if it is wanted.
#[derive(Clone, Copy)]
pub struct Comm<'a>(&'a Sideband, u32, u64);

impl Comm<'_> {
    pub fn get(&self) -> Option<&str> {
        Some(self.0.thread_name(self.1, self.2)?.0)
    }
}

impl std::fmt::Debug for Comm<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.get().fmt(f)
    }
}

/// What the classifier keeps from round to round. Times are on perf's clock.
#[derive(Default)]
pub(crate) struct ClassifierState {
    /// By the function's index.
    names: Vec<Option<Arc<Name>>>,
    /// Each CPU and, while it is untraced, from when on its threads have yet to be noted.
    cpus: Vec<(u32, Option<u64>)>,
    /// The latest time at which each thread was on an untraced CPU.
    unseen: FxHashMap<u32, u64>,
    /// The waits at the start of each open call, by thread and depth.
    start_totals: FxHashMap<(u32, usize), WaitTotals>,
    /// Calls that began before this may have been credited to the wrong thread.
    pub unreliable_until: u64,
}

impl ClassifierState {
    /// `cpus` has each CPU, and whether it is traced.
    pub fn begin(&mut self, cpus: impl Iterator<Item = (u32, bool)>) {
        let cpus = cpus.map(|(cpu, is_traced)| (cpu, (!is_traced).then_some(0))).collect();
        *self = Self { cpus, names: std::mem::take(&mut self.names), ..Self::default() };
    }

    pub fn mark_all_untraced(&mut self, time: u64) {
        self.cpus
            .iter_mut()
            .for_each(|(_, untraced_since)| *untraced_since = untraced_since.or(Some(time)));
    }

    pub fn forget(&mut self, exited: &FxHashSet<u32>) {
        self.unseen.retain(|tid, _| !exited.contains(tid));
        self.start_totals.retain(|(tid, _), _| !exited.contains(tid));
    }

    fn note_untraced_on(&mut self, sideband: &Sideband, index: usize, until: u64) {
        if let (cpu, Some(from)) = &mut self.cpus[index]
            && *from < until
        {
            for (tid, time) in sideband.threads_on(*cpu, *from..=until) {
                self.unseen
                    .entry(tid)
                    .and_modify(|known| *known = time.max(*known))
                    .or_insert(time);
            }
            *from = until;
        }
    }

    pub fn note_untraced(&mut self, sideband: &Sideband, until: u64) {
        (0..self.cpus.len()).for_each(|index| self.note_untraced_on(sideband, index, until));
    }
}

pub(crate) struct CallClassifier<'a, F> {
    pub state: &'a mut ClassifierState,
    pub sideband: &'a Sideband,
    pub waits: &'a Waits,
    pub clock_offset: u64,
    pub listener: F,
}

impl<F: FnMut(&Call)> CallClassifier<'_, F> {
    fn totals(&self, tid: u32, time: u64) -> WaitTotals {
        self.waits.totals(tid, time.wrapping_add(self.clock_offset))
    }

    fn emit(
        &mut self,
        context: &Context,
        call: &runlag_decode::Call,
        is_whole: bool,
        waiting: Option<u64>,
    ) {
        let Some(thread) = context.thread else { return };
        let (state, sideband, index) = (&mut *self.state, self.sideband, call.function.index());
        if state.names.len() <= index {
            state.names.resize(index + 1, None);
        }
        let name = state.names[index].get_or_insert_with(|| {
            let (image, entry) = sideband.entry(call.function).unwrap_or_default();
            Arc::new(Name::new(image.map(|image| sideband.image(image)), entry))
        });
        (self.listener)(&Call {
            thread,
            comm: Comm(sideband, thread.tid, call.end),
            cpu: state.cpus[context.source].0,
            name,
            start: call.start.wrapping_add(self.clock_offset),
            duration: call.end - call.start,
            own: call.own,
            off_cpu: call.off_cpu,
            waiting: waiting.map(|waiting| waiting.min(call.off_cpu)),
            // Until the trace has given a time, all happens at 0.
            is_whole: is_whole && call.start > state.unreliable_until,
        });
    }
}

impl<F: FnMut(&Call)> Sink for CallClassifier<'_, F> {
    fn whole(&mut self, context: &Context, call: &runlag_decode::Call) {
        self.emit(context, call, true, Some(0));
    }

    fn enter(&mut self, context: &Context, call: &runlag_decode::Call) {
        if let Some(Thread { tid, .. }) = context.thread.filter(|_| call.function.is_watched()) {
            self.state.start_totals.insert((tid, call.depth), self.totals(tid, call.start));
        }
    }

    fn exit(&mut self, context: &Context, call: &runlag_decode::Call) {
        let Some(Thread { tid, .. }) = context.thread.filter(|_| call.function.is_watched()) else {
            return;
        };
        let at_start = self.state.start_totals.remove(&(tid, call.depth));
        if call.off_cpu == 0 {
            return self.emit(context, call, call.is_whole, Some(0));
        }
        self.state.note_untraced(self.sideband, call.end);
        let ran_unseen = self.state.unseen.get(&tid).is_some_and(|time| *time > call.start);
        let waiting =
            at_start.and_then(|at_start| self.totals(tid, call.end).waited_since(at_start));
        self.emit(context, call, call.is_whole && !ran_unseen, waiting);
    }

    fn gap(&mut self, context: &Context, gap: Gap, _: Option<u64>, _: usize) {
        // After the others, the decoder picks up again at the next thread's first branch.
        if matches!(gap, Gap::Lost | Gap::Unrecorded | Gap::Overflow | Gap::BadPacket) {
            self.state.cpus[context.source].1.get_or_insert(context.time);
        }
    }

    fn branch(&mut self, context: &Context, taken: &Taken) {
        if taken.begins_trace {
            self.state.note_untraced_on(self.sideband, context.source, context.time);
            self.state.cpus[context.source].1 = None;
        }
    }
}
