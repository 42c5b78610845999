//! What the probes cost the process, and when that is too much.

use std::num::NonZeroU32;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use runlag_capture::calls::{
    CALIBRATION_JUMP_BYTES, CallCounts, CallTimer, Probe, ProbeKind, ProbeSite,
    calibration_function,
};

use super::code::Site;

/// A burst may use the budget of this much time at once.
const BURST: Duration = Duration::from_secs(1);

/// The CPU time of one hit of a probe. Most of it is the trap, which eBPF cannot see.
#[derive(Clone, Copy)]
pub struct HitCost {
    emulated_ns: u64,
    stepped_ns: u64,
}

impl HitCost {
    /// Probes a function of this process and times it, because the cost differs tenfold among hosts.
    /// Also returns those probes, which nothing hits any more.
    pub fn measure(timer: &mut CallTimer) -> Result<(Self, Vec<Probe>)> {
        let address = calibration_function as extern "C" fn() as usize as u64;
        let pid = NonZeroU32::new(std::process::id()).context("this process has no id")?;
        let maps = std::fs::read("/proc/self/maps").context("cannot read /proc/self/maps")?;
        let mapping = runlag_symbols::Mapping::of_code(&maps).find(|it| it.span.contains(&address));
        let mapping = mapping.context("runlag's own code is missing from /proc/self/maps")?;
        let offset = mapping.offset_of(address);

        timer.start_timing(u64::MAX)?;
        let (mut probes, mut totals) = (Vec::new(), Vec::new());
        for (distance, roles) in
            [(0, ProbeSite::ENTRY), (CALIBRATION_JUMP_BYTES, ProbeSite::RETURN)]
        {
            timer.set_site(address + distance, ProbeSite { roles, ..ProbeSite::default() })?;
            let own_file = Path::new("/proc/self/exe");
            probes.push(timer.attach(ProbeKind::Instruction, pid, own_file, offset + distance)?);
            totals.push(time_one_call());
        }
        timer.reset()?;
        let emulated_ns = totals[0];
        let stepped_ns = totals[1].saturating_sub(emulated_ns).max(emulated_ns);
        Ok((Self { emulated_ns, stepped_ns }, probes))
    }

    pub fn of(self, site: &Site) -> u64 {
        let own = if site.is_stepped { self.stepped_ns } else { self.emulated_ns };
        if site.has_return_probe { own + self.emulated_ns } else { own }
    }
}

/// The median of short batches, which a preemption does not move.
fn time_one_call() -> u64 {
    const CALLS: u32 = 16;
    let mut batches = [(); 15].map(|()| {
        let start = Instant::now();
        for _ in 0..CALLS {
            calibration_function();
        }
        start.elapsed() / CALLS
    });
    batches.sort_unstable();
    batches[batches.len() / 2].as_nanos() as u64
}

/// The probes' load since they were last within their budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overload {
    pub percent: f64,
    pub limit_percent: f64,
    pub hits_per_second: f64,
    pub calls_per_second: f64,
}

pub struct Budget {
    /// Of one core.
    limit_percent: f64,
    /// When the probes were last within it, and the counts then.
    since: (Instant, CallCounts),
}

impl Budget {
    pub fn new(limit_percent: f64, now: Instant) -> Self {
        Self { limit_percent, since: (now, CallCounts::default()) }
    }

    pub fn check(&mut self, now: Instant, counts: CallCounts) -> Option<Overload> {
        let (then, before) = self.since;
        let (seconds, share) = ((now - then).as_secs_f64(), self.limit_percent / 100.0);
        // CPUs' counts are updated without a lock, so a reading can be slightly behind the last.
        let used = counts.cost_ns.saturating_sub(before.cost_ns) as f64 / 1e9;
        if used <= share * seconds {
            self.since = (now, counts);
        }
        if used <= share * (seconds + BURST.as_secs_f64()) {
            return None;
        }
        Some(Overload {
            percent: 100.0 * used / seconds,
            limit_percent: self.limit_percent,
            hits_per_second: counts.hits.saturating_sub(before.hits) as f64 / seconds,
            calls_per_second: counts.begun.saturating_sub(before.begun) as f64 / seconds,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The millisecond at which a limit of 5% is found exceeded, given each millisecond's load.
    fn exceeded_at(percent_at: impl Fn(u64) -> u64) -> Option<(u64, f64)> {
        let (start, mut counts) = (Instant::now(), CallCounts::default());
        let mut budget = Budget::new(5.0, start);
        (1..60_000).find_map(|time| {
            counts.cost_ns += percent_at(time) * 10_000;
            let overload = budget.check(start + Duration::from_millis(time), counts)?;
            Some((time, overload.percent.round()))
        })
    }

    #[test]
    fn a_short_burst_is_allowed_and_a_lasting_excess_is_not() {
        assert_eq!(exceeded_at(|_| 4), None);
        assert_eq!(exceeded_at(|time| if time % 1000 < 40 { 100 } else { 0 }), None);
        assert_eq!(exceeded_at(|_| 8), Some((1667, 8.0)));
        // A quiet half minute saves up nothing.
        assert_eq!(exceeded_at(|time| if time > 30_000 { 100 } else { 0 }), Some((30_053, 100.0)));
    }
}
