//! Three clocks: the counter that dates trace, perf's clock that is made from it, and the caller's.

#![allow(unsafe_code)]

/// The TSC, or Arm's virtual counter.
pub(crate) fn counter() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has both instructions, and neither touches memory.
    unsafe {
        std::arch::x86_64::_mm_lfence();
        std::arch::x86_64::_rdtsc()
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets user space read this register, or emulates that.
    unsafe {
        let ticks;
        std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks, options(nostack));
        ticks
    }
}

/// The counter and the clock `now` at one moment: of a few readings, the least disturbed.
pub(crate) fn pair(now: impl Fn() -> u64) -> (u64, u64) {
    let read = |_| {
        let (before, time) = (counter(), now());
        let spread = counter().saturating_sub(before);
        (spread, before + spread / 2, time)
    };
    let (_, ticks, time) = (0..4).map(read).min().unwrap_or_default();
    (ticks, time)
}
