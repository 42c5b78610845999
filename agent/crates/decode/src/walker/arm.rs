//! What only Arm trace asks of the walker. There, every branch takes an atom, and an indirect
//! one's target follows in a packet of its own or comes from the return stack.

use super::blocks::{NOWHERE, NodeId, PENDING};
use super::{PendingBranch, Walker};
use crate::{BranchKind, Gap, Isa, Mode, Position};

impl Walker<'_> {
    /// An address that no branch is waiting for.
    #[inline(never)]
    pub(super) fn reach_unexpected(&mut self, address: u64, mode: Mode) {
        match self.position() {
            Position::At(here) if here != address => self.gap(Gap::Mismatch),
            Position::Unknown if self.awaits_sync => return,
            _ => {}
        }
        self.goto(address, mode);
    }

    #[inline(never)]
    pub(super) fn resolve_unusual_branch(&mut self, from: NodeId, has_return_stack: bool) {
        let node = self.blocks.get(from);
        let is_call = node.branch.is_some_and(|branch| branch.kind == BranchKind::Call);
        if !has_return_stack {
            self.gap(Gap::Mismatch);
        } else if is_call && node.range.mode.isa == Isa::A64 {
            // ETMv4 pushes before it pops.
            let (behind, _) = self.blocks.follow(from, false);
            self.complete(behind, false);
            self.returns.pop();
        } else if !self.pop_return() {
            self.lose_return();
        }
    }

    /// A tolerant walker keeps its return stack through gaps. If even that runs out, it has been
    /// wrong for some time, and stays so until a sync empties the hardware's.
    #[cold]
    pub(super) fn lose_return(&mut self) {
        self.gap(Gap::UnknownReturn);
        self.awaits_sync = self.is_tolerant;
    }

    pub(crate) fn pass_sync(&mut self) {
        self.awaits_sync = false;
    }

    /// An atom has come where an exception's vector was due.
    #[cold]
    pub(super) fn miss_vector(&mut self) {
        self.guess(u64::MAX);
        if self.at == PENDING {
            self.gap(Gap::Mismatch);
        }
    }

    /// The trace goes on without the address that it owes. A tolerant walker then guesses that
    /// the branch or exception went nowhere, if that is before `limit`.
    #[cold]
    fn guess(&mut self, limit: u64) {
        let is_dropped = self.is_lost && self.cause.is_some_and(|it| it.gap == Gap::Mismatch);
        let (address, mode) = match self.pending {
            PendingBranch::Branch(from) if is_dropped && !self.awaits_sync => {
                (self.blocks.get(from).range.end(), self.blocks.get(from).range.mode)
            }
            PendingBranch::Interrupt { from, .. } if self.at == PENDING => (from, self.mode),
            _ => return,
        };
        if self.is_tolerant && (1..limit).contains(&address) {
            if self.at == PENDING {
                self.gap(Gap::Mismatch);
            }
            self.goto(address, mode);
        }
    }

    /// Runs up to `address`, before which no atom was traced.
    pub(crate) fn run_to_exception(&mut self, address: u64) {
        self.guess(address);
        self.run_untraced_to(address);
    }

    /// Likewise, and through the instruction at `address`. A tolerant walker that misses it runs on
    /// to the end of the code.
    pub(crate) fn run_through(&mut self, address: u64) {
        self.run_untraced_to(address);
        if self.position() != Position::At(address) {
            self.pass_to(u64::MAX);
        }
        self.run_count(1);
    }

    fn run_untraced_to(&mut self, address: u64) {
        while self
            .block()
            .is_some_and(|it| it.branch.is_none() && it.start != address && it.end <= address)
        {
            self.step(false);
        }
        if self
            .block()
            .is_some_and(|it| it.start != address && !(it.start..it.end).contains(&address))
        {
            self.contradict();
        }
        self.pass_to(address);
    }

    /// Runs up to `address` with no branch taken, if that lies ahead.
    fn pass_to(&mut self, address: u64) {
        while self.block().is_some_and(|block| block.start < address && block.end <= address) {
            self.step(false);
        }
        if self.block().is_some_and(|block| block.start < address) {
            self.run_to(address);
        }
    }

    /// The branch at `address` was taken, and none before it.
    pub(crate) fn take_branch_at(&mut self, address: u64, mode: Mode) {
        while self.block().is_some_and(|block| block.start.max(block.end) <= address) {
            if self.blocks.get(self.at).must_branch() {
                self.contradict();
            }
            self.step(false);
        }
        if self.block().is_none_or(|block| block.start > address) {
            self.reach(address, mode);
        }
        let node = self.blocks.get(self.at);
        if node.branch.is_some() && node.last_address() == address {
            self.step(true);
        } else if self.is_following() {
            self.contradict();
            self.pass_to(address);
            self.run_count(1);
        }
    }

    fn contradict(&mut self) {
        if self.is_tolerant { self.mismatch() } else { self.gap(Gap::Mismatch) }
    }

    /// Some `instructions` ran and led to `address`, and the trace does not say how. They can be
    /// followed if no branch comes before the last.
    pub(crate) fn run_uncertain(&mut self, instructions: Option<u32>, address: u64) {
        let (mut node, mut left) = (self.at, instructions.unwrap_or(0));
        while node > PENDING && left > 0 {
            let block = self.blocks.get(node);
            let (whole, end) = (u32::from(block.range.instructions), block.range.end());
            let is_branch = block.branch.is_some_and(|it| it.kind != BranchKind::Waypoint);
            let all = u64::from(instructions.unwrap_or(0));
            if left == whole && is_branch && end != address {
                self.run_count(all - u64::from(whole));
                return self.step_out();
            } else if left <= whole && self.address_after(node, left) == address {
                self.run_count(all);
                return;
            } else if left <= whole || whole == 0 || is_branch {
                break;
            }
            (node, left) = (self.blocks.follow(node, false).0, left - whole);
        }
        if self.at != NOWHERE {
            self.gap(Gap::Unrecorded);
        }
    }

    fn address_after(&self, node: NodeId, mut instructions: u32) -> u64 {
        let mut end = 0;
        self.sideband.instructions(
            self.blocks.space(),
            &self.blocks.get(node).range,
            |at, bytes| {
                (end, instructions) = (at.wrapping_add(bytes.len() as u64), instructions - 1);
                instructions > 0
            },
        );
        end
    }
}
