//! PTW packets: the values of PTWRITE instructions, and where they were written.

use super::decoder::Decoder;
use super::packet::Packet;
use super::state::Binding;
use crate::{Gap, Position, PtWrite, Special, Walker};

impl Decoder<'_> {
    /// Takes a PTW packet, or the FUP that belongs to one. False for any other packet.
    pub(super) fn take_ptwrite(&mut self, packet: Packet, walker: &mut Walker) -> bool {
        if let Some(payload) = self.flow.ptwrite_payload.take() {
            if let Packet::Fup(ip) = packet {
                let address = self.flow.address(ip);
                if self.flow.binding == Binding::Event {
                    self.flow.binding = Binding::None;
                }
                self.report_ptwrite(payload, address, walker);
                return true;
            }
            // The FUP was lost, as in an overflow.
            self.report_ptwrite(payload, None, walker);
        }
        let Packet::Ptw { payload, has_fup } = packet else { return false };
        if has_fup {
            self.flow.ptwrite_payload = Some(payload);
            self.flow.note(packet);
        } else {
            self.report_ptwrite(payload, None, walker);
        }
        true
    }

    fn report_ptwrite(&mut self, payload: u64, mut address: Option<u64>, walker: &mut Walker) {
        self.resume(walker);
        if self.is_in_guest() {
            address = None;
        } else if !walker.quick() {
            if address.is_none()
                && let Position::At(here) = walker.position()
            {
                address = walker.find_special(Special::PtWrite, here, walker.mode());
            }
            if let Some(address) = address.filter(|_| self.flow.is_enabled) {
                self.run_through_ptwrite(address, walker);
            }
        }
        walker.set_time(self.timer.time());
        if walker.position() == Position::Unknown {
            walker.follow_cpu();
        }
        walker.ptwrite(PtWrite { payload, address });
    }

    /// Like any other address in the trace, this one restores a lost flow.
    fn run_through_ptwrite(&mut self, address: u64, walker: &mut Walker) {
        match walker.position() {
            Position::Pending => walker.gap(Gap::Mismatch),
            Position::At(_) => _ = walker.run_to(address),
            Position::Unknown => {}
        }
        if !walker.is_following() {
            walker.follow_cpu();
            walker.goto(address, self.flow.mode);
        }
        if walker.block().is_some_and(|it| it.instructions == 1 && it.special.is_some()) {
            walker.step(false);
        }
    }
}
