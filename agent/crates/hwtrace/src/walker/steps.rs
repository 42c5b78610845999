//! One block or one branch at a time: the definition of what the walker does.

use super::blocks::{NOWHERE, NodeId, PENDING};
use super::{Async, Block, Departure, Detail, Walker};
use crate::event::Event;
use crate::stack::Landing;
use crate::{BranchKind, Gap, Mode, Range, Role, Taken};

/// Code that passes this many blocks without needing the trace is taken to be going in circles.
pub(super) const MAX_UNTRACED_BLOCKS: u32 = 1024;

impl Walker<'_> {
    /// Execution is at `address`: tracing begins there, or the pending branch went there.
    #[inline]
    pub fn goto(&mut self, address: u64, mode: Mode) {
        match self.at {
            NOWHERE => self.begin(address, mode, false),
            PENDING => {
                let to = self.blocks.find(address, mode);
                self.complete(to, false);
            }
            _ => self.at = self.blocks.find(address, mode),
        }
    }

    /// Starts a piece at `address`, where the piece before it may have stopped.
    pub fn resume(&mut self, address: u64, mode: Mode) {
        self.begin(address, mode, true);
    }

    fn begin(&mut self, address: u64, mode: Mode, resumes: bool) {
        self.catch_up();
        if self.due >= self.deadline {
            self.refresh_space();
        }
        self.mode = mode;
        let node = self.blocks.find(address, mode);
        if self.blocks.get(node).range.instructions == 0 {
            return self.lose_at(node, Gap::NoCode);
        }
        if self.is_lost && !self.is_tolerant && address >> 63 == 1 {
            self.returns.clear();
        }
        let at = self.blocks.landing(node);
        self.tell(Event::Begin { at, resumes });
        (self.at, self.is_lost) = (node, false);
    }

    /// Tracing goes off: here, or at the pending branch, whose target is not shown.
    pub fn end(&mut self) {
        if self.is_following() {
            self.interrupt();
        }
        if self.at == PENDING {
            self.complete(NOWHERE, true);
        }
    }

    /// Tracing goes off at the pending branch, which went to `address`.
    pub fn end_at(&mut self, address: u64, mode: Mode) {
        if self.at == PENDING {
            let to = self.blocks.find(address, mode);
            self.complete(to, true);
        }
    }

    /// An interrupt or exception comes before the next instruction.
    pub fn interrupt(&mut self) {
        self.depart(Async::Interrupt);
    }

    /// Like [`interrupt`](Self::interrupt), for an exception that the last instruction asked for.
    pub fn system_call(&mut self) {
        self.depart(Async::SystemCall);
    }

    /// A transaction aborts before the next instruction.
    pub fn abort(&mut self) {
        self.depart(Async::Abort);
    }

    fn depart(&mut self, why: Async) {
        if self.at == PENDING {
            self.complete(NOWHERE, false);
            self.at = PENDING;
            self.departure = Departure::Interrupt { from: 0, why };
        } else if self.is_following() {
            let Range { start: from, mode, .. } = self.blocks.get(self.at).range;
            (self.at, self.mode) = (PENDING, mode);
            self.departure = Departure::Interrupt { from, why };
        }
    }

    /// Tracing has come back on, perhaps by returning from a call that left the filtered range.
    pub(crate) fn notice_untraced_return(&mut self) {
        self.returns.spend(self.at);
    }

    /// Completes the pending branch from the hardware's return stack. False if that is empty.
    pub fn pop_return(&mut self) -> bool {
        let to = if self.at == PENDING { self.returns.pop_expected() } else { NOWHERE };
        if to != NOWHERE {
            self.complete(to, false);
        }
        to != NOWHERE
    }

    /// The pending branch went to `to`, or [`NOWHERE`] that the trace shows.
    pub(super) fn complete(&mut self, to: NodeId, ends_trace: bool) {
        self.catch_up();
        match self.departure {
            Departure::Branch(from) => self.take(from, to, ends_trace),
            Departure::Interrupt { from, why } => {
                let (is_abort, kind) = (
                    why == Async::Abort,
                    (why == Async::SystemCall).then_some(BranchKind::FarCall),
                );
                // Arm traces a system call as an exception that comes after the instruction.
                let size = if self.mode.isa == crate::Isa::T32 { 2 } else { 4 };
                let source = from.saturating_sub(kind.map_or(0, |_| size));
                let taken = Taken { from: source, kind, is_abort, ends_trace, ..Taken::default() };
                self.tell_branch(taken, to);
                let landing =
                    if to == NOWHERE { Landing::NOWHERE } else { self.blocks.landing(to) };

                // An abort rolls the stack back, to wherever the fallback code belongs.
                let event = match is_abort && to != NOWHERE {
                    true => Event::Begin { at: landing, resumes: true },
                    false => Event::Move { role: Role::FarCall, to: landing, return_to: from },
                };
                self.tell(event);
                self.at = to;
            }
        }
        if ends_trace {
            self.tell(Event::End);
            self.at = NOWHERE;
        }
    }

    /// Runs the next block. Its branch, if it has one, is taken or not as `is_taken` says.
    pub fn step(&mut self, is_taken: bool) {
        let from = self.at;
        if !self.run_block() {
            return;
        }
        let node = self.blocks.get(from);
        let mode = node.range.mode;
        match node.branch.filter(|it| is_taken && it.kind != BranchKind::Waypoint) {
            None => {
                (self.at, _) = self.blocks.follow(from, false);
                if self.blocks.is_crossing(from, self.at) {
                    self.cross_directly(self.at);
                }
            }
            Some(branch) if branch.target.is_some() => {
                let (to, _) = self.blocks.follow(from, true);
                self.take(from, to, false);
            }
            Some(_) => {
                (self.at, self.mode, self.departure) = (PENDING, mode, Departure::Branch(from));
            }
        }
    }

    /// Runs the next block, and leaves its branch pending even if the code says where it goes.
    pub(super) fn step_out(&mut self) {
        let (from, mode) = (self.at, self.mode());
        if self.run_block() {
            (self.at, self.mode, self.departure) = (PENDING, mode, Departure::Branch(from));
        }
    }

    #[inline(always)]
    fn run_block(&mut self) -> bool {
        let range = self.blocks.get(self.at).range;
        if range.instructions > 0 {
            self.run_range(range);
        } else if self.is_following() {
            self.gap(Gap::NoCode);
        }
        range.instructions > 0
    }

    #[inline(always)]
    fn run_range(&mut self, range: Range) {
        self.instructions += u64::from(range.instructions);
        if self.detail == Detail::Blocks {
            self.tell(Event::Range(range));
        }
    }

    /// The branch that ends `from` goes to `to`, or [`NOWHERE`] that the trace shows.
    fn take(&mut self, from: NodeId, to: NodeId, ends_trace: bool) {
        let node = self.blocks.get(from);
        let (address, next) = (node.last_address(), node.range.end());
        self.at = to;
        let Some(branch) = node.branch else { return };
        let (kind, is_conditional) = (Some(branch.kind), branch.is_conditional);
        let taken = Taken { from: address, kind, is_conditional, ends_trace, ..Taken::default() };
        self.tell_branch(taken, to);
        let mut behind = NOWHERE;
        if branch.kind == BranchKind::Call {
            self.calls += 1;
            (behind, _) = self.blocks.follow(from, false);
            if branch.uses_return_stack {
                self.returns.push(behind);
            }
        }
        match branch.role {
            role if to == NOWHERE => {
                self.tell(Event::Move { role, to: Landing::NOWHERE, return_to: next });
            }
            Role::Call if behind != NOWHERE => self.call(to, behind),
            Role::Jump if !self.blocks.is_crossing(from, to) => {}
            Role::Jump if branch.target.is_some() => self.cross_directly(to),
            role => self.cross(role, to, next),
        }
        if self.is_switch(to) && !is_conditional {
            self.pass_switch();
        }
    }

    #[inline(always)]
    pub(super) fn is_switch(&self, node: NodeId) -> bool {
        self.whereabouts.switch_address.is_some_and(|it| it == self.blocks.get(node).range.start)
    }

    #[inline(always)]
    fn tell_branch(&mut self, taken: Taken, to: NodeId) {
        if self.detail == Detail::Blocks {
            let (to, in_transaction) = (self.blocks.get(to).range.start, self.in_transaction);
            self.tell(Event::Branch(Taken { to, in_transaction, ..taken }));
        }
    }

    /// Runs up to `address`, which must come before any branch that the trace would have decided.
    pub fn run_to(&mut self, address: u64) -> bool {
        self.run_until(address, false)
    }

    /// The block that would stop [`run_to`](Self::run_to), found without running anything.
    pub(crate) fn stop_short_of(&mut self, address: u64) -> Option<Block> {
        let mut id = self.at;
        for _ in 0..MAX_UNTRACED_BLOCKS {
            let node = self.blocks.get(id);
            if address.wrapping_sub(node.range.start) < u64::from(node.range.len.max(1)) {
                return None;
            } else if !node.is_automatic() {
                break;
            }
            (id, _) = self.blocks.follow(id, true);
        }
        Some(self.blocks.get(id).block())
    }

    /// Runs up to `address`, with every branch on the way not taken.
    pub fn run_straight_to(&mut self, address: u64) -> bool {
        self.run_until(address, true)
    }

    fn run_until(&mut self, address: u64, is_straight: bool) -> bool {
        for _ in 0..MAX_UNTRACED_BLOCKS {
            if !self.is_following() {
                return false;
            }
            let node = self.blocks.get(self.at);
            let distance = address.wrapping_sub(node.range.start);
            if distance == 0 {
                return true;
            } else if distance < node.range.len.into() {
                if self.run_part(|len, _| u64::from(len) >= distance) == address {
                    return true;
                }
                self.gap(Gap::Mismatch);
                return false;
            }
            let can_pass = if is_straight { distance >> 63 == 0 } else { node.is_automatic() };
            if !can_pass && node.range.instructions > 0 {
                self.gap(Gap::Mismatch);
                return false;
            }
            self.step(!is_straight);
        }
        self.gap(Gap::Loop);
        false
    }

    /// Runs `count` instructions, with every branch among them not taken.
    pub fn run_count(&mut self, mut count: u64) -> bool {
        while count > 0 && self.is_following() {
            let whole = u64::from(self.blocks.get(self.at).range.instructions);
            if count < whole {
                self.run_part(|_, instructions| u64::from(instructions) == count);
                break;
            }
            self.step(false);
            count -= whole;
        }
        self.is_following()
    }

    /// Runs the next block until `is_enough(bytes, instructions)`, and gives the next address.
    fn run_part(&mut self, is_enough: impl Fn(u16, u16) -> bool) -> u64 {
        let whole = self.blocks.get(self.at).range;
        let mut part = Range { len: 0, instructions: 0, ..whole };
        self.sideband.instructions(self.blocks.space(), &whole, |_, bytes| {
            part.len += bytes.len() as u16;
            part.instructions += 1;
            !is_enough(part.len, part.instructions)
        });
        self.run_range(part);
        self.at = self.blocks.find(part.end(), part.mode);
        part.end()
    }

    /// Runs to the next block that needs the trace, or whose direct branch has a chosen target.
    pub(crate) fn run_to_decision(&mut self, stops_before: impl Fn(u64) -> bool) {
        for _ in 0..MAX_UNTRACED_BLOCKS {
            let node = self.blocks.get(self.at);
            let goes_to = node.branch.and_then(|branch| branch.target).map(|(address, _)| address);
            if node.range.instructions == 0 {
                return self.step(true);
            } else if !node.is_automatic() || goes_to.is_some_and(&stops_before) {
                return;
            }
            self.step(true);
        }
        self.gap(Gap::Loop);
    }

    /// Runs through the next branch that the trace decides. False if that did not use up `bit`.
    pub(super) fn decide(&mut self, bit: bool) -> bool {
        self.run_to_decision(|_| false);
        if !self.is_following() {
            return false;
        }
        self.catch_up();
        let node = self.blocks.get(self.at);
        if node.takes_bit {
            if !bit && node.must_branch() {
                if self.is_tolerant { self.mismatch() } else { self.gap(Gap::Mismatch) }
            }
            self.step(bit);
            return true;
        }
        // On x86, a return that goes where the hardware expects is traced as a taken branch. Any
        // other indirect branch has its target in a later packet.
        let is_return = self.is_at_return();
        if is_return && !bit {
            self.gap(Gap::Mismatch);
            return false;
        }
        self.step(true);
        if is_return && !self.pop_return() {
            self.gap(Gap::UnknownReturn);
        }
        is_return
    }

    pub(super) fn is_at_return(&self) -> bool {
        let branch = self.blocks.get(self.at).branch;
        branch.is_some_and(|it| it.kind == BranchKind::Return && it.uses_return_stack)
    }

    /// Runs through the next indirect branch of x86 code, and leaves it pending.
    pub(crate) fn run_through_indirect(&mut self) {
        self.run_to_decision(|_| false);
        if self.blocks.get(self.at).takes_bit {
            return self.gap(Gap::Mismatch);
        }
        self.leave_block();
    }

    /// Runs the next x86 block and leaves its branch pending, whatever kind it is.
    pub(crate) fn leave_block(&mut self) {
        self.catch_up();
        if self.is_at_return() {
            self.returns.pop();
        }
        self.step_out();
    }
}
