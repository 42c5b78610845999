//! The fast path: remembers where each run of branch bits leads from each block.
//!
//! Bits travel as in a PT packet: oldest highest, behind a leading 1 that marks their number.

use super::blocks::{NOWHERE, NodeId};
use super::steps::MAX_UNTRACED_BLOCKS;
use super::{Detail, Walker};
use crate::{BranchKind, Function, Gap, Role};

const MAX_BITS: u32 = 6;
const NO_BITS: u32 = 1;
const TABLE_BITS: u32 = 16;
const MAX_BLOCKS: u32 = 64;

/// What is left to do at the end of a run.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Then {
    /// Take the next branch the slow way.
    #[default]
    Decide,
    /// The bits are used up.
    Rest,
    /// The run ended with a direct call.
    Call,
    /// The run ended with a return that took a bit.
    Return,
}

#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Run {
    /// The first block and the bits. No key is 0.
    key: u32,
    /// The block after the run; for a return, the block that it ends.
    next: NodeId,
    returns_to: NodeId,
    instructions: u16,
    bits_left: u8,
    then: Then,
}

/// Direct-mapped: a run that is pushed out is learnt again.
pub(super) struct Runs(Box<[Run; 1 << TABLE_BITS]>);

impl Default for Runs {
    fn default() -> Self {
        Self(super::table())
    }
}

/// The oldest of `bits`, and the others.
#[inline(always)]
fn split(bits: u32) -> (bool, u32) {
    let oldest = 1 << bits.ilog2() >> 1;
    (bits & oldest != 0, bits & (oldest - 1) | oldest)
}

impl Walker<'_> {
    /// Takes `count` branch decisions from the low end of `bits`, the oldest being the highest.
    ///
    /// Returns how many are left when a branch needs its target, or the flow is lost.
    #[inline]
    pub fn branches(&mut self, bits: u64, mut count: u32) -> u32 {
        while count > 0 && self.is_following() {
            let some = count.min(MAX_BITS);
            count -= some;
            count += self
                .marked_branches((bits >> count) as u32 & ((1 << some) - 1) | 1 << some)
                .ilog2();
        }
        count
    }

    /// Takes one to six decisions behind a leading 1, and returns what is left in the same form.
    #[inline(always)]
    pub(crate) fn marked_branches(&mut self, mut bits: u32) -> u32 {
        if self.detail != Detail::Profile {
            return self.decide_all(bits);
        }
        for _ in 0..MAX_UNTRACED_BLOCKS {
            let run = self.run(bits);
            self.instructions += u64::from(run.instructions);
            self.at = run.next;
            if run.then == Then::Rest {
                self.time = self.due;
                return NO_BITS;
            }
            self.time = if u32::from(run.bits_left) == bits { self.time } else { self.due };
            bits = run.bits_left.into();
            match run.then {
                Then::Call => self.finish_call(&run),
                Then::Return => self.finish_return(),
                _ => bits = self.decide_one(bits),
            }
            if bits == NO_BITS || !self.is_following() {
                return bits;
            }
        }
        self.gap(Gap::Loop);
        bits
    }

    /// Takes the next indirect branch of x86 code to `address`. False if none comes next.
    #[inline(always)]
    pub(crate) fn jump_to(&mut self, address: u64) -> bool {
        self.run_to_decision(|_| false);
        let node = self.blocks.get(self.at);
        if node.takes_bit || !self.is_following() {
            return false;
        }
        let mode = node.range.mode;
        self.leave_block();
        self.goto(address, mode);
        true
    }

    #[inline(always)]
    fn finish_call(&mut self, run: &Run) {
        self.calls += 1;
        self.returns.push(run.returns_to);
        self.fold_call(self.blocks.get(run.next).function, run.returns_to);
    }

    #[inline(always)]
    fn finish_return(&mut self) {
        let to = self.returns.pop();
        if to == NOWHERE {
            return self.gap(Gap::UnknownReturn);
        }
        self.at = to;
        if !self.fold_return(to) {
            self.cross(Role::Return, to, 0);
        }
    }

    #[inline(never)]
    fn decide_one(&mut self, bits: u32) -> u32 {
        let (bit, rest) = split(bits);
        if self.decide(bit) { rest } else { bits }
    }

    #[inline(never)]
    fn decide_all(&mut self, mut bits: u32) -> u32 {
        while bits != NO_BITS && self.is_following() {
            bits = self.decide_one(bits);
        }
        bits
    }

    #[inline(always)]
    fn run(&mut self, bits: u32) -> Run {
        let key = self.at << 7 | bits;
        let slot = (self.at.wrapping_mul(9) ^ (bits.wrapping_mul(0x9e37_79b1) >> 16)) as usize;
        let slot = slot & ((1 << TABLE_BITS) - 1);
        if self.runs.0[slot].key != key {
            self.runs.0[slot] = Run { key, ..self.learn(bits) };
        }
        self.runs.0[slot]
    }

    /// Goes as far as `bits` lead without touching any stack but at the last branch.
    #[inline(never)]
    fn learn(&mut self, mut bits: u32) -> Run {
        let mut run = Run { next: self.at, bits_left: bits as u8, ..Run::default() };
        for _ in 0..MAX_BLOCKS {
            let (from, node) = (run.next, *self.blocks.get(run.next));
            let (bit, rest) = split(bits);
            let is_taken = bit || !node.takes_bit;
            let branch = node.branch.filter(|it| is_taken && it.kind != BranchKind::Waypoint);
            let mut longer =
                Run { instructions: run.instructions + node.range.instructions, ..run };
            if let Some(branch) = branch.filter(|branch| branch.target.is_none()) {
                let is_plain = branch.role == Role::Return && branch.uses_return_stack;
                let is_compressed = is_plain && bit && !node.takes_bit;
                let returned = Run { bits_left: rest as u8, then: Then::Return, ..longer };
                return if is_compressed { returned } else { run };
            }
            if node.range.instructions == 0 || !is_taken && node.must_branch() {
                break;
            }
            bits = if node.takes_bit { rest } else { bits };
            let is_fixed;
            (longer.next, is_fixed) = self.blocks.follow(from, branch.is_some());
            longer.bits_left = bits as u8;
            if !is_fixed || self.is_switch(longer.next) {
                break;
            }
            match branch.map(|branch| (branch.kind, branch.role)) {
                Some((BranchKind::Call, Role::Call)) => {
                    let (returns_to, is_fixed) = self.blocks.follow(from, false);
                    let is_numbered =
                        self.blocks.landing(longer.next).function != Function::UNKNOWN;
                    let called = Run { returns_to, then: Then::Call, ..longer };
                    return if is_fixed && is_numbered { called } else { run };
                }
                None | Some((BranchKind::Jump, _))
                    if !self.blocks.is_crossing(from, longer.next) => {}
                _ => break,
            }
            run = longer;
            if bits == NO_BITS {
                return Run { then: Then::Rest, ..run };
            }
        }
        run
    }
}
