//! The trace hardware's own return stack, against which it leaves out return addresses.

use super::blocks::{NOWHERE, NodeId, PENDING};

/// Intel does not say whether a return that is filtered out pops the stack. This entry suits both:
/// a return that has a TIP pops it, and a compressed one looks past it.
const ALREADY_RETURNED: NodeId = PENDING;

/// More than any hardware keeps: 64 for Intel PT, 15 for CoreSight. An index wraps by itself.
const DEPTH: usize = 256;

pub(super) struct ReturnStack {
    /// Slots above `top` are [`NOWHERE`], unless the ring has come full circle.
    ring: [NodeId; DEPTH],
    top: u8,
}

impl ReturnStack {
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

    /// Like [`pop`](Self::pop), for a return that the hardware did find on its stack.
    #[inline(always)]
    pub fn pop_expected(&mut self) -> NodeId {
        loop {
            match self.pop() {
                ALREADY_RETURNED => {}
                node => return node,
            }
        }
    }

    /// If `node` is on top, its return has happened in code that was filtered out.
    pub fn mark_returned(&mut self, node: NodeId) {
        if let Some(top) = self.entries().next().filter(|top| **top == node) {
            *top = ALREADY_RETURNED;
        }
    }

    pub fn clear(&mut self) {
        self.slots().for_each(|node| *node = NOWHERE);
    }

    /// Newest first.
    pub fn entries(&mut self) -> impl Iterator<Item = &mut NodeId> {
        self.slots().filter(|node| **node != ALREADY_RETURNED)
    }

    fn slots(&mut self) -> impl Iterator<Item = &mut NodeId> {
        let (newer, older) = self.ring.split_at_mut(usize::from(self.top) + 1);
        newer.iter_mut().rev().chain(older.iter_mut().rev()).take_while(|node| **node != NOWHERE)
    }
}
