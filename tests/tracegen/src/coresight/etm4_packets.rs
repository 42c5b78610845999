//! ETMv4 and ETE packets as bytes, for A64 code at EL0.

/// Cycle counts below this are not reported.
pub const CYCLE_THRESHOLD: u64 = 256;

#[derive(Clone, Copy)]
pub enum Exception {
    Call = 0x02,
    Irq = 0x0e,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ThreadId {
    Absent,
    InContextId,
    /// As from a kernel at EL2.
    InVmid,
}

#[derive(Default)]
pub struct Packets {
    pub bytes: Vec<u8>,
    /// Atoms not yet written, oldest first.
    atoms: Vec<bool>,
    /// The last three addresses, newest first.
    history: [u64; 3],
    timestamp: Option<u64>,
}

impl Packets {
    /// A-sync and Trace Info, after which nothing is compressed against the past.
    pub fn synchronise(&mut self, counts_cycles: bool) {
        self.put(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80]);
        if counts_cycles {
            self.bytes.extend([0x01, 0x09, 0x01]);
            self.continued(CYCLE_THRESHOLD);
        } else {
            self.bytes.extend([0x01, 0x01, 0x00]);
        }
        (self.history, self.timestamp) = ([0; 3], None);
    }

    pub fn trace_on(&mut self) {
        self.put(&[0x04]);
    }

    pub fn overflow(&mut self) {
        self.put(&[0x00, 0x05]);
    }

    pub fn atom(&mut self, executed: bool) {
        self.atoms.push(executed);
        let is_run = self.atoms.iter().all(|executed| *executed);
        if self.atoms.len() == 24 || self.atoms.len() >= 5 && !is_run {
            self.write_atoms();
        }
    }

    /// Writes the oldest atoms, in the format that takes most of them.
    fn write_atoms(&mut self) {
        const E: bool = true;
        const N: bool = false;
        let run = self.atoms.iter().take_while(|executed| **executed).count();
        let (header, count) = match self.atoms[..] {
            _ if run >= 3 && run < self.atoms.len() => (0xe0 + run as u8 - 3, run + 1),
            _ if run >= 4 => (0xc0 + run as u8 - 4, run),
            [N, E, E, E, E, ..] => (0xf5, 5),
            [N, N, N, N, N, ..] => (0xd5, 5),
            [N, E, N, E, N, ..] => (0xd6, 5),
            [E, N, E, N, E, ..] => (0xd7, 5),
            [N, E, E, E, ..] => (0xdc, 4),
            [N, N, N, N, ..] => (0xdd, 4),
            [N, E, N, E, ..] => (0xde, 4),
            [E, N, E, N, ..] => (0xdf, 4),
            [a, b, c, ..] => (0xf8 | u8::from(a) | u8::from(b) << 1 | u8::from(c) << 2, 3),
            [a, b] => (0xd8 | u8::from(a) | u8::from(b) << 1, 2),
            [a] => (0xf6 | u8::from(a), 1),
            [] => return,
        };
        self.bytes.push(header);
        self.atoms.drain(..count);
    }

    /// Writes the pending atoms, and then `bytes`.
    pub fn put(&mut self, bytes: &[u8]) {
        while !self.atoms.is_empty() {
            self.write_atoms();
        }
        self.bytes.extend(bytes);
    }

    pub fn address(&mut self, address: u64) {
        let [low, high] = [(address >> 2) as u8 & 0x7f, (address >> 9) as u8];
        match (self.history.iter().position(|old| *old == address), address ^ self.history[0]) {
            (Some(entry), _) => self.put(&[0x90 + entry as u8]),
            (_, ..0x200) => self.put(&[0x95, low]),
            (_, ..0x2_0000) => self.put(&[0x95, low | 0x80, high]),
            (_, ..0x1_0000_0000) => self.long_address(0x9a, address, 4),
            _ => self.long_address(0x9d, address, 8),
        }
        self.remember(address);
    }

    pub fn address_with_context(&mut self, address: u64, tid: u32, place: ThreadId) {
        const NON_SECURE_A64_EL0: u8 = 0x30;
        self.long_address(0x85, address, 8);
        self.remember(address);
        self.bytes.push(match place {
            ThreadId::Absent => NON_SECURE_A64_EL0,
            ThreadId::InContextId => NON_SECURE_A64_EL0 | 0x80,
            ThreadId::InVmid => NON_SECURE_A64_EL0 | 0x40,
        });
        if place != ThreadId::Absent {
            self.bytes.extend(tid.to_le_bytes());
        }
    }

    fn long_address(&mut self, header: u8, address: u64, len: usize) {
        self.put(&[header, (address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f]);
        self.bytes.extend(&address.to_le_bytes()[2..len]);
    }

    fn remember(&mut self, address: u64) {
        self.history = [address, self.history[0], self.history[1]];
    }

    pub fn exception(&mut self, kind: Exception, returns_to: u64) {
        self.put(&[0x06, (kind as u8) << 1 | 1]);
        self.address(returns_to);
    }

    pub fn timestamp(&mut self, time: u64) {
        self.put(&[0x02]);
        super::put_timestamp(&mut self.bytes, time, &mut self.timestamp);
    }

    pub fn cycle_count(&mut self, cycles: u64) {
        match cycles - CYCLE_THRESHOLD {
            excess @ ..4 => self.put(&[0x10 | excess as u8]),
            excess @ ..16 => self.put(&[0x0c, excess as u8]),
            excess => {
                self.put(&[0x0e]);
                self.continued(excess.min(0xf_ffff));
            }
        }
    }

    fn continued(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
    }
}
