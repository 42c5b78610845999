//! Remembers where each run of branch bits leads from each block of x86 code.
//!
//! Bits travel as in a TNT packet: oldest highest, behind a leading 1 that marks their number. A
//! run makes at most one call, and ends at a return whose call it has not seen. With no bits at
//! all, it leads through the next indirect branch.

use super::blocks::NodeId;
use super::table::table;
use super::{Detail, Walker};
use crate::{BranchKind, Function, Role};

/// A block and up to six bits make a key.
pub(super) const BITS: u32 = 0x7f;
pub(super) const NODE_SHIFT: u32 = 7;
/// On the key of a run that needs more than its [`Effect`], so that one test finds those and misses.
const UNUSUAL: u32 = 1 << 31;

const FIRST_SIZE: usize = 1 << 10;
const LAST_SIZE: usize = 1 << 20;
const MAX_BLOCKS: u32 = 64;

/// What a run does to the stacks and counts, packed so that a call can be pushed as it is.
///
/// From the top: 10 bits of instructions, 22 of the function that is called, 2 that count tail
/// calls, 23 of the block that it returns to, and flags.
#[derive(Clone, Copy, Default)]
pub(super) struct Effect(pub u64);

impl Effect {
    /// The call has not returned by the end of the run.
    pub const PUSHES: u64 = 1;
    pub const RETURNS: u64 = 1 << 1;

    pub const CALLS: u64 = 1 << 3;
    /// The function that is called is wherever the indirect branch goes.
    pub const CALLS_TARGET: u64 = 1 << 4;
    const MAX_INSTRUCTIONS: u64 = (1 << 10) - 1;
    const FUNCTION: u64 = ((1 << 22) - 1) << 32;

    #[inline(always)]
    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub fn instructions(self) -> u64 {
        self.0 >> 54
    }

    #[inline(always)]
    pub fn function(self) -> Function {
        Function(((self.0 & Self::FUNCTION) >> 32) as u32)
    }

    /// `function` must [fit](Self::fits).
    #[inline(always)]
    pub fn with_function(self, function: Function) -> Self {
        Self(self.0 & !Self::FUNCTION | u64::from(function.0) << 32)
    }

    #[inline(always)]
    pub fn fits(function: Function) -> bool {
        function.0 >> 22 == 0
    }

    /// The block to return to, as in a key.
    #[inline(always)]
    pub fn return_key(self) -> u32 {
        self.0 as u32 & !BITS & !(3 << 30)
    }

    /// On a stack: how many tail calls in a row have led here, of up to three.
    #[inline(always)]
    pub fn tail_calls(self) -> usize {
        (self.0 as u32 >> 30) as usize
    }

    pub fn tail_call(self, function: Function) -> Self {
        let count = (self.tail_calls() as u64 + 1) << 30;
        Self(u64::from(self.return_key()) | count | Self::PUSHES).with_function(function)
    }

    fn with_call(self, function: Function, returns_to: NodeId) -> Self {
        let call = u64::from(returns_to << NODE_SHIFT) | Self::PUSHES | Self::CALLS;
        Self(self.0 | call).with_function(function)
    }

    #[inline(always)]
    pub fn then(self) -> Then {
        [Then::Step, Then::Cross, Then::Wait, Then::Onward][(self.0 >> 5 & 3) as usize]
    }
}

/// What follows an unusual run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Then {
    /// The next branch has to be taken the slow way.
    Step,
    /// The run ended with a jump to another function.
    Cross,
    /// An indirect branch comes next, and the bits that are left follow its target.
    Wait,
    /// The indirect branch is further on.
    Onward,
}

#[derive(Clone, Copy, Default)]
#[repr(align(16))]
pub(super) struct Run {
    /// No key is 0.
    pub key: u32,
    /// The block after the run, and the bits that are left or 0. After a return, only the bits;
    /// after an indirect branch, the block that it ends.
    pub next: u32,
    pub effect: Effect,
}

impl Run {
    pub fn is_unusual(&self) -> bool {
        self.key & UNUSUAL != 0
    }

    fn followed_by(self, then: Then) -> Self {
        let effect = Effect(self.effect.0 | (then as u64) << 5);
        Self { key: self.key | UNUSUAL, effect, ..self }
    }
}

/// A cache whose size follows the program's, so that it takes no more of the CPU's than it must.
/// A run is in the slot that its key picks, or in the one beside it.
pub(super) struct RunCache {
    slots: Vec<Run>,
    /// Since the table last grew.
    inserted: usize,
}

impl Default for RunCache {
    fn default() -> Self {
        Self { slots: vec![Run::default(); FIRST_SIZE], inserted: 0 }
    }
}

#[inline(always)]
pub(super) fn slot(slots: &[Run], key: u32) -> usize {
    (u64::from(key).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44) as usize & (slots.len() - 1)
}

impl RunCache {
    #[inline(always)]
    pub fn slots(&self) -> &[Run] {
        &self.slots
    }

    fn insert(&mut self, run: Run) {
        let slot = slot(&self.slots, run.key & !UNUSUAL);
        let displaced = std::mem::replace(&mut self.slots[slot], run);
        if displaced.key != 0 {
            self.slots[slot ^ 1] = displaced;
        }
    }

    #[cold]
    fn grow(&mut self) {
        let larger = table(4 * self.slots.len());
        let old = std::mem::replace(&mut self.slots, larger);
        old.into_iter().filter(|run| run.key != 0).for_each(|run| self.insert(run));
        self.inserted = 0;
    }
}

/// The oldest of `bits`, and the others or 0.
#[inline(always)]
pub(super) fn split(bits: u32) -> (bool, u32) {
    let oldest = 1 << bits.ilog2() >> 1;
    (bits & oldest != 0, if oldest > 1 { bits & (oldest - 1) | oldest } else { 0 })
}

impl Walker<'_> {
    /// The run for a key that the first look did not settle.
    #[inline(always)]
    pub(super) fn find_run(&mut self, key: u32) -> Run {
        let slot = slot(&self.run_cache.slots, key);
        if self.run_cache.slots[slot].key & !UNUSUAL == key {
            self.run_cache.slots[slot]
        } else if self.run_cache.slots[slot ^ 1].key & !UNUSUAL == key {
            self.run_cache.slots.swap(slot, slot ^ 1);
            self.run_cache.slots[slot]
        } else {
            self.add_run(key)
        }
    }

    #[inline(never)]
    fn add_run(&mut self, key: u32) -> Run {
        let run = self.build_run(key);
        self.run_cache.inserted += 1;
        if self.run_cache.inserted > self.run_cache.slots.len() / 2
            && self.run_cache.slots.len() < LAST_SIZE
        {
            self.run_cache.grow();
        }
        self.profile.make_room(run.effect.function());
        self.run_cache.insert(run);
        run
    }

    fn build_run(&mut self, key: u32) -> Run {
        let mut run = Run { key, next: key, effect: Effect::default() };
        let wants_target = key & BITS == 0;
        let end = |run: Run| if wants_target { run.followed_by(Then::Onward) } else { run };
        for _ in 0..MAX_BLOCKS {
            let (from, bits) = (run.next >> NODE_SHIFT, run.next & BITS);
            if bits == 0 && !wants_target {
                return run;
            }
            let node = self.blocks.get(from);
            let (instructions, takes_bit) = (u64::from(node.range.instructions), node.takes_bit);
            if instructions == 0
                || run.effect.instructions() + instructions > Effect::MAX_INSTRUCTIONS
                || takes_bit && wants_target
            {
                break;
            }
            let (bit, rest) = if wants_target { (false, 0) } else { split(bits) };
            let mut effect = Effect(run.effect.0 + (instructions << 54));
            let branch = node.branch.filter(|_| bit || !takes_bit);
            let is_direct = branch.is_none_or(|branch| branch.target.is_some());
            let what = branch.map(|branch| (branch.kind, branch.role, branch.uses_return_stack));
            let next = match what {
                Some((BranchKind::Return, Role::Return, true)) if wants_target => {
                    let returned = Run { effect: Effect(effect.0 | Effect::RETURNS), ..run };
                    return if effect.has(Effect::CALLS) { end(run) } else { returned };
                }
                Some((BranchKind::Return, Role::Return, true))
                    if bit && effect.has(Effect::PUSHES) =>
                {
                    if self.detail != Detail::Profile {
                        return run;
                    }
                    effect.0 &= !Effect::PUSHES;
                    effect.return_key() | rest
                }
                Some((BranchKind::Return, Role::Return, true)) if bit => {
                    let run = Run { key, next: rest, effect: Effect(effect.0 | Effect::RETURNS) };
                    return if self.detail == Detail::Profile {
                        run
                    } else {
                        run.followed_by(Then::Step)
                    };
                }
                Some((BranchKind::Call | BranchKind::Jump, ..)) if !is_direct && !wants_target => {
                    return run.followed_by(Then::Wait);
                }
                Some((BranchKind::Call, Role::Call, true)) => {
                    if effect.has(Effect::CALLS) {
                        return end(run);
                    }
                    let (returns_to, true) = self.blocks.follow(from, false) else { break };
                    if !is_direct {
                        let effect = effect.with_call(Function::UNKNOWN, returns_to);
                        return Run { effect: Effect(effect.0 | Effect::CALLS_TARGET), ..run };
                    }
                    let (to, true) = self.blocks.follow(from, true) else { break };
                    let function = self.blocks.destination(to).function;
                    if !Effect::fits(function) || self.is_switch(to) {
                        break;
                    }
                    effect = effect.with_call(function, returns_to);
                    to << NODE_SHIFT | bits
                }
                Some((BranchKind::Jump, ..)) if !is_direct => {
                    let is_through_stub = effect.has(Effect::PUSHES) && effect.function().is_stub();
                    let flag = if is_through_stub { Effect::CALLS_TARGET } else { 0 };
                    return Run { effect: Effect(effect.0 | flag), ..run };
                }
                None | Some((BranchKind::Jump, ..)) => {
                    let (to, true) = self.blocks.follow(from, branch.is_some()) else { break };
                    let next = to << NODE_SHIFT | if takes_bit { rest } else { bits };
                    if self.is_switch(to) {
                        break;
                    } else if self.blocks.is_crossing(from, to) {
                        return Run { key, next, effect }.followed_by(Then::Cross);
                    }
                    next
                }
                _ => break,
            };
            run = Run { key, next, effect };
        }
        if run.next & BITS == 0 && !wants_target { run } else { run.followed_by(Then::Step) }
    }
}
