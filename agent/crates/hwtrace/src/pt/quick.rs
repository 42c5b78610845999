//! The quick decode: the addresses that packets give away, with no code and no branch decisions.

use super::decoder::Decoder;
use super::flow::Binding;
use super::packet::Packet;
use crate::{Taken, Walker};

impl Decoder<'_> {
    /// `is_own` is false for a packet that another decoder will report.
    pub(super) fn skim(&mut self, packet: Packet, is_own: bool, walker: &mut Walker) {
        let (Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip)) = packet
        else {
            return match packet {
                Packet::Ovf => self.overflow(walker),
                Packet::PsbEnd => self.end_skimmed_sync(is_own, walker),
                _ => self.flow.note(packet),
            };
        };
        let (from, address) = (self.flow.last_ip, self.flow.address(ip));
        if let (Packet::Fup(_), Binding::Sync) = (packet, self.flow.binding) {
            return self.flow.sync_ip = address;
        }
        let binding = std::mem::take(&mut self.flow.binding);
        if self.config.is_very_quick {
            return;
        }
        let branch = Taken { to: address.unwrap_or(0), ..Taken::default() };
        let interrupt = match binding {
            Binding::Target { is_abort } => Some(Taken { from, is_abort, ..branch }),
            _ => None,
        };
        let (branch, sample) = match packet {
            Packet::Tip(_) => (interrupt, address),
            Packet::TipPge(_) => (Some(Taken { begins_trace: true, ..branch }), address),
            Packet::TipPgd(_) => {
                let end = interrupt.or(address.map(|_| branch));
                (
                    end.map(|end| Taken { ends_trace: true, ..end }),
                    address.filter(|_| interrupt.is_some()),
                )
            }
            _ => {
                if self.flow.is_enabled && matches!(binding, Binding::None | Binding::Abort) {
                    self.flow.binding = Binding::Target { is_abort: binding == Binding::Abort };
                }
                (None, address)
            }
        };
        if !matches!(packet, Packet::Fup(_)) || binding == Binding::Overflow {
            self.flow.is_enabled = !matches!(packet, Packet::TipPgd(_));
        }
        walker.catch_up();
        walker.follow_cpu();
        branch.inspect(|branch| walker.sample_branch(*branch));
        sample.inspect(|address| walker.sample(*address));
    }

    fn end_skimmed_sync(&mut self, is_own: bool, walker: &mut Walker) {
        let address = self.flow.sync_ip.take();
        (self.flow.binding, self.flow.is_enabled) = (Binding::None, address.is_some());
        if let Some(address) = address.filter(|_| is_own) {
            walker.catch_up();
            walker.follow_cpu();
            walker.sample(address);
        }
    }
}
