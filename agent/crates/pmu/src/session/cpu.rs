//! One CPU's sideband.

use runlag_perfdata::{Body, kind};

use crate::Readout;
use crate::event::Event;
use crate::ring::Ring;

pub(super) struct Cpu {
    pub number: u32,
    pub sideband: Event,
    pub sideband_ring: Ring,
    /// The thread on the CPU, once it has switched.
    running: Option<u32>,
    time_enabled: u64,
}

impl Cpu {
    pub fn new(number: u32, sideband: Event, sideband_ring: Ring) -> Self {
        Self { number, sideband, sideband_ring, running: None, time_enabled: 0 }
    }

    pub fn may_run(&self, tid: u32) -> bool {
        self.running.is_none_or(|running| running == tid)
    }

    pub fn take_sideband(&mut self, readout: &mut Readout) {
        let start = readout.records.bytes();
        self.sideband_ring.take_records(&mut readout.records.0);
        let switches =
            readout.records.iter_from(start).filter(|it| it.kind == kind::SWITCH_CPU_WIDE);
        if let Some(last) = switches.last() {
            self.running = match last.parse() {
                Ok(Body::Switch(switch)) if switch.is_out => switch.other.map(|(_, tid)| tid),
                _ => last.sample_id().ok().and_then(|id| id.tid),
            }
            .map(|tid| tid as u32);
        }
    }

    /// A CPU that goes offline loses its events for good, and their time stands still.
    pub fn has_been_offline(&mut self, since_last_call_ns: u64) -> bool {
        const JITTER_NS: u64 = 1_000_000;
        let read = || self.sideband.time_enabled().unwrap_or(0);
        let now = read();
        // If it has fallen behind, a second reading tells whether it has stopped.
        let is_behind = now + JITTER_NS < self.time_enabled + since_last_call_ns;
        let has_stopped = is_behind && read() == now;
        self.time_enabled = now;
        has_stopped
    }
}
