//! Intel PT packets as bytes, after the Intel SDM, volume 3, "Trace Packets and Data Types".

use super::Settings;

/// The opcodes of the packets that carry an address.
#[derive(Clone, Copy)]
pub enum Ip {
    Tip = 0x0d,
    Enable = 0x11,
    Disable = 0x01,
    Fup = 0x1d,
}

/// Ticks of the time stamp counter for each of the crystal clock.
pub const CRYSTAL_RATIO: u64 = 100;
/// The time stamp counter's frequency, as a multiple of the bus clock.
pub const NOMINAL_RATIO: u8 = 24;
pub const MTC_PERIOD: u64 = 3;
const MTC_TICKS: u64 = CRYSTAL_RATIO << MTC_PERIOD;
/// The crystal clock does not start from zero with the time stamp counter.
const CRYSTAL_OFFSET: u64 = 0x5a50;

pub struct Packets {
    pub bytes: Vec<u8>,
    settings: Settings,
    /// What addresses are compressed against, if anything.
    last_ip: Option<u64>,
    /// Branch outcomes not yet written, below a stop bit, and when the first was known.
    outcomes: u64,
    outcomes_time: u64,
    /// Targets that wait for those outcomes.
    deferred: Vec<u64>,
    time: u64,
    /// Up to when cycles have been reported, and the core's ratio to the bus clock.
    cycles_time: u64,
    core_ratio: u8,
}

impl Packets {
    pub fn new(settings: Settings) -> Self {
        Self {
            bytes: vec![],
            settings,
            last_ip: None,
            outcomes: 1,
            outcomes_time: 0,
            deferred: vec![],
            time: 0,
            cycles_time: 0,
            core_ratio: NOMINAL_RATIO,
        }
    }

    pub fn time(&self) -> u64 {
        self.time
    }

    /// Lets time pass, with an MTC at each period.
    pub fn advance(&mut self, time: u64) {
        if self.settings.timed {
            for period in self.time / MTC_TICKS + 1..=time / MTC_TICKS {
                self.time = period * MTC_TICKS;
                self.begin();
                self.bytes.extend([0x59, (period + (CRYSTAL_OFFSET >> MTC_PERIOD)) as u8]);
            }
        }
        self.time = self.time.max(time);
    }

    /// Lets time pass while packets are dropped.
    pub fn skip_to(&mut self, time: u64) {
        self.time = time;
    }

    /// Starts the clocks again at `time`, after tracing was off or the core slept.
    pub fn wake(&mut self, time: u64, core_ratio: u8) {
        self.flush();
        (self.time, self.cycles_time, self.core_ratio) = (time, time, core_ratio);
    }

    /// TSC, TMA and CBR.
    pub fn clocks(&mut self) {
        self.flush();
        if self.settings.timed {
            self.begin();
            self.bytes.push(0x19);
            self.bytes.extend(&self.time.to_le_bytes()[..7]);
            let [low, high, ..] = (self.time / CRYSTAL_RATIO + CRYSTAL_OFFSET).to_le_bytes();
            self.bytes.extend([0x02, 0x73, low, high, 0, (self.time % CRYSTAL_RATIO) as u8, 0]);
        }
        self.bytes.extend([0x02, 0x03, self.core_ratio, 0]);
    }

    /// Writes what is pending, and the CYC that goes before a packet of the present time.
    fn begin(&mut self) {
        self.flush();
        self.cycles(self.time);
    }

    fn cycles(&mut self, time: u64) {
        if !self.settings.cycles {
            return;
        }
        let cycles_at = |time| time * u64::from(self.core_ratio) / u64::from(NOMINAL_RATIO);
        let mut count = cycles_at(time) - cycles_at(self.cycles_time);
        if count > 0 {
            self.cycles_time = time;
            self.bytes.push((count << 3) as u8 | u8::from(count >= 32) << 2 | 3);
            count >>= 5;
            while count > 0 {
                self.bytes.push((count << 1) as u8 | u8::from(count >= 128));
                count >>= 7;
            }
        }
    }

    pub fn outcome(&mut self, taken: bool) {
        if self.outcomes == 1 {
            self.outcomes_time = self.time;
        }
        self.outcomes = self.outcomes << 1 | u64::from(taken);
        if self.outcomes.ilog2() == if self.settings.long_tnt { 47 } else { 6 } {
            self.flush();
        }
    }

    /// Writes the pending outcomes, and then the targets that waited for them.
    pub fn flush(&mut self) {
        let outcomes = std::mem::replace(&mut self.outcomes, 1);
        if outcomes == 1 {
            return;
        }
        self.cycles(self.outcomes_time);
        if outcomes.ilog2() <= 6 {
            self.bytes.push((outcomes << 1) as u8);
        } else {
            self.bytes.extend([0x02, 0xa3]);
            self.bytes.extend(&outcomes.to_le_bytes()[..6]);
        }
        for target in std::mem::take(&mut self.deferred) {
            self.address(Ip::Tip, Some(target));
        }
    }

    /// The TIP of an indirect jump or call, which need not cut a TNT short.
    pub fn deferrable_target(&mut self, target: u64) {
        if self.settings.defers_tips && self.outcomes != 1 && self.deferred.len() < 4 {
            self.deferred.push(target);
        } else {
            self.ip(Ip::Tip, Some(target));
        }
    }

    pub fn ip(&mut self, kind: Ip, address: Option<u64>) {
        match kind {
            Ip::Fup => self.flush(),
            _ => self.begin(),
        }
        self.address(kind, address);
    }

    fn address(&mut self, kind: Ip, address: Option<u64>) {
        let Some(address) = address else { return self.bytes.push(kind as u8) };
        let (form, len) = match self.last_ip.replace(address).map(|last| last ^ address) {
            Some(..0x1_0000) => (1, 2),
            Some(..0x1_0000_0000) => (2, 4),
            // Cores with 57-bit addresses use two further forms.
            Some(..0x1_0000_0000_0000) if self.settings.wide_addresses => (4, 6),
            _ if self.settings.wide_addresses => (6, 8),
            _ => (3, 6),
        };
        self.bytes.push(form << 5 | kind as u8);
        self.bytes.extend(&address.to_le_bytes()[..len]);
    }

    /// Makes the next address a whole one.
    pub fn forget_last_ip(&mut self) {
        self.last_ip = None;
    }

    pub fn execution_mode(&mut self, is_64_bit: bool) {
        self.flush();
        self.bytes.extend([0x99, if is_64_bit { 1 } else { 2 }]);
    }

    pub fn transaction_mode(&mut self, inside: bool, aborted: bool) {
        self.flush();
        self.bytes.extend([0x99, 0x20 | u8::from(aborted) << 1 | u8::from(inside)]);
    }

    /// PIP: the page table's address.
    pub fn paging(&mut self, root: u64) {
        self.flush();
        self.bytes.extend([0x02, 0x43]);
        self.bytes.extend(&(root >> 4).to_le_bytes()[..6]);
    }

    pub fn overflow(&mut self) {
        self.begin();
        self.bytes.extend([0x02, 0xf3]);
        self.forget_last_ip();
    }

    /// Returns the PSB's offset.
    pub fn sync_start(&mut self) -> usize {
        self.flush();
        let offset = self.bytes.len();
        self.bytes.extend([[0x02, 0x82]; 8].as_flattened());
        self.last_ip = Some(0).filter(|_| !self.settings.wide_addresses);
        offset
    }

    pub fn sync_end(&mut self) {
        self.bytes.extend([0x02, 0x23]);
    }

    pub fn pad(&mut self, count: usize) {
        self.flush();
        self.bytes.resize(self.bytes.len() + count, 0);
    }
}
