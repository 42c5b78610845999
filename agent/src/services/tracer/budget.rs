//! Holds the trace threads, or the whole process, to a share of a core.

use std::time::{Duration, Instant};

use runlag_tracelive::thread_time;
use rustix::time::{ClockId, clock_gettime};

/// Even in debt, or a host where starting takes all the credit would never get any trace decoded.
const MIN_TIME_PER_THREAD: Duration = Duration::from_millis(5);
/// The part of a shared budget that tracing keeps, however much the rest of the process takes.
const OWN_PART: f64 = 0.1;
/// The rest's time is forgiven beyond so many seconds' worth, so that one burst is soon forgotten.
const LONGEST_MEMORY: f64 = 60.0;

#[derive(Clone, Copy, PartialEq)]
pub struct Share {
    pub cores: f64,
    /// So many seconds' worth can be saved up.
    pub horizon: f64,
    /// Whether the process's other threads count too.
    pub is_shared: bool,
}

fn process_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Credit grows with the wall clock up to a limit, and shrinks with the CPU time that is used.
pub struct Budget {
    /// In seconds.
    credit: f64,
    /// The debt when decoding last stopped.
    floor: f64,
    share: Share,
    /// The other threads' time that has yet to be taken out of what is earned.
    others_time: f64,
    settled_at: Instant,
    thread_time: Duration,
    process_time: Duration,
}

impl Budget {
    pub fn new() -> Self {
        Self {
            credit: f64::MAX,
            floor: 0.0,
            share: Share { cores: 1.0, horizon: 1.0, is_shared: false },
            others_time: 0.0,
            settled_at: Instant::now(),
            thread_time: thread_time(),
            process_time: process_time(),
        }
    }

    /// A debt carries over, but no more than a horizon's worth at the new rate.
    pub fn set(&mut self, share: Share) {
        if self.share != share {
            (self.share, self.others_time) = (share, 0.0);
            self.credit = self.credit.clamp(-self.limit(), self.limit());
        }
    }

    fn limit(&self) -> f64 {
        self.share.cores * self.share.horizon
    }

    pub fn threads(&self) -> usize {
        self.share.cores.ceil() as usize
    }

    /// Charges this thread's time since the last call, and `more`. Returns the two together.
    pub fn settle(&mut self, more: Duration) -> Duration {
        let (now, used) = (Instant::now(), thread_time());
        let spent = used - std::mem::replace(&mut self.thread_time, used) + more;
        let before = std::mem::replace(&mut self.process_time, process_time());
        self.charge_others((self.process_time - before).as_secs_f64() - spent.as_secs_f64());
        self.apply(now - self.settled_at, spent);
        self.settled_at = now;
        spent
    }

    fn charge_others(&mut self, seconds: f64) {
        if self.share.is_shared {
            self.others_time =
                (self.others_time + seconds).clamp(0.0, LONGEST_MEMORY * self.share.cores);
        }
    }

    fn apply(&mut self, passed: Duration, spent: Duration) {
        let earned = passed.as_secs_f64() * self.share.cores;
        let paid = self.others_time.min(earned * (1.0 - OWN_PART));
        self.others_time -= paid;
        self.credit = (self.credit + earned - paid - spent.as_secs_f64()).min(self.limit());
    }

    /// What each thread may spend now.
    pub fn time_per_thread(&self) -> Duration {
        Duration::from_secs_f64(self.credit.max(0.0) / self.threads() as f64)
            .max(MIN_TIME_PER_THREAD)
    }

    pub fn is_spent(&self) -> bool {
        self.credit <= 0.0
    }

    /// From here on, time only goes to the sideband.
    pub fn mark_decoding_stopped(&mut self) {
        self.floor = self.credit.min(0.0);
    }

    pub fn is_deep_in_debt(&self) -> bool {
        self.credit < -self.limit()
    }

    /// Stopping has not helped: the sideband alone costs more than the budget.
    pub fn is_overdrawn(&self) -> bool {
        self.credit < self.floor - self.limit()
    }

    /// Zero with half of the limit saved up, and else the time until all of it is. Waking up
    /// costs too, so a sleep that earned only what is needed would never be the last.
    pub fn time_to_recover(&self) -> Duration {
        let missing = self.limit() - self.credit;
        Duration::from_secs_f64(if missing > self.limit() / 2.0 {
            missing / self.share.cores
        } else {
            0.0
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_waits_for_credit_stays_within_the_share() {
        let mut budget = Budget::new();
        budget.set(Share { cores: 0.01, horizon: 2.0, is_shared: false });
        let (mut passed, mut spent) = (Duration::ZERO, Duration::ZERO);
        for turn in 0..1000 {
            // Rounds overrun their time limit, some by far.
            let cost = budget.time_per_thread()
                + Duration::from_millis(if turn % 10 == 0 { 300 } else { 2 });
            budget.apply(cost, cost);
            let pause = budget.time_to_recover();
            budget.apply(pause, Duration::ZERO);
            let waking = Duration::from_micros(50);
            budget.apply(waking, waking);
            assert_eq!(budget.time_to_recover(), Duration::ZERO);
            let cost = cost + waking;
            (passed, spent) = (passed + cost + pause, spent + cost);
        }
        let share = spent.as_secs_f64() / passed.as_secs_f64();
        assert!((0.0098..0.01001).contains(&share), "{share}");
    }

    #[test]
    fn a_shared_budget_leaves_tracing_what_others_do_not_take_and_never_nothing() {
        for (others, expected) in [(0.0, 0.01), (0.001, 0.009), (0.006, 0.004), (0.5, 0.001)] {
            let mut budget = Budget::new();
            budget.set(Share { cores: 0.01, horizon: 4.0, is_shared: true });
            let mut spent = Duration::ZERO;
            for second in 0..6000 {
                // In bursts, as scrapes come.
                budget.charge_others(if second % 15 == 0 { 15.0 * others } else { 0.0 });
                let is_ready = budget.time_to_recover().is_zero();
                let cost = if is_ready { budget.time_per_thread() } else { Duration::ZERO };
                budget.apply(Duration::from_secs(1), cost);
                spent += cost;
            }
            let share = spent.as_secs_f64() / 6000.0;
            assert!((share - expected).abs() < 0.00002, "beside {others}: {share}");
        }
    }
}
