//! Limits on the CPU time that goes into the history, and into watching busy processes.

use std::time::Instant;

use crate::support::token_bucket::TokenBucket;

const BURST_SECONDS: f64 = 0.3;

/// CPU time for the work that admission does not limit: 1% of a core in all. Each kind has its own,
/// so that one large symbol table does not stop the others.
pub struct Budgets {
    pub scans: TokenBucket,
    pub history: TokenBucket,
    pub background_history: TokenBucket,
    pub profiles: TokenBucket,
}

impl Budgets {
    pub fn new(now: Instant) -> Self {
        let [scans, history, background_history, profiles] =
            [0.003, 0.0025, 0.0005, 0.002].map(|share| TokenBucket::new(BURST_SECONDS, share, now));
        Self { scans, history, background_history, profiles }
    }

    pub fn for_busy_processes(now: Instant) -> TokenBucket {
        TokenBucket::new(BURST_SECONDS, 0.002, now)
    }
}
