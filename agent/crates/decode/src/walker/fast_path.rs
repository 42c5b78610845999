//! The fast path for x86: takes a whole [run](super::run_cache) for each look-up.
//!
//! Between two timing packets the clock stands still, so a call that returns before the next has
//! only to be counted. Such calls wait on a small stack that is pushed and popped with no jump that
//! depends on the trace. Before anything else touches the walker, those still open are
//! [committed](Walker::commit) to its real stacks. When every call is to be reported, each return
//! commits as well. [Single-stepping](super::single_step) defines the result.

use std::hint::select_unpredictable;

use super::blocks::{NOWHERE, NodeId};
use super::multi_step::MAX_UNTRACED_BLOCKS;
use super::run_cache::{BITS, Effect, NODE_SHIFT, Run, Then, slot, split};
use super::{Detail, Walker};
use crate::stack::{EntryKind, Frame, Link};
use crate::{Gap, Role};

const MAX_BITS: u32 = 6;
const MAX_UNCOMMITTED: usize = 60;

pub(super) struct UncommittedCalls {
    /// From index 1 on.
    calls: [Effect; 64],
    len: usize,
}

impl UncommittedCalls {
    pub const EMPTY: Self = Self { calls: [Effect(0); 64], len: 0 };
}

/// The bits of a one-byte TNT packet, and 0 for any other first byte.
static SHORT_TNT: [u8; 256] = {
    let (mut bits, mut byte) = ([0; 256], 4);
    while byte < 256 {
        bits[byte] = (byte / 2) as u8;
        byte += 2;
    }
    bits
};

impl Walker<'_> {
    /// Takes `count` branch decisions from the low end of `bits`, the oldest being the highest.
    ///
    /// Returns how many are left when a branch needs its target, or the flow is lost.
    pub(crate) fn branches(&mut self, bits: u64, mut count: u32) -> u32 {
        while count > 0 && self.is_following() {
            let some = count.min(MAX_BITS);
            count -= some;
            let mut left = (bits >> count) as u32 & ((1 << some) - 1) | 1 << some;
            if self.can_use_fast_path() {
                self.enter_fast_path();
                (left, _) = self.take_runs(left, &[], 0);
                self.commit();
            }
            while left != 0 && self.is_following() {
                left = self.take_linked_jumps(left);
                if left != 0 {
                    left = self.decide_one(left);
                }
            }
            count += left.checked_ilog2().unwrap_or(0);
        }
        count
    }

    pub(crate) fn can_use_fast_path(&self) -> bool {
        matches!(self.detail, Detail::Profile | Detail::Calls) && self.is_following()
    }

    /// Lets time pass, as it is certain that a decision or a target comes next.
    #[inline(always)]
    pub(crate) fn enter_fast_path(&mut self) {
        if self.time != self.due {
            self.commit();
            if self.blocks.get(self.at).is_automatic() {
                self.run_to_decision(|_| false);
            }
            self.catch_up();
        }
    }

    /// Takes `bits`, if not 0, and then the one-byte TNT packets from `bytes[at]` on.
    ///
    /// Returns the bits that are left if an indirect branch is in the way, and the next offset.
    #[inline(always)]
    pub(crate) fn take_runs(&mut self, mut bits: u32, bytes: &[u8], mut at: usize) -> (u32, usize) {
        let next_bits =
            |at: usize| bytes.get(at).map_or(0, |it| SHORT_TNT[usize::from(*it)].into());
        let mut stalls = 0;
        while self.is_following() {
            if bits == 0 {
                bits = next_bits(at);
                if bits == 0 {
                    break;
                }
                (at, stalls) = (at + 1, 0);
            }
            let mut key = self.at << NODE_SHIFT | bits;
            let (mut depth, mut instructions, mut calls) =
                (self.uncommitted.len, self.instructions, self.calls);
            let (slots, counts) = (self.run_cache.slots(), self.profile.instant_counts());
            let (uncommitted, started_at) = (&mut self.uncommitted.calls, at);
            let is_done = loop {
                let Run { key: found, next, effect } = slots[slot(slots, key)];
                let top = uncommitted[depth & 63];
                // All ones for a return, which takes the callers of tail calls with it.
                let returns = (effect.0 >> 1 & 1).wrapping_neg();
                let popped = returns & (1 + top.tail_calls() as u64);
                let new_depth = depth.wrapping_add(((effect.0 & 1).wrapping_sub(popped)) as usize);
                if found != key || new_depth > MAX_UNCOMMITTED {
                    break false;
                }
                uncommitted[(depth + 1) & 63] = effect;
                counts[effect.function().index()] += 1;
                instructions += effect.instructions();
                calls += u64::from(effect.has(Effect::CALLS));
                depth = new_depth;
                let is_spent = next & BITS == 0;
                key = next
                    | top.return_key() & returns as u32
                    | select_unpredictable(is_spent, next_bits(at), 0);
                if key & BITS == 0 {
                    break true;
                }
                at += usize::from(is_spent);
            };
            (self.uncommitted.len, self.instructions, self.calls) = (depth, instructions, calls);
            self.at = key >> NODE_SHIFT;
            if is_done {
                return (0, at);
            }
            stalls = if at == started_at { stalls + 1 } else { 0 };
            let must_wait;
            (bits, must_wait) = self.take_slowly(key, stalls > MAX_UNTRACED_BLOCKS);
            if must_wait {
                break;
            }
        }
        (bits, at)
    }

    /// Takes a run that is new, unusual, or returns from a call that is not uncommitted. Gives the bits
    /// that are left, and whether they have to wait for a target.
    #[inline(never)]
    fn take_slowly(&mut self, key: u32, is_stuck: bool) -> (u32, bool) {
        let run = self.find_run(key);
        self.apply(run.effect);
        let bits = run.next & BITS;
        if run.effect.has(Effect::RETURNS) {
            self.take_return();
            return (bits, false);
        }
        self.at = run.next >> NODE_SHIFT;
        match run.is_unusual().then(|| run.effect.then()) {
            Some(Then::Wait) => return (bits, true),
            Some(Then::Step) => {
                self.commit();
                return (self.decide_one(bits), false);
            }
            Some(Then::Cross) => self.take_crossing(true),
            _ => {}
        }
        if is_stuck && bits != 0 {
            self.commit();
            self.gap(Gap::Loop);
        }
        (bits, false)
    }

    /// All of an effect but its return.
    #[inline(always)]
    pub(super) fn apply(&mut self, effect: Effect) {
        if self.uncommitted.len >= MAX_UNCOMMITTED {
            self.commit();
        }
        self.uncommitted.calls[(self.uncommitted.len + 1) & 63] = effect;
        self.uncommitted.len += usize::from(effect.has(Effect::PUSHES));
        self.profile.instant_counts()[effect.function().index()] += 1;
        self.instructions += effect.instructions();
        self.calls += u64::from(effect.has(Effect::CALLS));
    }

    #[inline(always)]
    fn pop_uncommitted(&mut self) -> Option<NodeId> {
        let top = self.uncommitted.calls[self.uncommitted.len & 63];
        self.uncommitted.len = self.uncommitted.len.checked_sub(1 + top.tail_calls())?;
        Some(top.return_key() >> NODE_SHIFT)
    }

    /// Pops the newest uncommitted call, if that returns to `to`.
    #[inline(always)]
    pub(super) fn pop_uncommitted_to(&mut self, to: NodeId) -> bool {
        self.uncommitted.calls[self.uncommitted.len & 63].return_key() >> NODE_SHIFT == to
            && self.pop_uncommitted().is_some()
    }

    #[inline(always)]
    fn take_return(&mut self) {
        if self.detail != Detail::Profile {
            self.commit();
        }
        if let Some(to) = self.pop_uncommitted() {
            return self.at = to;
        }
        match self.returns.pop_expected() {
            NOWHERE => self.gap(Gap::UnknownReturn),
            to => self.return_to(to),
        }
    }

    #[inline(always)]
    pub(super) fn return_to(&mut self, to: NodeId) {
        self.at = to;
        if !self.fold_return(to) {
            self.cross(Role::Return, to, 0);
        }
    }

    /// A jump has just arrived in another function.
    pub(super) fn take_crossing(&mut self, is_direct: bool) {
        let (to, len) = (self.blocks.destination(self.at), self.uncommitted.len);
        let top = self.uncommitted.calls[len & 63];
        let is_plain = (1..MAX_UNCOMMITTED).contains(&len)
            && top.tail_calls() < 3
            && !top.function().is_stub();
        if is_plain && to.entry_kind == EntryKind::Entry && Effect::fits(to.function) {
            let chain = &self.uncommitted.calls[len - top.tail_calls()..=len];
            if chain.iter().all(|call| call.function() != to.function) {
                self.profile.make_room(to.function);
                return self.apply(top.tail_call(to.function));
            }
        }
        self.commit();
        if is_direct { self.cross_directly(self.at) } else { self.cross(Role::Jump, self.at, 0) }
    }

    /// Moves the uncommitted calls to the real stacks.
    #[inline(always)]
    pub(crate) fn commit(&mut self) {
        if self.uncommitted.len > 0 {
            self.commit_some();
        }
    }

    #[inline(never)]
    fn commit_some(&mut self) {
        for index in 1..=std::mem::take(&mut self.uncommitted.len) {
            let call = self.uncommitted.calls[index & 63];
            let (function, returns_to) = (call.function(), call.return_key() >> NODE_SHIFT);
            self.profile.instant_counts()[function.index()] -= 1;
            if call.tail_calls() > 0 {
                self.frames.push(Frame::new(function, Link::Tail, 0, self.time));
            } else {
                self.returns.push(returns_to);
                self.fold_call(function, returns_to);
            }
        }
    }

    #[inline(never)]
    fn decide_one(&mut self, bits: u32) -> u32 {
        let (bit, rest) = split(bits);
        if self.decide(bit) { rest } else { bits }
    }
}
