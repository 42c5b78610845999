//! Follows the code as a protocol's packets direct.
//!
//! The walker stands at the start of a block that has not run yet. It never goes further than the
//! packets prove, because an interrupt may come at any instruction.

mod arm;
mod atoms;
mod blocks;
mod context;
mod fold;
mod gaps;
mod leaps;
mod node;
mod parked;
mod returns;
mod runs;
mod sprint;
mod steps;
mod stroll;
mod table;
mod walks;

use std::fmt::{self, Write};

use self::atoms::Hop;
use self::blocks::{Blocks, NOWHERE, NodeId, PENDING};
use self::context::Whereabouts;
pub use self::gaps::Cause;
use self::leaps::Leaps;
pub use self::node::Block;
pub use self::parked::{Learnt, ParkedWalker};
use self::returns::Returns;
use self::runs::Runs;
use self::sprint::Fresh;
use crate::event::Event;
use crate::stack::Frame;
use crate::{Batch, Mode, Profile, Sideband, Source, Space, Taken};

/// How much a walker tells. Less is faster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Addresses that the packets give away, with no code walked.
    Quick,
    /// Totals and a [`Profile`]. Most calls never reach the sink.
    #[default]
    Profile,
    /// Every call and return.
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
enum Departure {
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
    departure: Departure,
    mode: Mode,
    time: u64,
    /// What `time` becomes at the next branch that the trace decides.
    due: u64,
    /// When the thread or its address space may next change.
    deadline: u64,
    instructions: u64,
    calls: u64,
    in_transaction: bool,
    returns: Returns,
    runs: Runs,
    leaps: Leaps,
    fresh: Fresh,
    hops: Vec<Hop>,
    blocks: Blocks<'a>,

    /// Calls that may yet end without the replay hearing of them. They return to [`NodeId`]s.
    frames: Vec<Frame>,
    /// Time in finished calls that were made with `frames` empty.
    folded: u64,
    profile: Profile,

    sideband: &'a Sideband,
    whereabouts: Whereabouts<'a>,
    detail: Detail,
    is_logging: bool,
    batch: Batch,
    /// The events in the last batch, which the next is likely to need room for.
    last_len: usize,
    /// The time, instructions and calls that the batch has told of.
    told: (u64, u64, u64),
    /// Why the flow was last lost, since the last sync point that found it.
    cause: Option<Cause>,
    is_lost: bool,
    is_tolerant: bool,
    /// Addresses are of no use before the next sync.
    awaits_sync: bool,
}

impl<'a> Walker<'a> {
    pub fn new(sideband: &'a Sideband, detail: Detail, is_logging: bool) -> Self {
        Self::with(sideband, Learnt::default(), detail, is_logging)
    }

    fn with(sideband: &'a Sideband, learnt: Learnt, detail: Detail, is_logging: bool) -> Self {
        let Learnt { blocks, runs, leaps, hops, profile } = learnt;
        Self {
            at: NOWHERE,
            departure: Departure::Branch(NOWHERE),
            mode: Mode::default(),
            time: 0,
            due: 0,
            deadline: 0,
            instructions: 0,
            calls: 0,
            in_transaction: false,
            returns: Returns::EMPTY,
            runs,
            leaps,
            fresh: Fresh::EMPTY,
            hops,
            blocks: blocks.moved(sideband),
            frames: Vec::new(),
            folded: 0,
            profile,
            sideband,
            whereabouts: Whereabouts::default(),
            detail,
            is_logging,
            batch: Batch::default(),
            last_len: 0,
            told: (0, 0, 0),
            cause: None,
            is_lost: false,
            is_tolerant: false,
            awaits_sync: false,
        }
    }

    /// Gets ready for a piece of `source`, keeping only what it has learnt of the code.
    pub fn start(&mut self, source: &Source) {
        let room = self.last_len + self.last_len / 4;
        self.take_batch();
        self.batch.events.reserve(room);
        (self.at, self.time, self.due, self.told.0) = (NOWHERE, 0, 0, 0);
        (self.cause, self.is_lost, self.in_transaction) = (None, false, false);
        (self.mode, self.is_tolerant) = (Mode::default(), false);
        self.clear_returns();
        self.enter_source(source);
    }

    /// Hands over what was seen since the last time. Decoding can go on afterwards.
    pub fn take_batch(&mut self) -> Batch {
        self.tell_progress();
        self.tell_all_before();
        self.last_len = self.batch.events.len();
        std::mem::take(&mut self.batch)
    }

    /// The calls that no batch tells of.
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
            self.tell_open_calls();
            let here = self.is_following().then(|| self.blocks.get(self.at).range);
            self.blocks = Blocks::new(self.sideband, self.blocks.space());
            (self.runs, self.leaps) = Default::default();
            self.hops.clear();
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
        self.tell(Event::Sample(address));
    }

    /// A branch whose ends the packets give away.
    pub fn sample_branch(&mut self, branch: Taken) {
        self.tell(Event::Branch(branch));
    }

    #[inline]
    pub fn logging(&self) -> bool {
        self.is_logging
    }

    /// Adds a line to the decoder's log, among the instructions.
    pub fn log(&mut self, line: fmt::Arguments) {
        let before = self.batch.text.len();
        let _ = self.batch.text.write_fmt(line);
        self.tell(Event::Log(self.batch.text.len() - before));
    }

    #[inline(always)]
    fn tell(&mut self, event: Event) {
        if self.folded > 0 || !self.frames.is_empty() || self.time != self.told.0 {
            self.tell_all_before();
        }
        self.batch.events.push(event);
    }

    #[inline(never)]
    fn tell_all_before(&mut self) {
        self.tell_open_calls();
        self.tell_time(self.time);
    }

    fn tell_time(&mut self, time: u64) {
        if time != self.told.0 {
            self.told.0 = time;
            self.batch.events.push(Event::Time(time));
        }
    }

    fn tell_progress(&mut self) {
        let (instructions, calls) = (self.instructions - self.told.1, self.calls - self.told.2);
        (self.told.1, self.told.2) = (self.instructions, self.calls);
        if instructions + calls > 0 {
            self.tell(Event::Progress { instructions, calls });
        }
    }
}
