//! The kernel's changes to its own code.

use std::collections::BTreeSet;

struct TextPoke {
    time: u64,
    address: u64,
    old: Vec<u8>,
    new: Vec<u8>,
}

#[derive(Default)]
pub(super) struct TextPokes {
    in_order: Vec<TextPoke>,
    by_address: BTreeSet<(u64, u32)>,
    longest: u64,
}

impl TextPokes {
    pub fn add(&mut self, time: u64, address: u64, old: &[u8], new: &[u8]) {
        self.by_address.insert((address, self.in_order.len() as u32));
        self.longest = self.longest.max(old.len().max(new.len()) as u64);
        self.in_order.push(TextPoke { time, address, old: old.to_vec(), new: new.to_vec() });
    }

    /// How many have happened by `time`, and when the next does.
    pub fn done(&self, time: u64) -> (u32, u64) {
        let done = self.in_order.partition_point(|text_poke| text_poke.time <= time);
        (done as u32, self.in_order.get(done).map_or(u64::MAX, |text_poke| text_poke.time))
    }

    /// The text pokes that may touch `len` bytes from `address`.
    pub fn near(&self, address: u64, len: usize) -> impl Iterator<Item = u32> {
        let (from, to) = (address.saturating_sub(self.longest), address.saturating_add(len as u64));
        self.by_address.range((from, 0)..(to, 0)).map(|&(_, index)| index)
    }

    /// Makes `code`, copied from `address` at any time, what it was after `done` text pokes. It grows up
    /// to `limit` bytes where a text poke supplies code that the copy lacks, such as a trampoline's.
    pub fn apply(&self, done: u32, address: u64, code: &mut Vec<u8>, limit: usize) {
        let mut near: Vec<u32> = self.near(address, limit).collect();
        near.sort_unstable();
        let (past, future) = near.split_at(near.partition_point(|&index| index < done));
        let text_poke = |index: &u32| &self.in_order[*index as usize];
        let undone =
            future.iter().rev().map(text_poke).map(|text_poke| (text_poke.address, &text_poke.old));
        let redone =
            past.iter().map(text_poke).map(|text_poke| (text_poke.address, &text_poke.new));
        for (start, bytes) in undone.chain(redone) {
            for (at, &byte) in (0..).map(|index| start.wrapping_add(index)).zip(bytes) {
                let at = usize::try_from(at.wrapping_sub(address)).unwrap_or(usize::MAX);
                if let Some(slot) = code.get_mut(at) {
                    *slot = byte;
                } else if at == code.len() && at < limit {
                    code.push(byte);
                }
            }
        }
    }
}
