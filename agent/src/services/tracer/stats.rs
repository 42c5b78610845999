//! What the trace thread publishes for the metrics.

use std::time::{Duration, Instant};

use runlag_decode::Gap;
use runlag_tracelive::Histogram;

pub const ERROR_KINDS: [&str; 7] =
    ["overflow", "buffer_full", "bad_packet", "mismatch", "no_code", "busy", "setup"];
/// The share of time traced is that of the last one to two of these.
const SHARE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub is_active: bool,
    pub bytes: u64,
    pub backlog_bytes: u64,
    pub instructions: u64,
    pub dropped_bytes: u64,
    pub lost_records: u64,
    pub lost_calls: u64,
    pub errors: [u64; ERROR_KINDS.len()],
    /// Time that was traced and decoded, or held in rings, averaged over the CPUs in scope.
    pub traced: Duration,
    pub cpu_time: Duration,
}

impl Counts {
    pub fn add_error(&mut self, kind: &str, count: u64) {
        if let Some(at) = ERROR_KINDS.iter().position(|it| *it == kind) {
            self.errors[at] += count;
        }
    }

    pub fn add_gaps(&mut self, gap: Gap, count: u64) {
        let kind = match gap {
            Gap::Overflow => "overflow",
            Gap::Lost => "buffer_full",
            Gap::BadPacket => "bad_packet",
            Gap::NoCode => "no_code",
            _ => "mismatch",
        };
        self.add_error(kind, count);
    }
}

pub struct Stats {
    pub counts: Counts,
    pub functions: Vec<Histogram>,
    /// Two earlier moments, and the time that had been traced by then.
    marks: [(Instant, Duration); 2],
}

impl Default for Stats {
    fn default() -> Self {
        Self {
            counts: Counts::default(),
            functions: Vec::new(),
            marks: [(Instant::now(), Duration::ZERO); 2],
        }
    }
}

impl Stats {
    /// The share of the last minute or so that was traced.
    pub fn traced_share(&mut self) -> f64 {
        if self.marks[1].0.elapsed() > SHARE_PERIOD {
            self.marks = [self.marks[1], (Instant::now(), self.counts.traced)];
        }
        let (since, traced) = self.marks[0];
        (self.counts.traced - traced).div_duration_f64(since.elapsed()).min(1.0)
    }
}
