//! Code, classified once and kept as a graph of blocks.

mod build;

use rustc_hash::FxHashMap;

use self::build::Extents;
use super::node::Node;
use super::table::table;
use crate::sideband::Region;
use crate::stack::{Destination, EntryKind};
use crate::{Function, ImageId, Mode, Sideband, Space};

/// An index into [`Blocks`].
pub(super) type NodeId = u32;
/// Stands for no block: the position is unknown, or a link has not been followed yet.
pub(super) const NOWHERE: NodeId = 0;
/// The position between a branch and the packet that says where it went.
pub(super) const PENDING: NodeId = 1;

const RECENT_BITS: u32 = 13;

#[derive(Clone, Copy)]
struct Owner {
    /// Equal for two blocks of one function, or of one region's unnamed code.
    place: u32,
    function: Function,
}

impl Owner {
    const NONE: Self = Self { place: 0, function: Function::UNKNOWN };
}

/// Eleven bits.
#[inline(always)]
fn mode_tag(mode: Mode) -> u32 {
    (mode.isa as u32) << 8 | u32::from(mode.options)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C, packed(4))]
struct Key {
    address: u64,
    /// The region and the mode.
    rest: u32,
}

/// A recent answer of [`Blocks::find`]. Tags start at 1.
#[derive(Clone, Copy, Default)]
struct Recent {
    address: u64,
    tag: u32,
    node: NodeId,
}

/// Blocks belong to regions, not to processes, so threads, forks and the kernel share them.
pub(super) struct Blocks<'a> {
    sideband: &'a Sideband,
    nodes: Vec<Node>,
    /// What indirect branches need of each node, kept small enough to stay in the cache.
    owners: Vec<Owner>,
    /// Region 0 is all that is not mapped.
    regions: Vec<Option<Region>>,
    region_numbers: FxHashMap<Region, u32>,
    by_address: FxHashMap<Key, NodeId>,
    space: Space,
    space_tag: u32,
    space_tags: FxHashMap<Space, u32>,
    recent: Box<[Recent; 1 << RECENT_BITS]>,
    last_region: u32,
    extents: Extents,
}

impl<'a> Blocks<'a> {
    pub fn new(sideband: &'a Sideband, space: Space) -> Self {
        let mut blocks = Self {
            sideband,
            nodes: vec![Node::EMPTY; 2],
            regions: vec![None],
            region_numbers: FxHashMap::default(),
            by_address: FxHashMap::default(),
            space,
            space_tag: 0,
            space_tags: FxHashMap::default(),
            recent: table(1 << RECENT_BITS)
                .try_into()
                .unwrap_or_else(|_| unreachable!("the lengths agree")),
            owners: vec![Owner::NONE; 2],
            last_region: 0,
            extents: Extents::default(),
        };
        blocks.set_space(space);
        blocks
    }

    pub fn attach(self, sideband: &Sideband) -> Blocks<'_> {
        let Self {
            nodes,
            owners,
            regions,
            region_numbers,
            by_address,
            space,
            space_tag,
            space_tags,
            recent,
            last_region,
            extents,
            sideband: _,
        } = self;
        Blocks {
            nodes,
            owners,
            regions,
            region_numbers,
            by_address,
            space,
            space_tag,
            space_tags,
            recent,
            last_region,
            extents,
            sideband,
        }
    }

    pub fn count(&self) -> usize {
        self.nodes.len() + self.space_tags.len() + self.regions.len()
    }

    /// Whether it is time to start afresh, to bound memory.
    pub fn is_full(&self) -> bool {
        self.count() > 1 << 20
    }

    pub fn space(&self) -> Space {
        self.space
    }

    pub fn set_space(&mut self, space: Space) {
        let next = self.space_tags.len() as u32 + 1;
        self.space_tag = *self.space_tags.entry(space).or_insert(next) << 11;
        self.space = space;
        self.last_region = 0;
    }

    #[inline(always)]
    pub fn get(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn image(&self, id: NodeId) -> Option<ImageId> {
        Some(self.regions[self.get(id).region as usize]?.image)
    }

    /// Stands for the current space and `mode`. It is never 0.
    #[inline(always)]
    pub fn tag(&self, mode: Mode) -> u32 {
        self.space_tag | mode_tag(mode)
    }

    /// The block that starts at `address` in the current space.
    #[inline(always)]
    pub fn find(&mut self, address: u64, mode: Mode) -> NodeId {
        let tag = self.tag(mode);
        let slot =
            ((address as u32 ^ tag).wrapping_mul(0x9e37_79b1) >> (32 - RECENT_BITS)) as usize;
        let recent = self.recent[slot];
        if recent.address == address && recent.tag == tag {
            return recent.node;
        }
        let node = self.look_up(address, mode);
        self.recent[slot] = Recent { address, tag, node };
        node
    }

    /// The block behind `from`, or at its direct branch's target; and whether that holds in every
    /// space that has `from`.
    #[inline]
    pub fn follow(&mut self, from: NodeId, is_taken: bool) -> (NodeId, bool) {
        match self.get(from).links[usize::from(is_taken)] {
            NOWHERE => self.link(from, is_taken),
            linked => (linked, true),
        }
    }

    fn link(&mut self, from: NodeId, is_taken: bool) -> (NodeId, bool) {
        let node = *self.get(from);
        let target = node.branch.and_then(|branch| branch.target).filter(|_| is_taken);
        let (address, isa) = target.unwrap_or((node.range.end(), node.range.mode.isa));
        let to = self.look_up(address, Mode { isa, ..node.range.mode });
        let regions = [node.region, self.get(to).region];
        let is_fixed = match regions.map(|number| &self.regions[number as usize]) {
            [Some(from), Some(to)] => from == to || from.shared.is_some() && to.shared.is_some(),
            _ => false,
        };
        if is_fixed {
            self.nodes[from as usize].links[usize::from(is_taken)] = to;
        }
        (to, is_fixed)
    }

    /// Whether a jump between these blocks goes to another function, as far as anyone can tell.
    #[inline(always)]
    pub fn is_crossing(&self, from: NodeId, to: NodeId) -> bool {
        !self.is_same_place(from, to) && self.is_leaving(from, to)
    }

    #[inline(always)]
    pub fn is_same_place(&self, from: NodeId, to: NodeId) -> bool {
        self.owners[from as usize].place == self.owners[to as usize].place
    }

    fn is_leaving(&self, from: NodeId, to: NodeId) -> bool {
        let (source, target) = (self.get(from), self.get(to));
        match (source.entry_kind, target.entry_kind) {
            // A stub is only on the way: what counts is where it leads.
            _ if target.function.is_stub() => false,
            (EntryKind::Unnamed, EntryKind::Unnamed) => {
                source.region != target.region && self.image(from) != self.image(to)
            }
            (EntryKind::Unnamed, _) => true,
            (_, EntryKind::Unnamed) => {
                source.function.is_stub() || self.image(from) != self.image(to)
            }
            _ => source.function != target.function,
        }
    }

    /// The function that a call to this block enters.
    #[inline(always)]
    pub fn callee(&mut self, id: NodeId) -> Function {
        if self.owners[id as usize].function == Function::UNKNOWN {
            self.number_unnamed(id);
        }
        self.owners[id as usize].function
    }

    /// The start of a block, as the call stacks see it.
    #[inline(always)]
    pub fn destination(&mut self, id: NodeId) -> Destination {
        if self.get(id).function == Function::UNKNOWN {
            self.number_unnamed(id);
        }
        let node = self.get(id);
        Destination {
            address: node.range.start,
            function: node.function,
            entry_kind: node.entry_kind,
        }
    }

    #[cold]
    fn number_unnamed(&mut self, id: NodeId) {
        let node = &mut self.nodes[id as usize];
        let entry = match self.regions[node.region as usize] {
            Some(region) => (Some(region.image), node.range.start.wrapping_sub(region.bias)),
            None => (None, node.range.start),
        };
        node.function = self.sideband.number(entry, None);
        self.owners[id as usize].function = node.function;
    }
}
