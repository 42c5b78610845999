//! The quick decode: the addresses that packets give away, with no code and no branch decisions.

use super::decoder::Decoder;
use super::packet::Packet;
use super::state::Binding;
use crate::{Taken, Walker};

impl Decoder<'_> {
    /// `is_own` is false for a packet that another decoder will report.
    pub(super) fn decode_quick(&mut self, packet: Packet, is_own: bool, walker: &mut Walker) {
        let (Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip)) = packet
        else {
            return match packet {
                Packet::Ovf => self.overflow(walker),
                Packet::PsbEnd => self.end_quick_sync(is_own, walker),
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
        if let (Packet::Fup(_), Binding::None | Binding::Abort) = (packet, binding)
            && self.flow.is_enabled
        {
            // As in perf, the interrupted address has the time of the packet with the target.
            return self.flow.binding = Binding::Target { is_abort: binding == Binding::Abort };
        }
        let (begins_trace, ends_trace) =
            (matches!(packet, Packet::TipPge(_)), matches!(packet, Packet::TipPgd(_)));
        if !matches!(packet, Packet::Fup(_)) || binding == Binding::Overflow {
            self.flow.is_enabled = !ends_trace;
        }
        walker.catch_up();
        walker.follow_cpu();
        let branch =
            Taken { to: address.unwrap_or(0), begins_trace, ends_trace, ..Taken::default() };
        if let Binding::Target { is_abort } = binding {
            walker.sample(from);
            walker.sample_branch(Taken { from, is_abort, ..branch });
        } else if address.is_some() && (begins_trace || ends_trace) {
            walker.sample_branch(branch);
        }
        if let Some(address) =
            address.filter(|_| !ends_trace || matches!(binding, Binding::Target { .. }))
        {
            walker.sample(address);
        }
    }

    fn end_quick_sync(&mut self, is_own: bool, walker: &mut Walker) {
        let address = self.flow.sync_ip.take();
        (self.flow.binding, self.flow.is_enabled) = (Binding::None, address.is_some());
        if let Some(address) = address.filter(|_| is_own) {
            walker.catch_up();
            walker.follow_cpu();
            walker.sample(address);
        }
    }
}
