//! The loop in which nearly all trace is decoded.

use super::decoder::Decoder;
use super::packet::{Ip, LONGEST, cycles, is_short_tnt, is_tip};
use super::state::is_kernel;
use crate::Walker;

impl Decoder<'_> {
    /// Decodes TNT, TIP, MTC, CYC and PAD packets while nothing unusual happens, and says how many
    /// bytes they took.
    #[inline(never)]
    pub(super) fn decode_common(&mut self, bytes: &[u8], walker: &mut Walker) -> usize {
        // Each packet counts as its bytes, less those after the first.
        let (mut at, mut payloads) = (0, 0);
        // Decisions that wait for a deferred TIP.
        let mut left = 0;
        let window_at = |at: usize| bytes.get(at..).and_then(<[u8]>::first_chunk::<LONGEST>);
        while let Some(window) = window_at(at) {
            let header = window[0];
            if is_tip(header) {
                let payload = (u128::from_le_bytes(*window) >> 8) as u64;
                let Some((ip, len)) = Ip::read(header, payload) else { break };
                let Some(address) = ip.expand(self.flow.last_ip) else { break };
                if is_kernel(address ^ self.flow.last_ip) {
                    break;
                }
                walker.enter_fast_path();
                if !walker.take_indirect(address, self.flow.mode) {
                    break;
                }
                self.flow.last_ip = address;
                (at, payloads) = (at + len, payloads + len - 1);
            } else if header == 0 {
                let pads = (u128::from_le_bytes(*window).trailing_zeros() / 8) as usize;
                if self.cyc_end == self.offset + at as u64 {
                    self.cyc_end += pads as u64;
                }
                at += pads;
                continue;
            } else if left != 0 {
                break;
            } else if is_short_tnt(header) {
                walker.enter_fast_path();
                (left, at) = (u32::from(header >> 1), at + 1);
            } else {
                let len = self.decode_timing(window, at, walker);
                if len == 0 {
                    break;
                }
                (at, payloads) = (at + len, payloads + len - 1);
                continue;
            }
            (left, at) = walker.take_runs(left, bytes, at);
            if !walker.is_following() {
                break;
            }
        }
        walker.commit();
        self.flow.deferred =
            (left.into(), walker.branches(left.into(), left.checked_ilog2().unwrap_or(0)));
        self.offset += at as u64;
        walker.count_packets((at - payloads) as u64);
        at
    }

    /// The length of the MTC or CYC packet in `window`, or 0 if it holds another.
    #[inline(never)]
    fn decode_timing(&mut self, window: &[u8; LONGEST], at: usize, walker: &mut Walker) -> usize {
        let offset = self.offset + at as u64;
        if window[0] == 0x59 {
            let is_counted = self.cyc_end == offset;
            self.tick(walker, |timer| timer.mtc(window[1], is_counted));
            2
        } else if window[0] & 3 == 3
            && let Some((count, len)) = cycles(window)
        {
            self.tick(walker, |timer| timer.cyc(count));
            self.cyc_end = offset + len as u64;
            len
        } else {
            0
        }
    }
}
