//! The trace units of 32-bit cores. ETMv3 has an atom for each instruction and PTM one for each
//! branch; their other packets are much alike. Addresses here have bit 0 set in T32 code.

use super::unit::{Branch, Encoder, ReturnStack};
use super::{Settings, ThreadId};
use crate::run::Exit;

const NON_SECURE: u8 = 1;
/// The number and vector of each exception.
const SUPERVISOR_CALL: (u8, u64) = (10, 0xffff_0008);
const IRQ: (u8, u64) = (14, 0xffff_0018);

pub struct Etm3 {
    is_ptm: bool,
    settings: Settings,
    bytes: Vec<u8>,
    /// Atoms not yet written. ETMv3 counts executed ones; PTM keeps their bits below a stop bit.
    atoms: u8,
    last_address: u64,
    last_timestamp: Option<u64>,
    /// The last instruction, if no branch has followed it.
    straight_to: Option<u64>,
    has_overflowed: bool,
    returns: ReturnStack,
}

impl Etm3 {
    pub fn new(settings: Settings, is_ptm: bool) -> Self {
        Self {
            is_ptm,
            settings,
            bytes: vec![],
            atoms: is_ptm.into(),
            last_address: 0,
            last_timestamp: None,
            straight_to: None,
            has_overflowed: false,
            returns: ReturnStack::default(),
        }
    }

    fn atom(&mut self, executed: bool) {
        if self.is_ptm {
            self.atoms = self.atoms << 1 | u8::from(!executed);
        } else if executed {
            self.atoms += 1;
        } else {
            self.bytes.push(0xc0 | std::mem::take(&mut self.atoms) << 2);
        }
        if self.atoms >= if self.is_ptm { 32 } else { 15 } {
            self.flush();
        }
    }

    /// A branch address packet, or the same bytes in a waypoint update.
    fn address(&mut self, address: u64, exception: Option<u8>) {
        let is_thumb = address & 1 == 1;
        let shift = if is_thumb { 1 } else { 2 };
        let changed = std::mem::replace(&mut self.last_address, address) ^ address;
        // In a PTM the last of two to four bytes spends a bit on announcing an exception.
        let fits =
            |len: u32| changed >> shift >> (7 * len - 1 - u32::from(self.is_ptm && len > 1)) == 0;
        let is_whole = changed & 1 == 1 || exception.is_some();
        let len = (1..5).find(|len| fits(*len) && !is_whole).unwrap_or(5);
        let bits = address >> shift << 1 | 1;
        for index in 0..len - 1 {
            self.bytes.push((bits >> (7 * index)) as u8 | 0x80);
        }
        let last = (bits >> (7 * (len - 1))) as u8;
        self.bytes.push(match len {
            5 => last | 0x20 >> shift | u8::from(exception.is_some()) << 6,
            2..5 if self.is_ptm => last & 0x3f,
            _ => last & 0x7f,
        });
        self.bytes.extend(exception.map(|number| number << 1 | NON_SECURE));
    }
}

impl Encoder for Etm3 {
    fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    fn flush(&mut self) {
        let none = self.is_ptm.into();
        let atoms = std::mem::replace(&mut self.atoms, none);
        if atoms != none {
            self.bytes.push(0x80 | atoms << if self.is_ptm { 1 } else { 2 });
        }
    }

    fn synchronise(&mut self) {
        self.bytes.extend([0, 0, 0, 0, 0, 0x80]);
        self.last_timestamp = None;
    }

    fn locate(&mut self, address: u64, tid: u32, is_after_gap: bool) {
        self.flush();
        let reason = if std::mem::take(&mut self.has_overflowed) { 2 } else { is_after_gap.into() };
        let info = [reason << 5 | NON_SECURE << 3 | 1];
        let tid =
            &tid.to_le_bytes()[..if self.settings.thread_id == ThreadId::Absent { 0 } else { 4 }];
        let whole = &address.to_le_bytes()[..4];
        self.bytes.push(0x08);
        self.bytes
            .extend(if self.is_ptm { [whole, &info, tid] } else { [tid, &info, whole] }.concat());
        (self.last_address, self.straight_to) = (address, None);
        self.returns.clear();
    }

    fn straight(&mut self, instructions: u16, last: u64) {
        self.straight_to = Some(last);
        if !self.is_ptm {
            (0..instructions).for_each(|_| self.atom(true));
        }
    }

    fn branch(&mut self, branch: Branch) {
        self.straight_to = None;
        let is_implied = self.settings.return_stack && self.returns.predicts(&branch);
        let is_broadcast = self.settings.broadcasts && branch.exit != Exit::Barrier;
        // ETMv3 also reports a direct branch that changes the instruction set.
        let is_reported = is_broadcast || !self.is_ptm && (branch.to ^ branch.end) & 1 == 1;
        let has_address = branch.is_taken && (is_reported || branch.is_indirect() && !is_implied);
        // A PTM's address stands for its atom too.
        if !(self.is_ptm && has_address) {
            self.atom(branch.is_taken);
        }
        if has_address {
            self.flush();
            self.address(branch.to, None);
        }
    }

    fn exception(&mut self, _returns_to: u64, is_call: bool) {
        self.flush();
        if let Some(last) = self.straight_to.filter(|_| self.is_ptm) {
            self.bytes.push(0x72);
            self.address(last, None);
        }
        let (number, vector) = if is_call { SUPERVISOR_CALL } else { IRQ };
        self.address(vector, Some(number));
    }

    fn timestamp(&mut self, time: u64) {
        self.flush();
        self.bytes.push(0x42);
        super::put_timestamp(&mut self.bytes, time, &mut self.last_timestamp);
    }

    fn overflow(&mut self) {
        self.has_overflowed = true;
    }
}

/// ETMCR, ETMTRACEIDR, ETMCCER and ETMIDR, of a Cortex-A15's PTM or a Cortex-A7's ETM.
pub fn registers(settings: &Settings, trace_id: u64, is_ptm: bool) -> Vec<u64> {
    let has_context_id = settings.thread_id == ThreadId::InContextId;
    let control = super::bits([
        (settings.broadcasts, 8),
        (has_context_id, 14),
        (has_context_id, 15),
        (settings.timestamp_period.is_some(), 28),
        (settings.return_stack, 29),
    ]);
    let identity = if is_ptm { [0x34c0_1ac2, 0x411c_f312] } else { [0x3440_08f2, 0x410c_f250] };
    [[control, trace_id], identity].concat()
}
