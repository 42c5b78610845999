//! A walker between two rounds of live decoding, while the sideband grows.
//!
//! Its place in the flow is kept apart from what it has cached about the code, so that a program which
//! moves between CPUs is cached once for each decoding thread, not once for each CPU.

use super::atoms::Transition;
use super::blocks::{Blocks, NodeId, PENDING};
use super::context::ThreadTracker;
use super::return_stack::ReturnStack;
use super::run_cache::RunCache;
use super::target_cache::TargetCache;
use super::{Detail, PendingBranch, Walker};
use crate::{Cause, Function, Mode, Profile, Range, Sideband, Source, Space};

/// What walkers with one sideband and one [`Detail`] have cached about the code.
pub struct CodeCache {
    pub(super) blocks: Blocks<'static>,
    pub(super) run_cache: RunCache,
    pub(super) target_cache: TargetCache,
    pub(super) transitions: Vec<Transition>,
    /// It has room for every function in the run and target caches.
    pub(super) profile: Profile,
}

impl Default for CodeCache {
    fn default() -> Self {
        let (run_cache, target_cache, transitions, mut profile): (_, _, _, Profile) =
            Default::default();
        profile.make_room(Function::UNKNOWN);
        Self {
            blocks: Blocks::new(Sideband::empty(), Space::default()),
            run_cache,
            target_cache,
            transitions,
            profile,
        }
    }
}

impl CodeCache {
    pub fn blocks(&self) -> usize {
        self.blocks.count()
    }
}

/// A walker's place in the flow.
pub struct SuspendedWalker {
    at: NodeId,
    pending: PendingBranch,
    returns: ReturnStack,
    /// The blocks that those three refer to, since another [`CodeCache`] numbers them differently.
    ranges: Vec<Range>,
    space: Space,
    mode: Mode,
    times: (u64, u64),
    counts: (u64, u64),
    tracker: ThreadTracker<'static>,
    arrived_at: Option<u64>,
    cause: Option<Cause>,
    /// `in_transaction`, `is_lost`, `is_tolerant` and `awaits_sync`.
    flags: [bool; 4],
}

impl SuspendedWalker {
    /// Gives a walker that has no flow of its own this one.
    pub fn resume(self, walker: &mut Walker, source: &Source) {
        let switches = source.cpu.map_or(&[][..], |cpu| walker.sideband.switches(cpu));
        walker.tracker = self.tracker.attach(switches, self.arrived_at);
        walker.tracker.switch_address = walker.sideband.switch_address();
        (walker.at, walker.pending, walker.returns) = (self.at, self.pending, self.returns);
        (walker.mode, walker.cause) = (self.mode, self.cause);
        ((walker.time, walker.due), (walker.instructions, walker.calls)) =
            (self.times, self.counts);
        walker.emitted = (walker.time, walker.instructions, walker.calls);
        [walker.in_transaction, walker.is_lost, walker.is_tolerant, walker.awaits_sync] =
            self.flags;
        // The sideband may now know of a change that it did not before.
        walker.deadline = 0;
        walker.blocks.set_space(self.space);
        let (blocks, nodes) = walker.nodes_in_use();
        nodes
            .zip(self.ranges)
            .for_each(|(node, range)| *node = blocks.find(range.start, range.mode));
    }
}

impl<'a> Walker<'a> {
    /// A walker for [`Detail::Profile`] that starts out knowing this much.
    pub fn with_cache(sideband: &'a Sideband, cache: CodeCache) -> Self {
        Self::with(sideband, cache, Detail::Profile, false)
    }

    /// The last batch must have been taken.
    pub fn suspend(mut self) -> (SuspendedWalker, CodeCache) {
        let (blocks, nodes) = self.nodes_in_use();
        let ranges = nodes.map(|node| blocks.get(*node).range).collect();
        let suspended = SuspendedWalker {
            at: self.at,
            pending: self.pending,
            returns: self.returns,
            ranges,
            space: self.blocks.space(),
            mode: self.mode,
            times: (self.time, self.due),
            counts: (self.instructions, self.calls),
            arrived_at: self.tracker.arrived_at(),
            tracker: self.tracker.attach(&[], None),
            cause: self.cause,
            flags: [self.in_transaction, self.is_lost, self.is_tolerant, self.awaits_sync],
        };
        let Self { blocks, run_cache, target_cache, transitions, profile, .. } = self;
        (
            suspended,
            CodeCache {
                blocks: blocks.attach(Sideband::empty()),
                run_cache,
                target_cache,
                transitions,
                profile,
            },
        )
    }

    fn nodes_in_use(&mut self) -> (&mut Blocks<'a>, impl Iterator<Item = &mut NodeId>) {
        let here = match (&mut self.at, &mut self.pending) {
            (&mut PENDING, PendingBranch::Branch(from)) => from,
            (at, _) => at,
        };
        (&mut self.blocks, self.returns.entries().chain(Some(here).filter(|it| **it > PENDING)))
    }
}
