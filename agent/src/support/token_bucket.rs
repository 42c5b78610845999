//! A limit on a rate, such as that of incidents or of CPU time.

use std::time::{Duration, Instant};

pub use runlag_tracelive::thread_time;

/// Fills at a steady rate, up to a limit.
pub struct TokenBucket {
    left: f64,
    most: f64,
    per_second: f64,
    at: Instant,
}

impl TokenBucket {
    pub fn new(most: f64, per_second: f64, now: Instant) -> Self {
        Self { left: most, most, per_second, at: now }
    }

    pub fn left(&mut self, now: Instant) -> f64 {
        self.left = self.most.min(self.left + (now - self.at).as_secs_f64() * self.per_second);
        self.at = now;
        self.left
    }

    pub fn spend(&mut self, amount: f64) {
        self.left -= amount;
    }

    /// How long it takes until some is left.
    pub fn time_until_available(&mut self, now: Instant) -> Duration {
        Duration::from_secs_f64((-self.left(now)).max(0.0) / self.per_second)
    }

    /// Does `work`, and spends the seconds of CPU time that it took.
    pub fn charge<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (before, outcome) = (thread_time(), work());
        self.spend((thread_time() - before).as_secs_f64());
        outcome
    }

    /// The same, if any is left.
    pub fn attempt<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        if self.left(Instant::now()) > 0.0 { Some(self.charge(work)) } else { None }
    }
}
