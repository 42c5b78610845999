//! The first sight of a block: its instructions, its region and its function.

use super::{Blocks, Key, NodeId, Owner, mode_tag};
use crate::stack::EntryKind;
use crate::walker::node::Node;
use crate::walker::table::reserve;
use crate::{Extent, Function, ImageId, Mode, Range, Sideband};

const MAX_INSTRUCTIONS: u16 = 255;
const LONGEST_INSTRUCTION: usize = 16;

type Found = Option<(ImageId, Extent, Function)>;

/// Recent answers of the symbol tables. A new block tends to be in the function of the last one,
/// or else near an earlier one.
pub(super) struct Extents {
    last: Found,
    nearby: Vec<Found>,
}

impl Default for Extents {
    fn default() -> Self {
        Self { last: None, nearby: vec![None; 512] }
    }
}

impl Extents {
    fn function_at(
        &mut self,
        sideband: &Sideband,
        image: ImageId,
        offset: u64,
    ) -> Option<(Extent, Function)> {
        let holds = |(other, extent, _): &(ImageId, Extent, Function)| {
            *other == image && (extent.start..extent.end).contains(&offset)
        };
        let nearby = &mut self.nearby[(offset >> 9) as usize % 512];
        let found = self.last.filter(holds).or(nearby.filter(holds)).or_else(|| {
            let extent = sideband.image(image).contents()?.extent(offset)?;
            Some((image, extent, sideband.number((Some(image), extent.entry), Some(&extent))))
        })?;
        (self.last, *nearby) = (Some(found), Some(found));
        Some((found.1, found.2))
    }
}

impl Blocks<'_> {
    #[inline(never)]
    pub(super) fn look_up(&mut self, address: u64, mode: Mode) -> NodeId {
        let region = self.region_of(address);
        let next = self.nodes.len() as NodeId;
        let id = *self
            .by_address
            .entry(Key { address, rest: region << 11 | mode_tag(mode) })
            .or_insert(next);
        if id == next {
            let node = self.build(address, mode, region);
            let place =
                if node.entry_kind == EntryKind::Unnamed { !region } else { node.function.0 };
            self.owners.push(Owner { place, function: node.function });
            if self.nodes.len() == self.nodes.capacity() {
                self.grow();
            }
            self.nodes.push(node);
        }
        id
    }

    #[cold]
    fn grow(&mut self) {
        let len = 8 * self.nodes.len();
        let old = std::mem::replace(&mut self.nodes, reserve(len));
        self.nodes.extend(old);
    }

    fn region_of(&mut self, address: u64) -> u32 {
        let last = self.regions[self.last_region as usize];
        if !last.is_some_and(|region| (region.start..region.end).contains(&address)) {
            let Some(region) = self.sideband.region(self.space, address) else { return 0 };
            self.last_region = *self.region_numbers.entry(region).or_insert_with(|| {
                self.regions.push(Some(region));
                self.regions.len() as u32 - 1
            });
        }
        self.last_region
    }

    fn build(&mut self, start: u64, mode: Mode, number: u32) -> Node {
        let range = Range { start, mode, ..Node::EMPTY.range };
        let mut node = Node { range, region: number, ..Node::EMPTY };
        let Some(region) = self.regions[number as usize] else { return node };
        let limit = usize::from(MAX_INSTRUCTIONS) * LONGEST_INSTRUCTION;
        node.classify(&self.sideband.code(&region, start, limit), MAX_INSTRUCTIONS);
        if node.range.instructions == 0 {
            // The instruction may straddle two mappings.
            node.classify(&self.sideband.read(self.space, start, LONGEST_INSTRUCTION), 1);
        }
        node.takes_bit = node.branch.is_some_and(|it| it.is_conditional || !mode.isa.is_x86());
        let offset = start.wrapping_sub(region.bias);
        if let Some((extent, function)) =
            self.extents.function_at(self.sideband, region.image, offset)
        {
            node.function = function;
            node.entry_kind =
                if offset == extent.entry { EntryKind::Entry } else { EntryKind::Inside };
        }
        node
    }
}
