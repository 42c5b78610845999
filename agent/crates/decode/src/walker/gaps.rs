//! Losing the flow, and keeping account of what that costs.

use super::blocks::{NOWHERE, NodeId, PENDING};
use super::{PendingBranch, Walker};
use crate::event::Event;
use crate::{Cause, Gap};

impl Walker<'_> {
    /// The flow is lost until the next [`goto`](Self::goto).
    #[cold]
    pub fn gap(&mut self, gap: Gap) {
        let node = match (self.at, self.pending) {
            (PENDING, PendingBranch::Branch(from)) => from,
            (PENDING, _) => NOWHERE,
            (at, _) => at,
        };
        self.lose_at(node, gap);
    }

    pub(super) fn lose_at(&mut self, node: NodeId, gap: Gap) {
        self.catch_up();
        self.mode = self.mode();
        let address = (node != NOWHERE).then(|| self.blocks.get(node).range.start);
        // A flow that was picked up again after missing code may lack calls or decisions.
        let is_consequence = |earlier: &Cause| {
            gap == Gap::UnknownReturn
                || (earlier.gap, gap) == (Gap::NoCode, Gap::Mismatch) && self.mode.isa.is_x86()
        };
        let cause =
            self.cause.filter(is_consequence).unwrap_or(Cause::new(gap, self.blocks.image(node)));
        if !(self.is_lost && gap.can_last() && self.cause == Some(cause)) {
            self.emit(Event::Gap { gap, address: address.unwrap_or(0), cause });
        }
        self.cause = Some(cause);
        (self.at, self.is_lost) = (NOWHERE, true);
        // A kernel whose code is missing still leaves the return stack as it found it.
        let is_in_kernel = gap == Gap::NoCode && address.is_some_and(|address| address >> 63 == 1);
        if !(self.is_tolerant || is_in_kernel && self.mode.isa.is_x86()) {
            self.returns.clear();
        }
    }

    /// The trace does not fit the branch that ends the next block. Nothing interrupted the block,
    /// so it did run, and only where it went is lost.
    #[cold]
    pub(crate) fn mismatch_at_branch(&mut self) {
        self.run_range(self.blocks.get(self.at).range);
        self.gap(Gap::Mismatch);
    }

    /// Reports that trace and code disagree here, but carries on.
    pub fn mismatch(&mut self) {
        if self.is_following() {
            let at = self.blocks.destination(self.at);
            let cause = Cause::new(Gap::Mismatch, self.blocks.image(self.at));
            self.emit(Event::Gap { gap: cause.gap, address: at.address, cause });
            self.emit(Event::Begin { at, resumes: true });
        }
    }

    /// Whether an unconditional branch that is traced as not taken falls through, once reported.
    pub fn tolerate(&mut self, is_tolerant: bool) {
        self.is_tolerant = is_tolerant;
    }

    /// The flow is known for certain, so that later gaps owe nothing to earlier ones.
    pub(crate) fn forget_gaps(&mut self) {
        if !self.is_lost {
            self.cause = None;
        }
    }

    /// Whether there has been a gap since the flow was last followed.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// Charges trace that is thrown away to whatever lost the flow.
    #[inline]
    pub fn skip(&mut self, bytes: u64) {
        match self.batch.skipped.last_mut() {
            Some((cause, sum)) if *cause == self.cause => *sum += bytes,
            _ => self.batch.skipped.push((self.cause, bytes)),
        }
    }
}
