//! The time that interrupts and a hypervisor take from a CPU, whichever task is on it.
//!
//! A task notes its CPU's clocks of both when it becomes ready. The scheduler updates those clocks
//! only now and then, so the two readings usually span more than the delay.

/// Coarse times are in units of 1,024 ns, and wrap after 73 minutes.
pub const COARSE_SHIFT: u32 = 10;

#[inline(always)]
pub const fn coarse(time_ns: u64) -> u32 {
    (time_ns >> COARSE_SHIFT) as u32
}

/// Nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Interruptions {
    pub interrupt: u64,
    pub steal: u64,
}

/// A reading of one CPU's clocks, or the difference of two, in coarse units.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CpuClocks {
    /// The scheduler's clock when it last updated the others, or 0 if they were never read.
    pub updated: u32,
    pub interrupt: u32,
    pub steal: u32,
}

impl CpuClocks {
    #[inline(always)]
    pub const fn minus(self, other: Self) -> Self {
        Self {
            updated: self.updated.wrapping_sub(other.updated),
            interrupt: self.interrupt.wrapping_sub(other.interrupt),
            steal: self.steal.wrapping_sub(other.steal),
        }
    }

    /// A difference in nanoseconds. A softirq whose end was not seen is taken back, so it can be negative.
    #[inline(always)]
    pub fn elapsed(self) -> Interruptions {
        let ns = |time: u32| ((time as i32).max(0) as u64) << COARSE_SHIFT;
        Interruptions { interrupt: ns(self.interrupt), steal: ns(self.steal) }
    }

    /// The part of a difference that lies in a delay which ended at the later reading.
    ///
    /// `waking_ns` is how long the CPU stayed idle after another one had woken the task.
    #[inline(always)]
    pub fn during(self, delay: u64, is_interrupt_exact: bool, waking_ns: u64) -> Interruptions {
        let Interruptions { mut interrupt, steal } = self.elapsed();
        let span = u64::from(self.updated);
        let before = span.saturating_sub(delay >> COARSE_SHIFT);
        if !is_interrupt_exact && before != 0 {
            // Interrupts are many and brief, so they are taken to be spread evenly.
            interrupt -= ((interrupt >> COARSE_SHIFT) * before / span.max(1)) << COARSE_SHIFT;
        }
        // Steal comes in long pauses, and one that holds a timer up ends just before the wakeup. So
        // only what cannot have come before counts. But nothing is stolen from a CPU that is halted.
        let certain = steal.saturating_sub(before << COARSE_SHIFT);
        Interruptions { interrupt, steal: certain.max(steal.min(waking_ns)) }
    }
}
