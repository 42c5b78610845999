//! One CPU's events and rings.

use std::sync::Arc;

use runlag_perfdata::{Aux, Body, SampleId, kind};

use crate::event::Event;
use crate::ring::Ring;
use crate::{Chunk, Error, Harvest};

const TRUNCATED: u64 = 1;

pub(super) struct Cpu {
    pub number: u32,
    pub sideband: Event,
    pub sideband_ring: Ring,
    pub trace: Option<Trace>,
    /// The thread on the CPU, once it has switched.
    running: Option<u32>,
    time_enabled: u64,
}

pub(super) struct Trace {
    /// Each with its thread, unless there is just one for the whole CPU.
    pub events: Vec<(Option<u32>, Event)>,
    /// So many of the events, from the first on, are known to have outlived their threads.
    pub ended: usize,
    ring: Ring,
    size: u64,
    tail: u64,
}

impl Trace {
    pub fn new(events: Vec<(Option<u32>, Event)>, ring: Ring, size: u64) -> Self {
        Self { events, ended: 0, ring, size, tail: 0 }
    }

    /// An event to wait on.
    pub fn live(&self) -> Option<&Event> {
        Some(&self.events.get(self.ended)?.1)
    }

    fn cut(&mut self, cpu: u32, end: u64, is_truncated: bool) -> Chunk {
        let offset = std::mem::replace(&mut self.tail, end);
        Chunk { cpu, offset, bytes: Arc::new(self.ring.copy_aux(offset..end)), is_truncated }
    }
}

impl Cpu {
    pub fn new(number: u32, sideband: Event, sideband_ring: Ring) -> Self {
        Self { number, sideband, sideband_ring, trace: None, running: None, time_enabled: 0 }
    }

    fn events(&self) -> impl Iterator<Item = &(Option<u32>, Event)> {
        self.trace.iter().flat_map(|trace| &trace.events[trace.ended..])
    }

    pub fn set_tracing(&self, is_on: bool) -> Result<(), Error> {
        let set = if is_on { Event::enable } else { Event::disable };
        self.events().try_for_each(|(_, event)| set(event)).map_err(Error::kernel("switch tracing"))
    }

    /// A thread that is not running has handed its trace over already.
    pub fn flush(&self) -> Result<(), Error> {
        let may_run = |tid: Option<u32>| tid.zip(self.running).is_none_or(|(tid, it)| tid == it);
        let mut running = self.events().filter(|(tid, _)| may_run(*tid));
        running.try_for_each(|(_, event)| event.flush()).map_err(Error::kernel("flush the trace"))
    }

    pub fn take_sideband(&mut self, harvest: &mut Harvest) {
        let start = harvest.records.bytes();
        self.sideband_ring.take_records(&mut harvest.records.0);
        let switches =
            harvest.records.iter_from(start).filter(|it| it.kind == kind::SWITCH_CPU_WIDE);
        if let Some(last) = switches.last() {
            self.running = match last.parse() {
                Ok(Body::Switch(switch)) if switch.is_out => switch.other.map(|(_, tid)| tid),
                _ => last.sample_id().ok().and_then(|id| id.tid),
            }
            .map(|tid| tid as u32);
        }
    }

    /// Returns the time at which the kernel turned tracing off for want of room, if it did.
    pub fn take_trace(
        &mut self,
        harvest: &mut Harvest,
        overwrites: bool,
    ) -> Result<Option<u64>, Error> {
        let Some(trace) = &mut self.trace else { return Ok(None) };
        // The head covers for records that were lost, and records may be ahead of the head.
        let (first, start, mut end) = (trace.tail, harvest.records.bytes(), trace.ring.aux_head());
        trace.ring.take_records(&mut harvest.records.0);
        let (mut stopped_at, mut last) = (None, SampleId::default());
        for record in harvest.records.iter_from(start) {
            let (Ok(Body::Aux(aux)), Ok(id)) = (record.parse(), record.sample_id()) else {
                continue;
            };
            let (reach, is_truncated) = (aux.offset + aux.size, aux.flags & TRUNCATED != 0);
            if is_truncated && reach == 0 {
                return Err(Error::Refused(self.number));
            }
            (end, last) = (end.max(reach), id);
            if is_truncated {
                stopped_at = stopped_at.or(id.time);
                harvest.chunks.extend(
                    (!overwrites).then(|| trace.cut(self.number, reach.max(trace.tail), true)),
                );
            }
        }
        if overwrites {
            return Ok(stopped_at);
        }
        // With no room at all, the kernel disables the event and writes no record of that.
        let is_full = end > trace.tail && end - first >= trace.size - 1;
        if is_full {
            stopped_at = stopped_at.or(last.time).or(Some(0));
            harvest.records.push(&Body::Aux(Aux { offset: end, size: 0, flags: TRUNCATED }), &last);
        }
        if end > trace.tail {
            harvest.chunks.push(trace.cut(self.number, end, is_full));
        }
        trace.ring.free_aux(trace.tail);
        Ok(stopped_at)
    }

    /// The contents of an overwriting ring, oldest first. Tracing must be off.
    pub fn copy_ring(&self, head_wraps: bool) -> Option<Chunk> {
        let Trace { ring, size, .. } = self.trace.as_ref()?;
        // PT's head is only a position in the ring, so a lap is assumed. What was never written is
        // still zero, and cannot hold a sync point.
        let end = ring.aux_head() + if head_wraps { *size } else { 0 };
        let mut bytes = ring.copy_aux(end.saturating_sub(*size)..end);
        if head_wraps {
            bytes.drain(..bytes.iter().take_while(|byte| **byte == 0).count());
        }
        let offset = end - bytes.len() as u64;
        Some(Chunk { cpu: self.number, offset, bytes: Arc::new(bytes), is_truncated: false })
    }

    /// A CPU that goes offline loses its events for good, and their time stands still.
    pub fn has_been_offline(&mut self) -> bool {
        let now = self.sideband.time_enabled().unwrap_or(0);
        std::mem::replace(&mut self.time_enabled, now) == now
    }
}
