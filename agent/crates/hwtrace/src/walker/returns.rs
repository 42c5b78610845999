//! The trace hardware's own return stack, against which it leaves out return addresses.

use super::blocks::{NOWHERE, NodeId};

/// More than any hardware keeps: 64 for Intel PT, 15 for CoreSight. An index wraps by itself.
const DEPTH: usize = 256;

pub(super) struct Returns {
    /// Slots above `top` are [`NOWHERE`], unless the ring has come full circle.
    ring: [NodeId; DEPTH],
    top: u8,
}

impl Returns {
    pub const EMPTY: Self = Self { ring: [NOWHERE; DEPTH], top: 0 };

    #[inline(always)]
    pub fn push(&mut self, node: NodeId) {
        self.top = self.top.wrapping_add(1);
        self.ring[usize::from(self.top)] = node;
    }

    /// [`NOWHERE`] if the stack is empty.
    #[inline(always)]
    pub fn pop(&mut self) -> NodeId {
        let node = std::mem::replace(&mut self.ring[usize::from(self.top)], NOWHERE);
        self.top = self.top.wrapping_sub(1);
        node
    }

    pub fn entries(&mut self) -> impl Iterator<Item = &mut NodeId> {
        let (newer, older) = self.ring.split_at_mut(usize::from(self.top) + 1);
        newer.iter_mut().rev().chain(older.iter_mut().rev()).take_while(|node| **node != NOWHERE)
    }
}
