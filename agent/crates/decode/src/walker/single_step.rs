//! One block or one branch at a time: the definition of what the walker does.

use super::blocks::{NOWHERE, NodeId, PENDING};
use super::{Async, Detail, PendingBranch, Walker};
use crate::event::Event;
use crate::stack::Destination;
use crate::{BranchKind, Gap, Mode, Range, Role, Taken};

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
        let at = self.blocks.destination(node);
        self.emit(Event::Begin { at, resumes });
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
        self.start_pending(Async::Interrupt);
    }

    /// Like [`interrupt`](Self::interrupt), for an exception that the last instruction asked for.
    pub fn system_call(&mut self) {
        self.start_pending(Async::SystemCall);
    }

    /// A transaction aborts before the next instruction.
    pub fn abort(&mut self) {
        self.start_pending(Async::Abort);
    }

    fn start_pending(&mut self, why: Async) {
        if self.at == PENDING {
            self.complete(NOWHERE, false);
            self.at = PENDING;
            self.pending = PendingBranch::Interrupt { from: 0, why };
        } else if self.is_following() {
            let Range { start: from, mode, .. } = self.blocks.get(self.at).range;
            (self.at, self.mode) = (PENDING, mode);
            self.pending = PendingBranch::Interrupt { from, why };
        }
    }

    /// Tracing has come back on, perhaps by returning from a call that left the filtered range.
    pub(crate) fn notice_untraced_return(&mut self) {
        self.returns.mark_returned(self.at);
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
        match self.pending {
            PendingBranch::Branch(from) => self.take(from, to, ends_trace),
            PendingBranch::Interrupt { from, why } => {
                let (is_abort, kind) = (
                    why == Async::Abort,
                    (why == Async::SystemCall).then_some(BranchKind::FarCall),
                );
                // Arm traces a system call as an exception that comes after the instruction.
                let size = if self.mode.isa == crate::Isa::T32 { 2 } else { 4 };
                let source = from.saturating_sub(kind.map_or(0, |_| size));
                let taken = Taken { from: source, kind, is_abort, ends_trace, ..Taken::default() };
                self.emit_branch(taken, to);
                let destination =
                    if to == NOWHERE { Destination::NOWHERE } else { self.blocks.destination(to) };

                // An abort rolls the stack back, to wherever the fallback code belongs.
                let event = if is_abort && to != NOWHERE {
                    Event::Begin { at: destination, resumes: true }
                } else {
                    Event::Move { role: Role::FarCall, to: destination, return_to: from }
                };
                self.emit(event);
                self.at = to;
            }
        }
        if ends_trace {
            self.emit(Event::End);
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
                (self.at, self.mode, self.pending) = (PENDING, mode, PendingBranch::Branch(from));
            }
        }
    }

    /// Runs the next block, and leaves its branch pending even if the code says where it goes.
    pub(super) fn step_out(&mut self) {
        let (from, mode) = (self.at, self.mode());
        if self.run_block() {
            (self.at, self.mode, self.pending) = (PENDING, mode, PendingBranch::Branch(from));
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
    pub(super) fn run_range(&mut self, range: Range) {
        self.instructions += u64::from(range.instructions);
        if self.detail >= Detail::Ranges {
            self.emit(Event::Range(range));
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
        self.emit_branch(taken, to);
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
                self.emit(Event::Move { role, to: Destination::NOWHERE, return_to: next });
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
        self.tracker.switch_address.is_some_and(|it| it == self.blocks.get(node).range.start)
    }

    #[inline(always)]
    fn emit_branch(&mut self, taken: Taken, to: NodeId) {
        let is_new_time = self.detail == Detail::Ranges && self.time != self.emitted.0;
        if self.detail == Detail::Blocks || is_new_time {
            let (to, in_transaction) = (self.blocks.get(to).range.start, self.in_transaction);
            self.emit(Event::Branch(Taken { to, in_transaction, ..taken }));
        }
    }
}
