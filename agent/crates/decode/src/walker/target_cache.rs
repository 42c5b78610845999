//! The fast path for x86's indirect branches: remembers what each does for each of its targets.

use super::blocks::NodeId;
use super::run_cache::{Effect, NODE_SHIFT, Then};
use super::table::table;
use super::{Detail, Walker};
use crate::Mode;

const FIRST_SIZE: usize = 1 << 9;
const LAST_SIZE: usize = 1 << 17;
/// More direct calls and tail calls than this before an indirect branch are taken the slow way.
const MAX_RUNS: u32 = 6;

/// From a block, through the next indirect branch, to one target.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct CachedTarget {
    address: u64,
    /// The block, and the space and mode in which the address was looked up. No key is 0.
    key: u64,
    effect: Effect,
    to: NodeId,
    kind: Kind,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    /// A call, or a jump within a function: the effect is all there is to it.
    #[default]
    Plain,
    Return,
    /// A jump to another function.
    Cross,
}

/// Grows and is laid out like [`RunCache`](super::run_cache::RunCache).
pub(super) struct TargetCache {
    slots: Vec<CachedTarget>,
    inserted: usize,
}

impl Default for TargetCache {
    fn default() -> Self {
        Self { slots: table(FIRST_SIZE), inserted: 0 }
    }
}

impl TargetCache {
    #[inline(always)]
    fn slot(&self, address: u64, key: u64) -> usize {
        let mixed = (address ^ key.rotate_left(24)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> 44) as usize & (self.slots.len() - 1)
    }

    fn insert(&mut self, entry: CachedTarget) {
        let slot = self.slot(entry.address, entry.key);
        let displaced = std::mem::replace(&mut self.slots[slot], entry);
        if displaced.key != 0 {
            self.slots[slot ^ 1] = displaced;
        }
    }

    fn add(&mut self, entry: CachedTarget) {
        self.inserted += 1;
        if self.inserted > self.slots.len() / 4 && self.slots.len() < LAST_SIZE {
            let larger = table(4 * self.slots.len());
            let old = std::mem::replace(&mut self.slots, larger);
            old.into_iter().filter(|entry| entry.key != 0).for_each(|entry| self.insert(entry));
        }
        self.insert(entry);
    }
}

impl Walker<'_> {
    /// Takes the next indirect branch to `address`. False if something else comes first.
    #[inline(always)]
    pub(crate) fn take_indirect(&mut self, address: u64, mode: Mode) -> bool {
        let key = self.target_key(mode);
        let entry = &self.target_cache.slots[self.target_cache.slot(address, key)];
        if (entry.address ^ address) | (entry.key ^ key) != 0 {
            return self.find_target(address, mode);
        }
        self.take_cached_target(*entry);
        true
    }

    #[inline(always)]
    fn target_key(&self, mode: Mode) -> u64 {
        u64::from(self.blocks.tag(mode)) << 32 | u64::from(self.at)
    }

    #[inline(always)]
    fn take_cached_target(&mut self, CachedTarget { effect, to, kind, .. }: CachedTarget) {
        self.apply(effect);
        self.at = to;
        if kind == Kind::Plain {
        } else if kind == Kind::Cross {
            self.take_crossing(false);
        } else if self.detail != Detail::Profile || !self.pop_uncommitted_to(to) {
            self.commit();
            self.returns.pop();
            self.return_to(to);
        }
    }

    #[inline(never)]
    fn find_target(&mut self, address: u64, mode: Mode) -> bool {
        if !self.is_following() {
            return false;
        }
        for _ in 0..MAX_RUNS {
            let key = self.target_key(mode);
            let slot = self.target_cache.slot(address, key);
            let is_it = |entry: &CachedTarget| (entry.address, entry.key) == (address, key);
            if is_it(&self.target_cache.slots[slot ^ 1]) {
                self.target_cache.slots.swap(slot, slot ^ 1);
            }
            if is_it(&self.target_cache.slots[slot]) {
                self.take_cached_target(self.target_cache.slots[slot]);
                return true;
            }
            let run = self.find_run(self.at << NODE_SHIFT);
            let next = run.next >> NODE_SHIFT;
            if !run.is_unusual() {
                let to = self.blocks.find(address, mode);
                let Some((effect, kind)) = self.classify_target(run.effect, next, to) else {
                    break;
                };
                let entry = CachedTarget { address, key, effect, to, kind };
                self.target_cache.add(entry);
                self.take_cached_target(entry);
                return true;
            }
            self.apply(run.effect);
            self.at = next;
            match run.effect.then() {
                Then::Cross => self.take_crossing(true),
                Then::Onward => {}
                _ => break,
            }
        }
        self.commit();
        self.run_to_decision(|_| false);
        if self.blocks.get(self.at).takes_bit || !self.is_following() {
            return false;
        }
        self.leave_block();
        self.goto(address, mode);
        true
    }

    /// `effect` is that of the run which ends with the branch of `from`.
    fn classify_target(
        &mut self,
        effect: Effect,
        from: NodeId,
        to: NodeId,
    ) -> Option<(Effect, Kind)> {
        if self.is_switch(to) {
            None
        } else if effect.has(Effect::RETURNS) {
            Some((effect, Kind::Return))
        } else if effect.has(Effect::CALLS_TARGET) {
            let (stub, callee) = (effect.function(), self.blocks.callee(to));
            let keeps_stub = stub.is_stub() && (!callee.is_named() || callee.is_stub());
            let callee =
                Some(if keeps_stub { stub } else { callee }).filter(|it| Effect::fits(*it))?;
            self.profile.make_room(callee);
            Some((effect.with_function(callee), Kind::Plain))
        } else {
            Some((
                effect,
                if self.blocks.is_crossing(from, to) { Kind::Cross } else { Kind::Plain },
            ))
        }
    }
}
