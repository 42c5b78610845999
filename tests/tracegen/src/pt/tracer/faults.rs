//! Events that are placed at random: overflows, a full ring, and transactions.

use super::Tracer;
use crate::pt::packets::Ip;
use crate::recording::{AUX_TRUNCATED, Seen};
use crate::run::Exit;
use crate::timeline::Stretch;

pub struct Gap {
    /// The last piece that the code alone leads to.
    certain_until: usize,
    ends: u64,
    /// The ring is full, rather than the CPU's buffer.
    is_loss: bool,
}

impl Tracer<'_> {
    fn chance(&mut self, odds: u32) -> bool {
        odds != 0 && self.random.u32(..odds) == 0
    }

    /// Perhaps opens a gap after piece `index`, whose branch has just been traced.
    pub(super) fn maybe_lose(&mut self, stretch: &Stretch, index: usize) {
        let is_loss = self.chance(self.settings.loss_odds);
        if !(is_loss || self.chance(self.settings.overflow_odds)) || self.in_transaction {
            return;
        }
        let needs_trace = |index: &usize| {
            let exit = self.timeline.exit(&self.timeline.pieces[*index]);
            !matches!(exit, Exit::Plain | Exit::Repeat | Exit::Jump(_) | Exit::Call(_))
        };
        let Some(certain_until) = (index + 1..stretch.pieces.end).find(needs_trace) else { return };
        self.packets.flush();
        self.returns.clear();
        let length = self.random.u64(..if is_loss { 20_000 } else { 4000 });
        self.gap = Some(Gap { certain_until, ends: self.packets.time() + length, is_loss });
        if is_loss {
            self.announce(AUX_TRUNCATED);
            let start = self.ring.unbroken.last().map_or(0, |part| part.end);
            self.ring.unbroken.push(start..self.ring.head());
        }
    }

    /// What is seen of piece `index`, unless trace covers it.
    pub(super) fn in_gap(&mut self, stretch: &Stretch, index: usize) -> Option<Seen> {
        let gap = self.gap.as_ref()?;
        if index <= gap.certain_until {
            return Some(Seen::Maybe);
        }
        let now = self.timeline.pieces[index - 1].time;
        if gap.is_loss || now < gap.ends {
            return Some(Seen::No);
        }
        self.end_overflow(now, Some(self.timeline.after(stretch, index - 1)));
        None
    }

    /// Whether the stretch's own end goes unreported. An overflow does not outlast it.
    pub(super) fn ends_in_gap(&mut self, stretch: &Stretch) -> bool {
        let Some(gap) = &self.gap else { return false };
        if !gap.is_loss {
            let next = Some(stretch.next).filter(|next| self.is_traced(*next));
            self.end_overflow(self.timeline.pieces[stretch.pieces.end - 1].time, next);
        }
        true
    }

    fn end_overflow(&mut self, now: u64, address: Option<u64>) {
        self.gap = None;
        self.packets.skip_to(now);
        self.packets.overflow();
        self.is_enabled = address.is_some();
        if let Some(address) = address {
            self.select_mode(address);
            self.packets.ip(Ip::Fup, Some(address));
        }
    }

    /// Whether the event is still disabled. Once it is enabled again, trace starts with a PSB.
    pub(super) fn ring_stays_full(&mut self, stretch: &Stretch) -> bool {
        let Some(gap) = &self.gap else { return false };
        if stretch.start < gap.ends {
            return true;
        }
        (self.gap, self.stay, self.is_enabled, self.next_sync) = (None, None, false, 0);
        false
    }

    pub(super) fn maybe_transaction(&mut self, address: u64) {
        if self.chance(self.settings.transaction_odds) {
            let aborts = self.in_transaction && self.random.bool();
            self.in_transaction = !self.in_transaction;
            self.packets.transaction_mode(self.in_transaction, aborts);
            self.packets.ip(Ip::Fup, Some(address));
            if aborts {
                self.packets.ip(Ip::Tip, Some(address));
            }
        }
    }
}
