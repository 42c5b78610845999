//! Breaks long work up, so that the agent does not itself cause the delays that it reports.

use std::time::{Duration, Instant};

const WORK: Duration = Duration::from_millis(1);
/// A sleep, because `sched_yield` does not let a task of a lower class run.
const PAUSE: Duration = Duration::from_micros(200);

pub struct Pacer {
    resumed: Instant,
}

impl Pacer {
    #[expect(clippy::new_without_default, reason = "it reads the clock")]
    pub fn new() -> Self {
        Self { resumed: Instant::now() }
    }

    pub fn pause_if_due(&mut self) {
        if self.resumed.elapsed() >= WORK {
            std::thread::sleep(PAUSE);
            self.resumed = Instant::now();
        }
    }
}
