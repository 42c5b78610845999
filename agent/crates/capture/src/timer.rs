//! A timer on one CPU that runs an eBPF program. Unlike aya's, its period can be changed.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{self, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use runlag_sync::lock;

use crate::Capture;

/// The period varies by up to this much either way.
const VARIATION_PERCENT: u64 = 15;

pub(crate) struct Timer {
    event: OwnedFd,
    mean_period_ns: u64,
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Timer {
    pub fn start(program: BorrowedFd, cpu: u32, mean_period_ns: u64) -> io::Result<Self> {
        let mut attr = perf_event_attr {
            type_: bindings::PERF_TYPE_SOFTWARE,
            size: size_of::<perf_event_attr>() as u32,
            config: bindings::PERF_COUNT_SW_CPU_CLOCK.into(),
            ..perf_event_attr::default()
        };
        attr.__bindgen_anon_1.sample_period = mean_period_ns;
        let flags = bindings::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attr` is as long as its `size` says, and nothing else owns the new descriptor.
        let event = unsafe {
            OwnedFd::from_raw_fd(checked(perf_event_open(&mut attr, -1, cpu as i32, -1, flags))?)
        };
        // SAFETY: the request takes no pointer.
        checked(unsafe { ioctls::SET_BPF(event.as_raw_fd(), program.as_raw_fd() as u32) })?;
        Ok(Self { event, mean_period_ns })
    }

    fn vary(&self, seed: u64) -> io::Result<()> {
        let period = varied(self.mean_period_ns, seed);
        // SAFETY: the request reads one `u64`, which outlives the call.
        checked(unsafe { libc::ioctl(self.event.as_raw_fd(), bindings::PERIOD as _, &period) })
            .map(drop)
    }
}

fn varied(mean: u64, seed: u64) -> u64 {
    let reach = mean * VARIATION_PERCENT / 100;
    mean - reach + (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % (2 * reach + 1)
}

impl Capture {
    /// Gives a CPU's stack sampler another period, with the same mean.
    ///
    /// Tasks that take turns can fall into step with a fixed period, and one of them then gets the
    /// other's samples. Call this about once a second while the samples matter.
    pub fn vary_sampling(&self, cpu: u32) {
        if let Some(Err(error)) = lock(&self.timers).by_cpu.get(&cpu).map(|it| it.vary(self.now()))
        {
            log::debug!("cannot change the sampling period of CPU {cpu}: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_spread_around_their_mean() {
        let periods =
            Vec::from_iter((0..1000).map(|second| varied(20_000, second * 1_000_000_007)));
        assert!(periods.iter().all(|period| (17_000..=23_000).contains(period)));
        assert!((19_800..20_200).contains(&(periods.iter().sum::<u64>() / 1000)));
        assert!(periods.iter().filter(|period| period.abs_diff(20_000) < 200).count() < 100);
    }
}
