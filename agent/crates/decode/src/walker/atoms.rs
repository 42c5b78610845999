//! The fast path for Arm: remembers, in 16 bytes a block, what each kind of atom does there.
//!
//! An atom that only moves on within a function then costs one load, and no jump that depends on
//! its value. The [steps](super::single_step) define what each transition has to do.

use super::blocks::{NOWHERE, NodeId, PENDING};
use super::{Detail, PendingBranch, Walker};
use crate::{BranchKind, Function, Gap, Mode, Role};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    NotCached,
    None,
    Call,
    /// A direct jump to another function.
    Cross,
    Return,
    IndirectCall,
    IndirectJump,
    /// Anything else: take the slow way.
    Other,
}

/// Arrays are by atom: N, then E.
#[derive(Clone, Copy)]
#[repr(align(16))]
pub(super) struct Transition {
    next: [NodeId; 2],
    callee: Function,
    instructions: u16,
    effects: [Effect; 2],
}

const NOT_CACHED: Transition = Transition {
    next: [NOWHERE; 2],
    callee: Function::UNKNOWN,
    instructions: 0,
    effects: [Effect::NotCached; 2],
};

impl Walker<'_> {
    /// Takes `count` atoms from the low end of `bits`, the oldest being the highest.
    #[inline(always)]
    pub(crate) fn atoms(&mut self, bits: u64, mut count: u32, has_return_stack: bool) {
        while count > 0 {
            let (mut at, mut instructions) = (self.at, self.instructions);
            let (transition, is_taken) = loop {
                count -= 1;
                let (transition, atom) = (self.transition(at), (bits >> count & 1) as usize);
                if transition.effects[atom] != Effect::None {
                    break (*transition, atom == 1);
                }
                (at, instructions) =
                    (transition.next[atom], instructions + u64::from(transition.instructions));
                if count == 0 {
                    (self.at, self.instructions) = (at, instructions);
                    return;
                }
            };
            (self.at, self.instructions) = (at, instructions);
            if !self.take_transition(transition, is_taken, has_return_stack) {
                return;
            }
            if has_return_stack && count > 0 {
                self.resolve_branch(true);
            }
        }
    }

    /// Likewise, with an atom for every instruction. `done` instructions of the next block have had
    /// theirs already, and the result says how many have afterwards.
    #[inline(always)]
    pub(crate) fn instruction_atoms(&mut self, bits: u64, count: u32, done: u32) -> u32 {
        let mut left = count + done;
        while left > 0 {
            let transition = *self.transition(self.at);
            let is_known = transition.instructions > 0;
            let length = if is_known {
                transition.instructions
            } else {
                self.blocks.get(self.at).range.instructions
            };
            let Some(rest) = left.checked_sub(length.into()) else { break };
            left = rest;
            if !is_known && self.is_following() && self.blocks.get(self.at).branch.is_none() {
                self.step(false);
                continue;
            }
            let atom = (bits >> (left % u64::BITS) & 1) as usize;
            if transition.effects[atom] == Effect::None {
                self.at = transition.next[atom];
                self.instructions += u64::from(length);
            } else if length == 0 {
                if self.at == PENDING {
                    self.gap(Gap::Mismatch);
                }
                return 0;
            } else {
                self.take_transition(transition, atom == 1, false);
            }
        }
        left
    }

    /// The trace says that the next instruction is at `address`.
    #[inline(always)]
    pub(crate) fn reach(&mut self, address: u64, mode: Mode) {
        if let (PENDING, PendingBranch::Branch(from)) = (self.at, self.pending) {
            let to = self.blocks.find(address, mode);
            self.complete_branch(from, to);
        } else {
            self.reach_unexpected(address, mode);
        }
    }

    /// Something other than its target follows a pending branch, so that is on the return stack.
    #[inline(always)]
    pub(crate) fn resolve_branch(&mut self, has_return_stack: bool) {
        let (PENDING, PendingBranch::Branch(from)) = (self.at, self.pending) else { return };
        if has_return_stack && self.transition(from).effects[1] == Effect::Return {
            match self.returns.pop() {
                NOWHERE => self.lose_return(),
                to => self.complete_branch(from, to),
            }
        } else {
            self.resolve_unusual_branch(from, has_return_stack);
        }
    }

    #[inline(always)]
    fn transition(&self, at: NodeId) -> &Transition {
        self.transitions.get(at as usize).unwrap_or(&NOT_CACHED)
    }

    /// False if the flow is lost.
    #[inline(always)]
    fn take_transition(
        &mut self,
        transition: Transition,
        is_taken: bool,
        has_return_stack: bool,
    ) -> bool {
        let to = transition.next[usize::from(is_taken)];
        match transition.effects[usize::from(is_taken)] {
            Effect::Call => {
                self.at = to;
                self.enter(to, transition.callee, transition.next[0]);
            }
            Effect::Return | Effect::IndirectCall | Effect::IndirectJump => {
                (self.pending, self.at) = (PendingBranch::Branch(self.at), PENDING);
            }
            _ => return self.take_unusual_transition(is_taken, has_return_stack),
        }
        self.instructions += u64::from(transition.instructions);
        true
    }

    #[inline(never)]
    fn take_unusual_transition(&mut self, is_taken: bool, has_return_stack: bool) -> bool {
        if self.at == PENDING {
            self.resolve_branch(has_return_stack);
            if self.at == PENDING {
                self.miss_vector();
            }
        }
        if !self.is_following() {
            return false;
        }
        let atom = usize::from(is_taken);
        if self.transition(self.at).effects[atom] == Effect::NotCached
            && self.detail < Detail::Ranges
        {
            self.cache_transition(is_taken);
        }
        let transition = *self.transition(self.at);
        match transition.effects[atom] {
            Effect::NotCached | Effect::Other => drop(self.decide(is_taken)),
            effect @ (Effect::None | Effect::Cross) => {
                self.at = transition.next[atom];
                self.instructions += u64::from(transition.instructions);
                if effect == Effect::Cross {
                    self.cross_directly(self.at);
                }
            }
            _ => return self.take_transition(transition, is_taken, has_return_stack),
        }
        true
    }

    #[inline(always)]
    fn enter(&mut self, to: NodeId, callee: Function, behind: NodeId) {
        self.calls += 1;
        self.returns.push(behind);
        if self.detail == Detail::Profile {
            self.fold_call(callee, behind);
        } else {
            self.call(to, behind);
        }
    }

    /// The pending branch that ends `from` goes to `to`.
    #[inline(always)]
    fn complete_branch(&mut self, from: NodeId, to: NodeId) {
        let transition = *self.transition(from);
        match transition.effects[1] {
            Effect::Return => {
                self.at = to;
                if !self.fold_return(to) {
                    self.cross(Role::Return, to, 0);
                }
            }
            Effect::IndirectCall => {
                self.at = to;
                let callee = self.blocks.callee(to);
                self.enter(to, callee, transition.next[0]);
            }
            Effect::IndirectJump => {
                self.at = to;
                if self.blocks.is_crossing(from, to) {
                    self.cross(Role::Jump, to, 0);
                }
            }
            _ => self.complete(to, false),
        }
    }

    fn cache_transition(&mut self, is_taken: bool) {
        let (from, node) = (self.at, *self.blocks.get(self.at));
        let Some(branch) = node.branch else { return };
        let mut transition =
            Transition { instructions: node.range.instructions, ..*self.transition(from) };
        // A link holds only within one image's mapping, and a switch of threads needs a step.
        let mut link = |walker: &mut Self, is_taken: bool| {
            let (to, is_fixed) = walker.blocks.follow(from, is_taken);
            transition.next[usize::from(is_taken)] = to;
            (is_fixed && !walker.is_switch(to)).then_some(to)
        };
        let jump = |walker: &Self, to| {
            if walker.blocks.is_crossing(from, to) { Effect::Cross } else { Effect::None }
        };
        let effect = match (branch.kind, is_taken, branch.target.is_some()) {
            (_, false, _) if node.must_branch() => None,
            (BranchKind::Waypoint, ..) => {
                let to = link(self, false);
                transition.next[1] = transition.next[0];
                to.map(|to| jump(self, to))
            }
            (_, false, _) | (BranchKind::Jump, _, true) => {
                link(self, is_taken).map(|to| jump(self, to))
            }
            (BranchKind::Call, _, true) => link(self, false).and(link(self, true)).map(|to| {
                transition.callee = self.blocks.callee(to);
                Effect::Call
            }),
            (BranchKind::Call, ..) => link(self, false).map(|_| Effect::IndirectCall),
            (BranchKind::Jump, ..) => Some(Effect::IndirectJump),
            (BranchKind::Return, ..) => Some(Effect::Return),
            _ => None,
        };
        transition.effects[usize::from(is_taken)] = effect.unwrap_or(Effect::Other);
        if self.transitions.len() <= from as usize {
            self.transitions.resize(from as usize + 1024, NOT_CACHED);
        }
        self.transitions[from as usize] = transition;
    }
}
