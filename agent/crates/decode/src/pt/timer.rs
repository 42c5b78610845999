//! Time from TSC, TMA, MTC, CYC and CBR packets.
//!
//! TSC gives the time outright. TMA ties it to the crystal clock, whose ticks MTC then counts, and
//! CYC counts core cycles between those.

use super::config::{Config, Conversion};

const TSC_BITS: u32 = 56;
/// Ratios are kept as fixed-point numbers with this many fractional bits.
const FRACTION: u32 = 32;

#[derive(Clone, Debug, Default)]
pub(super) struct Timer {
    mtc_period: u32,
    /// TSC ticks per crystal tick, rounded up so that whole results come out exact.
    tsc_per_crystal: Option<u128>,
    nominal_ratio: u64,
    conversion: Option<Conversion>,
    /// A TSC value from about the time of the trace, for the bits that packets lack.
    reference: u64,

    /// 0 until the first TSC packet.
    now: u64,
    last_tsc: u64,
    crystal: Option<Crystal>,
    core_ratio: u64,
    tsc_per_cycle: u64,
    /// Cycles are counted from this time on.
    cycles_since: u64,
    cycles: u64,
}

#[derive(Clone, Copy, Debug)]
struct Crystal {
    /// The time of the MTC period's start that came last before the TMA.
    origin: u64,
    periods: u64,
    last_mtc: u8,
    /// The bits of `last_mtc` that are known. A TMA has fewer than a long period's MTC.
    known: u8,
}

impl Timer {
    pub fn new(config: &Config, reference: u64) -> Self {
        let ratio = config.tsc_per_crystal.filter(|&(ticks, per)| ticks != 0 && per != 0);
        Self {
            mtc_period: u32::from(config.mtc_period & 15),
            tsc_per_crystal: ratio
                .map(|(ticks, per)| (u128::from(ticks) << 64).div_ceil(per.into())),
            nominal_ratio: config.nominal_ratio.map_or(0, u64::from),
            conversion: config.conversion,
            reference,
            ..Self::default()
        }
    }

    /// In the stream's unit; 0 while unknown.
    #[inline(always)]
    pub fn time(&self) -> u64 {
        self.convert(self.now)
    }

    #[inline(always)]
    fn convert(&self, tsc: u64) -> u64 {
        match self.conversion {
            Some(conversion) if self.now != 0 => conversion.nanoseconds(tsc),
            _ => tsc,
        }
    }

    /// perf's guess of the time `instructions` after the last timing packet: two cycles each.
    pub fn estimate(&self, instructions: u64) -> u64 {
        if self.now == 0 || self.conversion.is_none() {
            return self.time();
        }
        let ticks = match self.nominal_ratio * self.core_ratio {
            0 => 2 * instructions,
            _ => (2 * instructions).wrapping_mul(self.nominal_ratio) / self.core_ratio,
        };
        self.convert(self.now.wrapping_add(ticks))
    }

    /// The time of the last TSC packet, or 0.
    pub fn last_tsc_time(&self) -> u64 {
        self.convert(self.last_tsc)
    }

    /// The time that a TSC packet stands for.
    pub fn time_of(&self, low_bits: u64) -> u64 {
        let mut timer = self.clone();
        timer.tsc(low_bits);
        timer.time()
    }

    /// Cycles count afresh from here, so one that was dropped before a PSB (SKL168) does no harm.
    pub fn tsc(&mut self, low_bits: u64) {
        let spare = 64 - TSC_BITS;
        let distance = (low_bits.wrapping_sub(self.reference) << spare) as i64 >> spare;
        let nearest = self.reference.checked_add_signed(distance).filter(|_| self.reference != 0);
        self.last_tsc = nearest.unwrap_or(low_bits);
        self.now = self.last_tsc;
        self.crystal = None;
        self.restart_cycles();
    }

    pub fn tma(&mut self, crystal: u16, fast: u16) {
        if self.last_tsc == 0 {
            return;
        }
        let into_period = u64::from(crystal) & ((1 << self.mtc_period) - 1);
        self.crystal = self.crystal_to_tsc(into_period).map(|ticks| Crystal {
            origin: self.last_tsc.wrapping_sub(fast.into()).wrapping_sub(ticks),
            periods: 0,
            last_mtc: (crystal >> self.mtc_period) as u8,
            known: (u16::MAX >> self.mtc_period) as u8,
        });
    }

    #[inline(always)]
    fn crystal_to_tsc(&self, ticks: u64) -> Option<u64> {
        Some((u128::from(ticks).wrapping_mul(self.tsc_per_crystal?) >> 64) as u64)
    }

    /// `is_counted` says that a CYC came just before, so that the cycles are known up to here.
    #[inline(always)]
    pub fn mtc(&mut self, mtc: u8, is_counted: bool) {
        let Some(crystal) = &mut self.crystal else { return };
        // An MTC means that at least one period has passed.
        let skipped = mtc.wrapping_sub(crystal.last_mtc).wrapping_sub(1) & crystal.known;
        crystal.periods += 1 + u64::from(skipped);
        (crystal.last_mtc, crystal.known) = (mtc, u8::MAX);
        let (origin, ticks) = (crystal.origin, crystal.periods << self.mtc_period);
        self.now = self.now.max(origin.wrapping_add(self.crystal_to_tsc(ticks).unwrap_or(0)));
        if is_counted {
            self.restart_cycles();
        }
    }

    #[inline(always)]
    pub fn cyc(&mut self, cycles: u64) {
        self.cycles = self.cycles.wrapping_add(cycles);
        let ticks = (u128::from(self.cycles) * u128::from(self.tsc_per_cycle)) >> FRACTION;
        if self.cycles_since != 0 {
            self.now = self.now.max(self.cycles_since.wrapping_add(ticks as u64));
        }
    }

    pub fn cbr(&mut self, ratio: u8) {
        if u64::from(ratio) != self.core_ratio && ratio != 0 {
            self.core_ratio = ratio.into();
            self.tsc_per_cycle = (self.nominal_ratio << FRACTION).div_ceil(self.core_ratio);
            self.restart_cycles();
        }
    }

    /// Packets have been lost, so counting on from the last ones would go wrong.
    pub fn interrupt(&mut self) {
        (self.crystal, self.cycles_since) = (None, 0);
    }

    #[inline(always)]
    fn restart_cycles(&mut self) {
        (self.cycles_since, self.cycles) = (self.now, 0);
    }
}
