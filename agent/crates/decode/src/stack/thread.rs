//! One thread's call stack, kept right through whatever is not a plain call or return.

use super::{Call, Destination, EntryKind, Frame, Frames, Jump, Link};
use crate::{Function, Role};

/// Past this depth the outer half of a stack is given up.
const MAX_DEPTH: usize = 1 << 16;
/// How many frames a longjmp or an exception can be seen to unwind.
const MAX_SEARCH: usize = 1 << 12;
/// A thread that carries on this near to where it stopped has skipped or redone one instruction.
const LONGEST_INSTRUCTION: u64 = 15;

pub(crate) trait Observer {
    fn enter(&mut self, call: &Call);
    fn exit(&mut self, call: &Call);
}

/// Where the thread is expected next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Flow {
    #[default]
    Unknown,
    Traced,
    /// It went into a kernel that is not traced, and should come back here.
    Suspended(u64),
    /// It branched to code that is filtered out.
    Filtered,
}

#[derive(Default)]
pub(crate) struct ThreadStack {
    frames: Vec<Frame>,
    /// The thread's time off the CPU when each frame began.
    off_cpu_before: Vec<u64>,
    /// This many outer frames have had a gap in them.
    cut: usize,
    /// This many outer frames began before the window.
    early: usize,
    /// This many have been reported to the observer. A stub is kept from it until its target is known.
    announced: usize,
    flow: Flow,
    now: u64,
    off_cpu: u64,
}

impl ThreadStack {
    pub fn depth(&self) -> usize {
        self.frames.len()
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn advance(&mut self, time: u64) {
        let passed = time.saturating_sub(self.now);
        self.now += passed;
        if self.flow == Flow::Unknown {
            self.spend_elsewhere(passed);
        }
    }

    /// The thread is seen again at `time`, having been off the CPU for `off_cpu` in all.
    pub fn back_on_cpu(&mut self, time: u64, off_cpu: u64) {
        let absent = off_cpu.saturating_sub(self.off_cpu);
        self.off_cpu += absent;
        if self.flow != Flow::Unknown {
            self.spend_elsewhere(absent.min(time.saturating_sub(self.now)));
        }
        self.advance(time);
    }

    pub fn spend_elsewhere(&mut self, time: u64) {
        if let Some(frame) = self.frames.last_mut() {
            frame.elsewhere = frame.elsewhere.saturating_add(time);
        }
    }

    /// Forgets the time before `start`, and shows the frames that are already there.
    pub fn open_window(&mut self, start: u64, observer: &mut impl Observer) {
        self.now = self.now.max(start);
        (self.early, self.announced) = (self.frames.len(), self.frames.len());
        self.off_cpu_before.fill(self.off_cpu);
        for depth in 0..self.early {
            (self.frames[depth].start, self.frames[depth].elsewhere) = (self.now, 0);
            observer.enter(&self.call(depth));
        }
    }

    /// Tracing is on at `to`.
    pub fn begin(&mut self, to: Destination, observer: &mut impl Observer) {
        // ETMv3 and PTM give an exception's vector even where the kernel is not traced.
        let is_untraced_kernel = |top: &&Frame| top.link == Link::Far && !top.function.is_named();
        if matches!(self.flow, Flow::Filtered | Flow::Suspended(_))
            && let Some(vector) = self.frames.last().filter(is_untraced_kernel)
        {
            self.flow = Flow::Suspended(vector.return_to);
            self.unwind(self.frames.len() - 1, observer);
        }
        match std::mem::replace(&mut self.flow, Flow::Traced) {
            Flow::Suspended(expected) => self.resume_after_kernel(expected, to, observer),
            Flow::Filtered => match self.returning_to(to.address) {
                Some(index) => self.unwind(index, observer),
                None => self.resume_after_kernel(0, to, observer),
            },
            Flow::Unknown if to.entry_kind == EntryKind::Entry && self.frames.is_empty() => {
                self.push(to.function, Link::Outside, 0, observer);
            }
            Flow::Unknown | Flow::Traced => self.arrive_at(to, observer),
        }
    }

    pub fn end(&mut self) {
        if self.flow == Flow::Traced {
            self.flow = Flow::Filtered;
        }
    }

    /// The frames stay, as most will still be there afterwards, but their durations are in doubt.
    pub fn gap(&mut self, observer: &mut impl Observer) {
        self.announce(observer);
        self.cut = self.frames.len();
        self.flow = Flow::Unknown;
    }

    /// Nothing more will be seen of these frames.
    pub fn abandon(&mut self, observer: &mut impl Observer) {
        self.gap(observer);
        self.unwind(0, observer);
    }

    /// Ends the frames of a program that an exec has replaced, but not of the kernel doing it.
    pub fn replace_program(&mut self, observer: &mut impl Observer) {
        match self.frames.iter().position(|frame| frame.link == Link::Far) {
            Some(kernel) => {
                self.frames[kernel].return_to = 0;
                self.drop_outer(kernel, observer);
            }
            None => self.abandon(observer),
        }
    }

    pub fn branch(
        &mut self,
        role: Role,
        to: Destination,
        return_to: u64,
        observer: &mut impl Observer,
    ) {
        self.flow = Flow::Traced;
        match role {
            Role::Call => self.push(to.function, Link::Call, return_to, observer),
            Role::FarCall if to.address == 0 => self.flow = Flow::Suspended(return_to),
            Role::FarCall => self.push(to.function, Link::Far, return_to, observer),
            Role::Jump if to.address == 0 => {}
            Role::Jump => self.jump(to, observer),
            Role::Return => match self.returning_to(to.address) {
                Some(index) => self.unwind(index, observer),
                None => self.unmatched_return(to, observer),
            },
            Role::FarReturn => self.far_return(to, return_to, observer),
        }
    }

    /// A return to where no call on the stack would return.
    fn unmatched_return(&mut self, to: Destination, observer: &mut impl Observer) {
        let base = self.frames.base().unwrap_or(0);
        // A retpoline that was interrupted just before its last instruction looks like a return.
        if to.entry_kind == EntryKind::Entry
            && self.frames.get(base).is_some_and(|it| it.link == Link::Call)
        {
            return self.jump(to, observer);
        }
        let handler = self.frames.get(base).filter(|frame| frame.link == Link::Outside);
        let interrupted = handler.map_or(0, |frame| frame.return_to);
        self.unwind(base, observer);
        if interrupted != 0 && to.address != 0 {
            self.push(to.function, Link::Unseen, interrupted, observer);
        } else {
            self.arrive_at(to, observer);
        }
    }

    fn jump(&mut self, to: Destination, observer: &mut impl Observer) {
        let function = to.function;
        let jump = self.frames.jump(to).or_else(|| Some(Jump::Unwind(self.find(function)? + 1)));
        match jump {
            Some(Jump::Resolve) => {
                if let Some(stub) = self.frames.last_mut() {
                    stub.function = function;
                }
                self.announce_unless_stub(observer);
            }
            Some(Jump::Unwind(kept)) => self.unwind(kept, observer),
            Some(Jump::Tail(kept)) => {
                self.unwind(kept, observer);
                self.push(function, Link::Tail, 0, observer);
            }
            _ if self.frames.is_empty() => self.push(function, Link::Outside, 0, observer),
            _ => {
                let base = self.frames.base().unwrap_or(0);
                self.unwind(base + super::MAX_TAIL_CALLS, observer);
                self.push(function, Link::Tail, 0, observer);
            }
        }
    }

    /// `next` is the address behind the returning instruction.
    fn far_return(&mut self, to: Destination, next: u64, observer: &mut impl Observer) {
        // The kernel returns to itself just to serialise the CPU.
        if to.address == next {
            return;
        }
        let leaves_kernel = to.address >> 63 == 0 && next >> 63 == 1;
        let is_entry = |frame: &Frame| {
            frame.link == Link::Far && !(leaves_kernel && frame.return_to >> 63 == 1)
        };
        match self.search(is_entry) {
            Some(index) => {
                let expected = self.frames[index].return_to;
                self.unwind(index, observer);
                self.resume_after_kernel(expected, to, observer);
            }
            None => {
                self.unwind(0, observer);
                self.arrive_at(to, observer);
            }
        }
    }

    /// The thread is back from the kernel: where it left off, in a signal handler, or past one.
    fn resume_after_kernel(
        &mut self,
        expected: u64,
        to: Destination,
        observer: &mut impl Observer,
    ) {
        let is_near = to.address.abs_diff(expected) <= LONGEST_INSTRUCTION;
        if to.address == 0 || to.address == expected || is_near && to.entry_kind != EntryKind::Entry
        {
            return self.arrive_if_empty(to, observer);
        }
        // A handler leaves a frame for the code that it returns to, which then makes this return.
        let is_restorer = |frame: &Frame| frame.link == Link::Unseen && frame.return_to != 0;
        if let Some(top) = self.frames.last().filter(|top| is_restorer(top))
            && top.return_to.abs_diff(to.address) <= LONGEST_INSTRUCTION
        {
            return self.unwind(self.frames.len() - 1, observer);
        }
        match to.entry_kind {
            EntryKind::Inside | EntryKind::Shared => {
                // The same, for a handler that began before the trace or in a gap.
                let has_left =
                    |top: &Frame| top.link == Link::Unseen && top.function != to.function;
                if expected != 0 && self.frames.last().is_some_and(has_left) {
                    self.unwind(self.frames.len() - 1, observer);
                }
                self.arrive_at(to, observer);
            }
            EntryKind::Entry | EntryKind::Unnamed => {
                self.push(to.function, Link::Outside, expected, observer)
            }
        }
    }

    fn arrive_if_empty(&mut self, to: Destination, observer: &mut impl Observer) {
        if self.frames.is_empty() {
            self.arrive_at(to, observer);
        }
    }

    /// Makes the stack agree that the thread is at `to`, however it came there.
    fn arrive_at(&mut self, to: Destination, observer: &mut impl Observer) {
        if to.entry_kind == EntryKind::Unnamed {
            return;
        }
        match self.find(to.function) {
            Some(index) => self.unwind(index + 1, observer),
            None => self.push(to.function, Link::Unseen, 0, observer),
        }
    }

    fn search(&self, is_it: impl Fn(&Frame) -> bool) -> Option<usize> {
        let outer = self.frames.len().saturating_sub(MAX_SEARCH);
        Some(outer + self.frames[outer..].iter().rposition(is_it)?)
    }

    fn find(&self, function: Function) -> Option<usize> {
        self.search(|frame| frame.function == function)
    }

    fn returning_to(&self, address: u64) -> Option<usize> {
        self.search(|frame| frame.link == Link::Call && frame.return_to == address)
    }

    pub fn push(&mut self, function: Function, link: Link, to: u64, observer: &mut impl Observer) {
        self.announce(observer);
        if self.frames.len() == MAX_DEPTH {
            self.drop_outer(MAX_DEPTH / 2, observer);
        }
        self.frames.push(Frame::new(function, link, to, self.now));
        self.off_cpu_before.push(self.off_cpu);
        self.announce_unless_stub(observer);
    }

    fn announce_unless_stub(&mut self, observer: &mut impl Observer) {
        if self.frames.last().is_some_and(|frame| !frame.function.is_stub()) {
            self.announce(observer);
        }
    }

    fn announce(&mut self, observer: &mut impl Observer) {
        if self.announced < self.frames.len() {
            observer.enter(&self.call(self.announced));
            self.announced += 1;
        }
    }

    /// Ends all but `kept` frames.
    fn unwind(&mut self, kept: usize, observer: &mut impl Observer) {
        while self.frames.len() > kept {
            self.announce(observer);
            let call = self.call(self.frames.len() - 1);
            self.frames.pop();
            self.off_cpu_before.pop();
            self.announced = call.depth;
            self.cut = self.cut.min(call.depth);
            self.early = self.early.min(call.depth);
            self.spend_elsewhere(call.end - call.start);
            observer.exit(&call);
        }
    }

    fn drop_outer(&mut self, count: usize, observer: &mut impl Observer) {
        self.announce(observer);
        for index in (0..count).rev() {
            let inner_time = self.now - self.frames[index + 1].start;
            let call = self.call(index);
            observer.exit(&Call {
                own: call.own.saturating_sub(inner_time),
                is_whole: false,
                ..call
            });
        }
        self.frames.drain(..count);
        self.off_cpu_before.drain(..count);
        self.announced -= count;
        self.cut = self.cut.saturating_sub(count);
        self.early = self.early.saturating_sub(count);
    }

    fn call(&self, depth: usize) -> Call {
        let frame = &self.frames[depth];
        let saw_entry = frame.link != Link::Unseen && depth >= self.early;
        let duration = self.now - frame.start;
        Call {
            function: frame.function,
            depth,
            start: frame.start,
            end: self.now,
            own: duration.saturating_sub(frame.elsewhere),
            off_cpu: (self.off_cpu - self.off_cpu_before[depth]).min(duration),
            saw_entry,
            is_whole: saw_entry && depth >= self.cut,
        }
    }
}
