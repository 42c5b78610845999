//! Holds the trace threads to a share of a core.

use std::time::{Duration, Instant};

use runlag_tracelive::thread_time;

/// Even in debt, or a host where starting takes all the credit would never get any trace decoded.
const LEAST_ALLOWANCE: Duration = Duration::from_millis(5);

/// Credit grows with the wall clock up to a limit, and shrinks with the CPU time that is used.
pub struct Budget {
    /// In seconds.
    credit: f64,
    /// The debt when decoding last stopped.
    floor: f64,
    cores: f64,
    /// So many seconds' worth can be saved up.
    horizon: f64,
    settled_at: Instant,
    thread_time: Duration,
}

impl Budget {
    pub fn new() -> Self {
        Self {
            credit: f64::MAX,
            floor: 0.0,
            cores: 1.0,
            horizon: 1.0,
            settled_at: Instant::now(),
            thread_time: thread_time(),
        }
    }

    /// A debt carries over, but no more than a horizon's worth at the new rate.
    pub fn set(&mut self, cores: f64, horizon: Duration) {
        if (self.cores, self.horizon) != (cores, horizon.as_secs_f64()) {
            (self.cores, self.horizon) = (cores, horizon.as_secs_f64());
            self.credit = self.credit.clamp(-self.limit(), self.limit());
        }
    }

    fn limit(&self) -> f64 {
        self.cores * self.horizon
    }

    pub fn threads(&self) -> usize {
        self.cores.ceil() as usize
    }

    /// Charges this thread's time since the last call, and `more`. Returns the two together.
    pub fn settle(&mut self, more: Duration) -> Duration {
        let (now, used) = (Instant::now(), thread_time());
        let spent = used - std::mem::replace(&mut self.thread_time, used) + more;
        self.apply(now - self.settled_at, spent);
        self.settled_at = now;
        spent
    }

    fn apply(&mut self, passed: Duration, spent: Duration) {
        let earned = passed.as_secs_f64() * self.cores;
        self.credit = (self.credit + earned - spent.as_secs_f64()).min(self.limit());
    }

    /// What each thread may spend now.
    pub fn allowance(&self) -> Duration {
        Duration::from_secs_f64(self.credit.max(0.0) / self.threads() as f64).max(LEAST_ALLOWANCE)
    }

    pub fn is_spent(&self) -> bool {
        self.credit <= 0.0
    }

    /// From here on, time only goes to the sideband.
    pub fn rest(&mut self) {
        self.floor = self.credit.min(0.0);
    }

    pub fn is_deep_in_debt(&self) -> bool {
        self.credit < -self.limit()
    }

    /// Resting has not helped: the sideband alone costs more than the budget.
    pub fn is_overdrawn(&self) -> bool {
        self.credit < self.floor - self.limit()
    }

    /// Zero with half of the limit saved up, and else the time until all of it is. Waking up
    /// costs too, so a sleep that earned only what is needed would never be the last.
    pub fn time_to_recover(&self) -> Duration {
        let missing = self.limit() - self.credit;
        Duration::from_secs_f64(if missing > self.limit() / 2.0 {
            missing / self.cores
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
        budget.set(0.01, Duration::from_secs(2));
        let (mut passed, mut spent) = (Duration::ZERO, Duration::ZERO);
        for turn in 0..1000 {
            // Rounds overrun their allowance, some by far.
            let cost =
                budget.allowance() + Duration::from_millis(if turn % 10 == 0 { 300 } else { 2 });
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
}
