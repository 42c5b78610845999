//! Several [steps](super::single_step) at a time: to an address, or to the next branch that is traced.

use super::{Block, Walker};
use crate::{BranchKind, Gap, Mode, Range, Special};

/// Code that passes this many blocks without needing the trace is taken to be going in circles.
pub(super) const MAX_UNTRACED_BLOCKS: u32 = 1024;

impl Walker<'_> {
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

    /// The address of the next `special` instruction from `start` on, if the code alone leads there.
    pub(crate) fn find_special(&mut self, special: Special, start: u64, mode: Mode) -> Option<u64> {
        let mut id = self.blocks.find(start, mode);
        for _ in 0..MAX_UNTRACED_BLOCKS {
            let node = self.blocks.get(id);
            if node.special == Some(special) {
                return Some(node.last_address());
            } else if !node.is_automatic() {
                break;
            }
            (id, _) = self.blocks.follow(id, true);
        }
        None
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
                if is_straight {
                    self.gap(Gap::Mismatch)
                } else {
                    self.mismatch_at_branch()
                }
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

    /// Runs to the next block that needs the trace, or that `stops_before` chooses.
    pub(crate) fn run_to_decision(&mut self, stops_before: impl Fn(&Block) -> bool) {
        for _ in 0..MAX_UNTRACED_BLOCKS {
            let node = self.blocks.get(self.at);

            if node.range.instructions == 0 {
                return self.step(true);
            } else if !node.is_automatic() || stops_before(&node.block()) {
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
            self.mismatch_at_branch();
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
            return self.mismatch_at_branch();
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
