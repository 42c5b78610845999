//! The loop in which nearly all trace is decoded.

use super::decoder::Decoder;
use super::flow::is_kernel;
use super::packet::{Ip, LONGEST, cycles, is_short_tnt};
use crate::Walker;

impl Decoder<'_> {
    /// Decodes TNT, TIP, MTC, CYC and PAD packets while nothing unusual happens, and says how many
    /// bytes they took.
    #[inline(never)]
    pub(super) fn decode_common(&mut self, bytes: &[u8], walker: &mut Walker) -> usize {
        let (mut at, mut packets) = (0, 0);
        while let Some(window) = bytes.get(at..).and_then(<[u8]>::first_chunk::<LONGEST>) {
            let header = window[0];
            if is_short_tnt(header) {
                let left = walker.marked_branches(u32::from(header >> 1));
                at += 1;
                packets += 1;
                if !walker.is_following() {
                    self.flow.deferred = (left.into(), left.ilog2());
                    break;
                }
            } else if header & 0x1f == 0x0d {
                let payload = (u128::from_le_bytes(*window) >> 8) as u64;
                let Some((ip, len)) = Ip::read(header, payload) else { break };
                let Some(address) = ip.expand(self.flow.last_ip) else { break };
                if is_kernel(address ^ self.flow.last_ip) || !walker.jump_to(address) {
                    break;
                }
                self.flow.last_ip = address;
                at += len;
                packets += 1;
            } else if header == 0x59 {
                let is_counted = self.cyc_end == self.offset + at as u64;
                self.tick(walker, |timer| timer.mtc(window[1], is_counted));
                at += 2;
                packets += 1;
            } else if header == 0 && self.cyc_end != self.offset + at as u64 {
                let pads = u128::from_le_bytes(*window).trailing_zeros() / 8;
                at += pads as usize;
                packets += u64::from(pads);
            } else if header & 3 == 3 {
                let Some((count, len)) = cycles(window) else { break };
                self.tick(walker, |timer| timer.cyc(count));
                at += len;
                packets += 1;
                self.cyc_end = self.offset + at as u64;
            } else {
                break;
            }
        }
        self.offset += at as u64;
        walker.count_packets(packets);
        at
    }
}
