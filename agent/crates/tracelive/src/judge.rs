//! Decides whether a call was seen whole, and splits its duration.
//!
//! The decoder knows of a gap in the thread that it was following. It cannot know of the threads
//! that came and went on a CPU while that was blind, but the sideband does.

use std::sync::Arc;

use runlag_decode::{Context, Gap, Sideband, Sink, Taken, Thread};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::waits::Mark;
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

/// What the judge keeps from round to round. Times are on perf's clock.
#[derive(Default)]
pub(crate) struct Notes {
    /// By the function's index.
    names: Vec<Option<Arc<Name>>>,
    /// Each lane's CPU and, while it is blind, from when on its threads have yet to be noted.
    lanes: Vec<(u32, Option<u64>)>,
    /// The latest time at which each thread was on a blind CPU.
    unseen: FxHashMap<u32, u64>,
    /// The waits at the start of each open call, by thread and depth.
    marks: FxHashMap<(u32, usize), Mark>,
    /// Calls that began before this may have been credited to the wrong thread.
    pub doubt_until: u64,
}

impl Notes {
    /// `lanes` has each CPU, and whether it is traced.
    pub fn begin(&mut self, lanes: impl Iterator<Item = (u32, bool)>) {
        let lanes = lanes.map(|(cpu, is_traced)| (cpu, (!is_traced).then_some(0))).collect();
        *self = Self { lanes, names: std::mem::take(&mut self.names), ..Self::default() };
    }

    pub fn blind_all(&mut self, time: u64) {
        self.lanes.iter_mut().for_each(|(_, blind)| *blind = blind.or(Some(time)));
    }

    pub fn forget(&mut self, departed: &FxHashSet<u32>) {
        self.unseen.retain(|tid, _| !departed.contains(tid));
        self.marks.retain(|(tid, _), _| !departed.contains(tid));
    }

    fn note_lane(&mut self, sideband: &Sideband, lane: usize, until: u64) {
        if let (cpu, Some(from)) = &mut self.lanes[lane]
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

    pub fn note_blind(&mut self, sideband: &Sideband, until: u64) {
        (0..self.lanes.len()).for_each(|lane| self.note_lane(sideband, lane, until));
    }
}

pub(crate) struct Judge<'a, F> {
    pub notes: &'a mut Notes,
    pub sideband: &'a Sideband,
    pub waits: &'a Waits,
    pub clock_offset: u64,
    pub listener: F,
}

impl<F: FnMut(&Call)> Judge<'_, F> {
    fn mark(&self, tid: u32, time: u64) -> Mark {
        self.waits.mark(tid, time.wrapping_add(self.clock_offset))
    }

    fn tell(
        &mut self,
        context: &Context,
        call: &runlag_decode::Call,
        is_whole: bool,
        waiting: Option<u64>,
    ) {
        let Some(thread) = context.thread else { return };
        let (notes, sideband, index) = (&mut *self.notes, self.sideband, call.function.index());
        if notes.names.len() <= index {
            notes.names.resize(index + 1, None);
        }
        let name = notes.names[index].get_or_insert_with(|| {
            let (image, entry) = sideband.entry(call.function).unwrap_or_default();
            Arc::new(Name::new(image.map(|image| sideband.image(image)), entry))
        });
        (self.listener)(&Call {
            thread,
            comm: Comm(sideband, thread.tid, call.end),
            cpu: notes.lanes[context.source].0,
            name,
            start: call.start.wrapping_add(self.clock_offset),
            duration: call.end - call.start,
            own: call.own,
            off_cpu: call.off_cpu,
            waiting: waiting.map(|waiting| waiting.min(call.off_cpu)),
            // Until the trace has given a time, all happens at 0.
            is_whole: is_whole && call.start > notes.doubt_until,
        });
    }
}

impl<F: FnMut(&Call)> Sink for Judge<'_, F> {
    fn whole(&mut self, context: &Context, call: &runlag_decode::Call) {
        self.tell(context, call, true, Some(0));
    }

    fn enter(&mut self, context: &Context, call: &runlag_decode::Call) {
        if let Some(Thread { tid, .. }) = context.thread.filter(|_| call.function.is_watched()) {
            self.notes.marks.insert((tid, call.depth), self.mark(tid, call.start));
        }
    }

    fn exit(&mut self, context: &Context, call: &runlag_decode::Call) {
        let Some(Thread { tid, .. }) = context.thread.filter(|_| call.function.is_watched()) else {
            return;
        };
        let at_start = self.notes.marks.remove(&(tid, call.depth));
        if call.off_cpu == 0 {
            return self.tell(context, call, call.is_whole, Some(0));
        }
        self.notes.note_blind(self.sideband, call.end);
        let ran_unseen = self.notes.unseen.get(&tid).is_some_and(|time| *time > call.start);
        let waiting = at_start.and_then(|at_start| self.mark(tid, call.end).waited_since(at_start));
        self.tell(context, call, call.is_whole && !ran_unseen, waiting);
    }

    fn gap(&mut self, context: &Context, gap: Gap, _: Option<u64>, _: usize) {
        // After the others, the decoder picks up again at the next thread's first branch.
        if matches!(gap, Gap::Lost | Gap::Unrecorded | Gap::Overflow | Gap::BadPacket) {
            self.notes.lanes[context.source].1.get_or_insert(context.time);
        }
    }

    fn branch(&mut self, context: &Context, taken: &Taken) {
        if taken.begins_trace {
            self.notes.note_lane(self.sideband, context.source, context.time);
            self.notes.lanes[context.source].1 = None;
        }
    }
}
