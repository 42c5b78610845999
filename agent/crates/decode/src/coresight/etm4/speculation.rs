//! Holds trace back until the core has committed to it.
//!
//! A unit may trace instructions that the core has only predicted. Atoms, exceptions, source
//! addresses and Q elements ("P0 elements") are later committed, oldest first, or cancelled, newest
//! first. What stands between them shares their fate, except for what tells time or sync.

use std::collections::VecDeque;

use super::Config;
use super::packet::Packet;

/// Units speculate some hundred elements deep. Past this, the trace is taken to be damaged.
const MAX_WAITING: usize = 4096;

/// The trace commits or cancels elements that it never had, or never resolves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unbalanced;

#[derive(Debug)]
pub struct Speculation {
    config: Config,
    /// Packets with their offsets, oldest first.
    waiting: VecDeque<(usize, Packet)>,
    /// P0 elements in `waiting` that are not committed yet.
    uncommitted: u32,
    /// P0 elements at the front of `waiting` that are.
    committed: u32,
    /// Uncommitted P0 elements from before the sync at which decoding began.
    unseen: u32,
    has_begun: bool,
}

impl Speculation {
    pub fn new(config: Config) -> Self {
        let waiting = VecDeque::new();
        Self { config, waiting, uncommitted: 0, committed: 0, unseen: 0, has_begun: false }
    }

    /// Call [`pop`](Self::pop) until it has nothing before the next push.
    #[inline]
    pub fn push(&mut self, offset: usize, packet: Packet) -> Result<(), Unbalanced> {
        match packet {
            Packet::Commit(count) | Packet::Cycles { commit: count, .. } => self.commit(count),
            Packet::Cancel { atoms, count, mispredict } => {
                if atoms.count > 0 {
                    self.add(offset, Packet::Atoms(atoms))?;
                }
                self.cancel(count)?;
                if mispredict { self.mispredict() } else { Ok(()) }
            }
            Packet::TraceInfo { speculation, .. } if !self.has_begun => {
                (self.has_begun, self.unseen) = (true, speculation);
                self.add(offset, packet)
            }
            Packet::Sync | Packet::Ignore | Packet::Event(_) | Packet::TimestampMarker => Ok(()),
            _ => self.add(offset, packet),
        }
    }

    /// The oldest packet that nothing can take back any more.
    #[inline]
    pub fn pop(&mut self) -> Option<(usize, Packet)> {
        let &(offset, packet) = self.waiting.front()?;
        let weight = self.weight(&packet);
        match packet {
            Packet::Atoms(atoms) if (1..weight).contains(&self.committed) => {
                let (oldest, rest) = atoms.split(std::mem::take(&mut self.committed));
                self.waiting[0].1 = Packet::Atoms(rest);
                return Some((offset, Packet::Atoms(oldest)));
            }
            _ if weight > self.committed => return None,
            // An address or context falls with the unseen element before it.
            _ if self.unseen > 0 && !outlives_cancel(&packet) => return None,
            _ => self.committed -= weight,
        }
        self.waiting.pop_front()
    }

    fn weight(&self, packet: &Packet) -> u32 {
        match packet {
            Packet::Atoms(atoms) => atoms.count,
            Packet::Exception { .. } | Packet::SourceAddress(_) | Packet::Q { .. } => 1,
            Packet::CoreReset => 1,
            Packet::TransactionStart => self.config.transaction_start_is_p0.into(),
            _ => 0,
        }
    }

    #[inline]
    fn add(&mut self, offset: usize, packet: Packet) -> Result<(), Unbalanced> {
        if self.waiting.len() == MAX_WAITING {
            return Err(Unbalanced);
        }
        match (self.waiting.back_mut(), packet) {
            (Some((_, Packet::Atoms(last))), Packet::Atoms(new))
                if last.count + new.count < u32::BITS =>
            {
                (last.bits, last.count) =
                    (last.bits << new.count | new.bits, last.count + new.count);
            }
            _ => self.waiting.push_back((offset, packet)),
        }
        self.uncommitted += self.weight(&packet);
        // What exceeds the unit's depth is committed without a word.
        let depth = self.unseen.saturating_add(self.uncommitted);
        self.commit(depth.saturating_sub(self.config.max_speculation))
    }

    fn commit(&mut self, count: u32) -> Result<(), Unbalanced> {
        let seen = count.saturating_sub(self.unseen);
        self.unseen -= count - seen;
        self.uncommitted = self.uncommitted.checked_sub(seen).ok_or(Unbalanced)?;
        self.committed += seen;
        Ok(())
    }

    fn cancel(&mut self, count: u32) -> Result<(), Unbalanced> {
        let mut left = count.min(self.uncommitted);
        let unseen = count - left;
        self.uncommitted -= left;
        self.unseen = self.unseen.checked_sub(unseen).ok_or(Unbalanced)?;
        let mut index = self.waiting.len();
        while index > 0 && (left > 0 || unseen > 0) {
            index -= 1;
            match self.waiting[index].1 {
                Packet::Atoms(atoms) if atoms.count > left => {
                    self.waiting[index].1 = Packet::Atoms(atoms.split(atoms.count - left).0);
                    break;
                }
                packet if outlives_cancel(&packet) => {}
                packet => {
                    left = left.saturating_sub(self.weight(&packet));
                    self.waiting.remove(index);
                }
            }
        }
        Ok(())
    }

    /// Inverts the newest atom, and forgets where its branch was thought to go.
    fn mispredict(&mut self) -> Result<(), Unbalanced> {
        for index in (0..self.waiting.len()).rev() {
            match &mut self.waiting[index].1 {
                Packet::Atoms(atoms) => {
                    atoms.bits ^= 1;
                    return Ok(());
                }
                Packet::Address(_) => drop(self.waiting.remove(index)),
                &mut Packet::AddressWithContext(_, context) => {
                    self.waiting[index].1 = Packet::Context(Some(context));
                }
                _ => {}
            }
        }
        if self.unseen > 0 { Ok(()) } else { Err(Unbalanced) }
    }
}

fn outlives_cancel(packet: &Packet) -> bool {
    matches!(packet, Packet::Timestamp { .. } | Packet::TraceInfo { .. })
}
