//! Follows the code as a protocol's packets direct.
//!
//! The walker stands at the start of a block that has not run yet. It never goes further than the
//! packets prove, because an interrupt may come at any instruction.

mod arm;
mod atoms;
mod blocks;
mod context;
mod fast_path;
mod fold;
mod gaps;
mod linked_jumps;
mod multi_step;
mod node;
mod return_stack;
mod run_cache;
mod single_step;
mod suspend;
mod table;
mod target_cache;

use std::fmt::{self, Write};

use self::atoms::Transition;
use self::blocks::{Blocks, NOWHERE, NodeId, PENDING};
use self::context::ThreadTracker;

use self::fast_path::UncommittedCalls;
pub use self::node::Block;
use self::return_stack::ReturnStack;
use self::run_cache::RunCache;
pub use self::suspend::{CodeCache, SuspendedWalker};
use self::target_cache::TargetCache;
use crate::event::Event;
use crate::stack::Frame;
use crate::{Batch, Cause, Mode, Profile, PtWrite, Sideband, Source, Space, Taken};

/// How much a walker reports. Less is faster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Addresses that the packets give away, with no code walked.
    Quick,
    /// Totals and a [`Profile`]. Most calls never reach the sink.
    #[default]
    Profile,
    /// Every call and return, and every PTWRITE.
    Calls,
    /// Every range as well. Of the branches, only those at which time moves on.
    Ranges,
    /// Every branch as well.
    Blocks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// Tracing is off, or the flow has been lost.
    Unknown,
    /// The instruction at this address is the next to run.
    At(u64),
    /// A branch or interrupt was taken, and the trace has yet to say where to.
    Pending,
}

/// What led to [`Position::Pending`].
#[derive(Clone, Copy)]
enum PendingBranch {
    Branch(NodeId),
    Interrupt { from: u64, why: Async },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Async {
    Interrupt,
    SystemCall,
    Abort,
}

pub struct Walker<'a> {
    at: NodeId,
    pending: PendingBranch,
    mode: Mode,
    time: u64,
    /// What `time` becomes at the next branch that the trace decides.
    due: u64,
    /// When the thread or its address space may next change.
    deadline: u64,
    instructions: u64,
    calls: u64,
    in_transaction: bool,
    returns: ReturnStack,
    run_cache: RunCache,
    target_cache: TargetCache,
    uncommitted: UncommittedCalls,
    transitions: Vec<Transition>,
    blocks: Blocks<'a>,

    /// Calls that may yet end without the replay seeing them. They return to [`NodeId`]s.
    frames: Vec<Frame>,
    /// Time in finished calls that were made with `frames` empty.
    folded: u64,
    profile: Profile,

    sideband: &'a Sideband,
    tracker: ThreadTracker<'a>,
    detail: Detail,
    is_logging: bool,
    batch: Batch,
    /// The events in the last batch, which the next is likely to need room for.
    last_len: usize,
    /// The time, instructions and calls that the batch has reported.
    emitted: (u64, u64, u64),
    /// Why the flow was last lost, since the last sync point that found it.
    cause: Option<Cause>,
    is_lost: bool,
    is_tolerant: bool,
    /// Addresses are of no use before the next sync.
    awaits_sync: bool,
}

impl<'a> Walker<'a> {
    pub fn new(sideband: &'a Sideband, detail: Detail, is_logging: bool) -> Self {
        Self::with(sideband, CodeCache::default(), detail, is_logging)
    }

    fn with(sideband: &'a Sideband, cache: CodeCache, detail: Detail, is_logging: bool) -> Self {
        let CodeCache { blocks, run_cache, target_cache, transitions, profile } = cache;
        Self {
            at: NOWHERE,
            pending: PendingBranch::Branch(NOWHERE),
            mode: Mode::default(),
            time: 0,
            due: 0,
            deadline: 0,
            instructions: 0,
            calls: 0,
            in_transaction: false,
            returns: ReturnStack::EMPTY,
            run_cache,
            target_cache,
            uncommitted: UncommittedCalls::EMPTY,
            transitions,
            blocks: blocks.attach(sideband),
            frames: Vec::new(),
            folded: 0,
            profile,
            sideband,
            tracker: ThreadTracker::default(),
            detail,
            is_logging,
            batch: Batch::default(),
            last_len: 0,
            emitted: (0, 0, 0),
            cause: None,
            is_lost: false,
            is_tolerant: false,
            awaits_sync: false,
        }
    }

    /// Gets ready for a piece of `source`, keeping only what it has cached about the code.
    pub fn start(&mut self, source: &Source) {
        let room = self.last_len + self.last_len / 4;
        self.take_batch();
        self.batch.events.reserve(room);
        (self.at, self.time, self.due, self.emitted.0) = (NOWHERE, 0, 0, 0);
        (self.cause, self.is_lost, self.in_transaction) = (None, false, false);
        (self.mode, self.is_tolerant) = (Mode::default(), false);
        self.clear_returns();
        self.enter_source(source);
    }

    /// Hands over what was seen since the last time. Decoding can go on afterwards.
    pub fn take_batch(&mut self) -> Batch {
        self.emit_progress();
        self.emit_all_before();
        self.last_len = self.batch.events.len();
        std::mem::take(&mut self.batch)
    }

    /// The calls that no batch reports.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn into_profile(self) -> Profile {
        self.profile
    }

    pub fn space(&self) -> Space {
        self.blocks.space()
    }

    pub fn sideband(&self) -> &'a Sideband {
        self.sideband
    }

    #[inline]
    pub fn position(&self) -> Position {
        match self.at {
            NOWHERE => Position::Unknown,
            PENDING => Position::Pending,
            at => Position::At(self.blocks.get(at).range.start),
        }
    }

    /// Whether the position is [`Position::At`].
    #[inline(always)]
    pub fn is_following(&self) -> bool {
        self.at > PENDING
    }

    /// The mode of the next instruction, or else of the last.
    pub fn mode(&self) -> Mode {
        if self.is_following() { self.blocks.get(self.at).range.mode } else { self.mode }
    }

    /// The block that runs next.
    #[inline]
    pub fn block(&self) -> Option<Block> {
        self.is_following().then(|| self.blocks.get(self.at).block())
    }

    /// How many instructions this walker has walked, in all its pieces.
    #[inline(always)]
    pub fn instructions(&self) -> u64 {
        self.instructions
    }

    pub fn set_in_transaction(&mut self, in_transaction: bool) {
        self.in_transaction = in_transaction;
    }

    /// Empties the hardware's return stack, as a sync point does.
    pub fn clear_returns(&mut self) {
        self.returns.clear();
        if self.blocks.is_full() && self.at != PENDING {
            self.emit_open_calls();
            let here = self.is_following().then(|| self.blocks.get(self.at).range);
            self.blocks = Blocks::new(self.sideband, self.blocks.space());
            (self.run_cache, self.target_cache) = Default::default();
            self.transitions.clear();
            self.at = here.map_or(NOWHERE, |range| self.blocks.find(range.start, range.mode));
        }
    }

    #[inline]
    pub fn count_packets(&mut self, packets: u64) {
        self.batch.packets += packets;
    }

    /// Whether only [`sample`](Self::sample) is wanted, and no walk through the code.
    pub fn quick(&self) -> bool {
        self.detail == Detail::Quick
    }

    /// The instruction at `address` ran.
    pub fn sample(&mut self, address: u64) {
        self.catch_up();
        self.is_lost = false;
        self.emit(Event::Sample(address));
    }

    /// A branch whose ends the packets give away.
    pub fn sample_branch(&mut self, branch: Taken) {
        self.emit(Event::Branch(branch));
    }

    pub(crate) fn ptwrite(&mut self, ptwrite: PtWrite) {
        if self.detail != Detail::Profile {
            self.emit(Event::PtWrite(ptwrite));
        }
    }

    #[inline]
    pub fn logging(&self) -> bool {
        self.is_logging
    }

    /// Adds a line to the decoder's log, among the instructions.
    pub fn log(&mut self, line: fmt::Arguments) {
        let before = self.batch.text.len();
        let _ = self.batch.text.write_fmt(line);
        self.emit(Event::Log(self.batch.text.len() - before));
    }

    #[inline(always)]
    fn emit(&mut self, event: Event) {
        if self.folded > 0 || !self.frames.is_empty() || self.time != self.emitted.0 {
            self.emit_all_before();
        }
        self.batch.events.push(event);
    }

    #[inline(never)]
    fn emit_all_before(&mut self) {
        self.emit_open_calls();
        self.emit_time(self.time);
    }

    fn emit_time(&mut self, time: u64) {
        if time != self.emitted.0 {
            self.emitted.0 = time;
            self.batch.events.push(Event::Time(time));
        }
    }

    fn emit_progress(&mut self) {
        let (instructions, calls) =
            (self.instructions - self.emitted.1, self.calls - self.emitted.2);
        (self.emitted.1, self.emitted.2) = (self.instructions, self.calls);
        if instructions + calls > 0 {
            self.emit(Event::Progress { instructions, calls });
        }
    }
}
