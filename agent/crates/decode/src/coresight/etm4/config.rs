//! The options of an ETMv4 or ETE unit.

use crate::bits::{bit, field};
use crate::coresight::Unsupported;

/// TRCCONFIGR, TRCIDRn and TRCDEVARCH. The last is 0 where it was not recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub configr: u32,
    pub idr0: u32,
    pub idr1: u32,
    pub idr2: u32,
    pub idr8: u32,
    pub devarch: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub is_ete: bool,
    /// The minor version of ETMv4 or of ETE.
    pub minor: u32,
    pub has_timestamps: bool,
    pub has_return_stack: bool,
    pub has_q: bool,
    pub traces_context_id: bool,
    pub traces_vmid: bool,
    pub context_id_size: u8,
    pub vmid_size: u8,
    /// How many P0 elements may await their commit.
    pub max_speculation: u32,
    pub cycle_counts_commit: bool,
    pub transaction_start_is_p0: bool,
    /// WFI, WFE and their timed forms take an atom.
    pub waits_are_p0: bool,
}

impl Config {
    pub fn new(registers: Registers) -> Result<Self, Unsupported> {
        let Registers { configr, idr0, idr1, idr2, idr8, devarch } = registers;
        // TRCIDR1 reads 15.15 on units that give their version in TRCDEVARCH. Recorders differ in
        // what they call ETE, so the registers decide.
        let (major, minor) = match (field(idr1, 8, 4), bit(devarch, 20)) {
            (15, true) => (field(devarch, 12, 4), field(devarch, 16, 4)),
            (15, false) => (5, 0),
            (major, _) => (major, field(idr1, 4, 4)),
        };
        let is_ete = match major {
            4 => false,
            5 => true,
            _ => return Err(Unsupported::Version(major)),
        };
        // ETE reserves these bits.
        if !is_ete && (field(configr, 1, 2) != 0 || field(configr, 16, 2) != 0) {
            return Err(Unsupported::DataTrace);
        }
        if !is_ete && field(configr, 8, 3) != 0 {
            return Err(Unsupported::ConditionalTrace);
        }
        let size = |low| field(idr2, low, 5).min(4) as u8;
        Ok(Self {
            is_ete,
            minor,
            has_timestamps: bit(configr, 11),
            has_return_stack: bit(configr, 12),
            has_q: field(idr0, 15, 2) != 0,
            traces_context_id: bit(configr, 6),
            traces_vmid: bit(configr, 7),
            context_id_size: size(5),
            vmid_size: size(10),
            max_speculation: idr8,
            cycle_counts_commit: !bit(idr0, 29),
            transaction_start_is_p0: !bit(idr0, 30),
            waits_are_p0: bit(idr2, 31) && (is_ete || minor >= 3),
        })
    }
}
