//! A walker between two rounds of live decoding, while the sideband grows.
//!
//! Its place in the flow is kept apart from what it has learnt of the code, so that a program which
//! moves between CPUs is learnt once for each decoding thread, not once for each CPU.

use super::atoms::Hop;
use super::blocks::{Blocks, NodeId, PENDING};
use super::context::Whereabouts;
use super::leaps::Leaps;
use super::returns::Returns;
use super::runs::Runs;
use super::{Cause, Departure, Detail, Walker};
use crate::{Function, Mode, Profile, Range, Sideband, Source, Space};

/// What walkers with one sideband and one [`Detail`] have learnt of the code.
pub struct Learnt {
    pub(super) blocks: Blocks<'static>,
    pub(super) runs: Runs,
    pub(super) leaps: Leaps,
    pub(super) hops: Vec<Hop>,
    /// It has room for every function in the runs and leaps.
    pub(super) profile: Profile,
}

impl Default for Learnt {
    fn default() -> Self {
        let (runs, leaps, hops, mut profile): (_, _, _, Profile) = Default::default();
        profile.make_room(Function::UNKNOWN);
        Self {
            blocks: Blocks::new(Sideband::empty(), Space::default()),
            runs,
            leaps,
            hops,
            profile,
        }
    }
}

impl Learnt {
    pub fn blocks(&self) -> usize {
        self.blocks.count()
    }
}

/// A walker's place in the flow.
pub struct ParkedWalker {
    at: NodeId,
    departure: Departure,
    returns: Returns,
    /// The blocks that those three refer to, since another [`Learnt`] numbers them differently.
    marks: Vec<Range>,
    space: Space,
    mode: Mode,
    times: (u64, u64),
    counts: (u64, u64),
    whereabouts: Whereabouts<'static>,
    arrived_at: Option<u64>,
    cause: Option<Cause>,
    /// `in_transaction`, `is_lost`, `is_tolerant` and `awaits_sync`.
    flags: [bool; 4],
}

impl ParkedWalker {
    /// Gives a walker that has no flow of its own this one.
    pub fn resume(self, walker: &mut Walker, source: &Source) {
        let switches = source.cpu.map_or(&[][..], |cpu| walker.sideband.switches(cpu));
        walker.whereabouts = self.whereabouts.moved(switches, self.arrived_at);
        walker.whereabouts.switch_address = walker.sideband.switch_address();
        (walker.at, walker.departure, walker.returns) = (self.at, self.departure, self.returns);
        (walker.mode, walker.cause) = (self.mode, self.cause);
        ((walker.time, walker.due), (walker.instructions, walker.calls)) =
            (self.times, self.counts);
        walker.told = (walker.time, walker.instructions, walker.calls);
        [walker.in_transaction, walker.is_lost, walker.is_tolerant, walker.awaits_sync] =
            self.flags;
        // The sideband may now know of a change that it did not before.
        walker.deadline = 0;
        walker.blocks.set_space(self.space);
        let (blocks, nodes) = walker.nodes_in_use();
        nodes.zip(self.marks).for_each(|(node, mark)| *node = blocks.find(mark.start, mark.mode));
    }
}

impl<'a> Walker<'a> {
    /// A walker for [`Detail::Profile`] that starts out knowing this much.
    pub fn knowing(sideband: &'a Sideband, learnt: Learnt) -> Self {
        Self::with(sideband, learnt, Detail::Profile, false)
    }

    /// The last batch must have been taken.
    pub fn park(mut self) -> (ParkedWalker, Learnt) {
        let (blocks, nodes) = self.nodes_in_use();
        let marks = nodes.map(|node| blocks.get(*node).range).collect();
        let parked = ParkedWalker {
            at: self.at,
            departure: self.departure,
            returns: self.returns,
            marks,
            space: self.blocks.space(),
            mode: self.mode,
            times: (self.time, self.due),
            counts: (self.instructions, self.calls),
            arrived_at: self.whereabouts.arrived_at(),
            whereabouts: self.whereabouts.moved(&[], None),
            cause: self.cause,
            flags: [self.in_transaction, self.is_lost, self.is_tolerant, self.awaits_sync],
        };
        let Self { blocks, runs, leaps, hops, profile, .. } = self;
        (parked, Learnt { blocks: blocks.moved(Sideband::empty()), runs, leaps, hops, profile })
    }

    fn nodes_in_use(&mut self) -> (&mut Blocks<'a>, impl Iterator<Item = &mut NodeId>) {
        let here = match (&mut self.at, &mut self.departure) {
            (&mut PENDING, Departure::Branch(from)) => from,
            (at, _) => at,
        };
        (&mut self.blocks, self.returns.entries().chain(Some(here).filter(|it| **it > PENDING)))
    }
}
