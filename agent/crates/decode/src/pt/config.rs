//! What a trace does not say about how it was recorded.

use std::ops::{Range, RangeInclusive};

use crate::{ImageId, Place};

/// The default suits a bare buffer, whose times are then those of its TSC packets.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// An MTC packet comes every 2^this ticks of the crystal clock.
    pub mtc_period: u8,
    /// TSC ticks per crystal tick, as a fraction. MTC packets are of no use without it.
    pub tsc_per_crystal: Option<(u32, u32)>,
    /// The TSC's rate in bus clocks. CYC packets are of no use without it.
    pub nominal_ratio: Option<u8>,
    /// Without it times are in TSC ticks.
    pub conversion: Option<Conversion>,
    pub filters: Vec<Filter>,
    /// Whether the images are the host's, so that a virtual machine's code cannot be followed.
    pub skips_guests: bool,
    /// When the trace was made, if that is known. A TSC packet from any other time, or one that goes
    /// back, is a virtual machine's: trace of user code alone has no other sign of one.
    pub times: Option<RangeInclusive<u64>>,
    /// Whether a quick decode gives the addresses at sync points only.
    pub is_very_quick: bool,
}

/// From TSC ticks to nanoseconds, as in `perf_event_mmap_page`.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    pub shift: u8,
    pub mult: u32,
    pub zero: u64,
}

impl Conversion {
    #[inline(always)]
    pub fn nanoseconds(&self, tsc: u64) -> u64 {
        let scaled = (u128::from(tsc) * u128::from(self.mult)) >> (self.shift & 63);
        self.zero.wrapping_add(scaled as u64)
    }
}

/// An address filter.
#[derive(Clone, Debug)]
pub struct Filter {
    /// With none, `range` holds kernel addresses instead of offsets.
    pub image: Option<ImageId>,
    pub range: Range<u64>,
    /// Tracing stops for good in the range, instead of being confined to it.
    pub stops: bool,
}

impl Config {
    pub(super) fn is_filtered_out(&self, address: u64, place: Place) -> bool {
        let holds = |filter: &Filter| match filter.image {
            None => filter.range.contains(&address),
            Some(image) => place.image == image && filter.range.contains(&place.offset),
        };
        let mut traced = self.filters.iter().filter(|filter| !filter.stops).peekable();
        traced.peek().is_some() && !traced.any(holds)
            || self.filters.iter().any(|filter| filter.stops && holds(filter))
    }
}
