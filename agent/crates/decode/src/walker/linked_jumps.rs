//! The short cut for x86 when every block is to be reported: conditional jumps within one function.
//!
//! The [steps](super::single_step) define the result.

use super::blocks::NOWHERE;
use super::run_cache::split;
use super::{Detail, Walker};
use crate::event::Event;
use crate::{BranchKind, Taken};

impl Walker<'_> {
    /// Takes as many of `bits` as need no more than a known link, and returns the others or 0.
    #[inline]
    pub(super) fn take_linked_jumps(&mut self, mut bits: u32) -> u32 {
        if self.detail < Detail::Ranges || self.time != self.due || self.time != self.emitted.0 {
            return bits;
        }
        while bits != 0 {
            let (node, (is_taken, rest)) = (self.blocks.get(self.at), split(bits));
            let to = node.links[usize::from(is_taken)];
            if !node.takes_bit || to == NOWHERE || !self.blocks.is_same_place(self.at, to) {
                break;
            }
            self.instructions += u64::from(node.range.instructions);
            self.batch.events.push(Event::Range(node.range));
            if self.detail == Detail::Blocks && is_taken {
                self.batch.events.push(Event::Branch(Taken {
                    from: node.last_address(),
                    to: self.blocks.get(to).range.start,
                    kind: Some(BranchKind::Jump),
                    is_conditional: true,
                    in_transaction: self.in_transaction,
                    ..Taken::default()
                }));
            }
            (self.at, bits) = (to, rest);
        }
        bits
    }
}
