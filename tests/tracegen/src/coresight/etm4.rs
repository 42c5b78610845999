//! The ETMv4 or ETE trace unit: which packets each branch and exception gives.

use super::etm4_packets::{CYCLE_THRESHOLD, Exception, Packets};
use super::unit::{Branch, Encoder, ReturnStack};
use super::{Settings, ThreadId};
use crate::run::Exit;

pub struct Etm4 {
    settings: Settings,
    packets: Packets,
    returns: ReturnStack,
    /// Up to when cycles have been reported.
    counted: u64,
}

impl Etm4 {
    pub fn new(settings: Settings) -> Self {
        Self { settings, packets: Packets::default(), returns: ReturnStack::default(), counted: 0 }
    }
}

impl Encoder for Etm4 {
    fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.packets.bytes
    }

    fn flush(&mut self) {
        self.packets.put(&[]);
    }

    fn synchronise(&mut self) {
        self.packets.synchronise(self.settings.counts_cycles);
    }

    fn locate(&mut self, address: u64, tid: u32, is_after_gap: bool) {
        if is_after_gap {
            self.packets.trace_on();
        }
        self.packets.address_with_context(address, tid, self.settings.thread_id);
        self.returns.clear();
    }

    fn branch(&mut self, branch: Branch) {
        self.packets.atom(branch.is_taken);
        let is_implied = self.settings.return_stack && self.returns.predicts(&branch);
        let is_broadcast = self.settings.broadcasts && branch.exit != Exit::Barrier;
        if branch.is_taken && (is_broadcast || branch.is_indirect() && !is_implied) {
            self.packets.address(branch.to);
        }
        if self.settings.counts_cycles && branch.time - self.counted >= CYCLE_THRESHOLD {
            self.packets.cycle_count(branch.time - self.counted);
            self.counted = branch.time;
        }
    }

    fn exception(&mut self, returns_to: u64, is_call: bool) {
        self.packets.exception(if is_call { Exception::Call } else { Exception::Irq }, returns_to);
    }

    fn timestamp(&mut self, time: u64) {
        self.packets.timestamp(time);
    }

    fn overflow(&mut self) {
        self.packets.overflow();
    }
}

/// TRCCONFIGR, TRCTRACEIDR, TRCIDR0, 1, 2 and 8, TRCAUTHSTATUS, and for ETE TRCDEVARCH.
pub fn registers(settings: &Settings, trace_id: u64, is_ete: bool) -> Vec<u64> {
    let configuration = super::bits([
        (settings.broadcasts, 3),
        (settings.counts_cycles, 4),
        (settings.thread_id == ThreadId::InContextId, 6),
        (settings.thread_id == ThreadId::InVmid, 7),
        (settings.timestamp_period.is_some(), 11),
        (settings.return_stack, 12),
        (settings.thread_id == ThreadId::InVmid, 15),
    ]);
    if is_ete {
        vec![configuration, trace_id, 0x2800_0ea1, 0x4100_fff0, 0xc000_1088, 0, 0xcc, 0x4770_5a13]
    } else {
        vec![configuration, trace_id, 0x2800_0ea1, 0x4100_f443, 0x2000_1088, 0, 0xcc]
    }
}
