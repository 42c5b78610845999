//! A walker between two rounds of live decoding, while the sideband grows.

use super::Walker;
use crate::sideband::Switch;
use crate::{Sideband, Source};

/// Keeps the walker's place in the flow, and all that it has learnt of the code.
pub struct ParkedWalker {
    walker: Box<Walker<'static>>,
    arrived_at: Option<u64>,
}

impl ParkedWalker {
    /// `sideband` must be the one that the walker has had all along.
    pub fn resume<'a>(self, sideband: &'a Sideband, source: &Source) -> Walker<'a> {
        let switches = source.cpu.map_or(&[][..], |cpu| sideband.switches(cpu));
        let mut walker = self.walker.moved(sideband, switches, self.arrived_at);
        walker.whereabouts.switch_address = sideband.switch_address();
        walker
    }

    /// The number of blocks that it knows.
    pub fn blocks(&self) -> usize {
        self.walker.blocks.count()
    }
}

impl Walker<'_> {
    pub fn park(self) -> ParkedWalker {
        let arrived_at = self.whereabouts.arrived_at();
        ParkedWalker { walker: Box::new(self.moved(Sideband::empty(), &[], None)), arrived_at }
    }

    fn moved<'a>(
        self,
        sideband: &'a Sideband,
        switches: &'a [Switch],
        arrived_at: Option<u64>,
    ) -> Walker<'a> {
        Walker {
            sideband,
            blocks: self.blocks.moved(sideband),
            whereabouts: self.whereabouts.moved(switches, arrived_at),
            // The sideband may now know of a change that it did not before.
            deadline: 0,
            at: self.at,
            fresh: self.fresh,
            departure: self.departure,
            mode: self.mode,
            time: self.time,
            due: self.due,
            instructions: self.instructions,
            calls: self.calls,
            in_transaction: self.in_transaction,
            returns: self.returns,
            runs: self.runs,
            leaps: self.leaps,
            hops: self.hops,
            frames: self.frames,
            folded: self.folded,
            profile: self.profile,
            detail: self.detail,
            is_logging: self.is_logging,
            batch: self.batch,
            last_len: self.last_len,
            told: self.told,
            cause: self.cause,
            is_lost: self.is_lost,
            is_tolerant: self.is_tolerant,
            awaits_sync: self.awaits_sync,
        }
    }
}
