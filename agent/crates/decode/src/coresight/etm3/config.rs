//! The options of an ETMv3 or PTM unit.

use crate::bits::{bit, field};
use crate::coresight::Unsupported;

/// ETMCR, ETMCCER and ETMIDR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub control: u32,
    pub ccer: u32,
    pub idr: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// An atom stands for a run of code up to a waypoint, not for one instruction.
    pub is_ptm: bool,
    pub is_cycle_accurate: bool,
    pub has_timestamps: bool,
    pub timestamp_bits: u32,
    pub has_gray_timestamps: bool,
    pub has_return_stack: bool,
    pub context_id_size: u8,
    /// A branch packet of any length can announce exception bytes, at the cost of an address bit.
    pub has_short_exceptions: bool,
    /// DMB and DSB take an atom.
    pub barriers_are_waypoints: bool,
}

impl Config {
    pub fn new(Registers { control, ccer, idr }: Registers) -> Result<Self, Unsupported> {
        let (major, minor) = (field(idr, 8, 4), field(idr, 4, 4));
        let is_ptm = match major {
            2 => false,
            3 => true,
            _ => return Err(Unsupported::Version(major + 1)),
        };
        // Coprocessor transfers, data values and addresses, and data alone.
        if !is_ptm && (field(control, 1, 3) != 0 || bit(control, 20)) {
            return Err(Unsupported::DataTrace);
        }
        Ok(Self {
            is_ptm,
            is_cycle_accurate: bit(control, 12),
            has_timestamps: bit(control, 28),
            timestamp_bits: if bit(ccer, 29) { 64 } else { 48 },
            has_gray_timestamps: !bit(ccer, 28),
            has_return_stack: is_ptm && bit(control, 29),
            context_id_size: [0, 1, 2, 4][field(control, 14, 2) as usize],
            has_short_exceptions: is_ptm || (minor >= 4 && bit(idr, 20)),
            barriers_are_waypoints: is_ptm && bit(ccer, 24),
        })
    }
}
