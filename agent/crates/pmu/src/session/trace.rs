//! One AUX ring, and the events that write to it.

use std::sync::Arc;

use runlag_perfdata::{Aux, Body, SampleId};

use crate::event::Event;
use crate::ring::Ring;
use crate::{Chunk, Error, Readout};

const TRUNCATED: u64 = 1;

pub(super) struct Trace {
    /// As in a [`Chunk`].
    pub owner: u32,
    /// Each with its thread, unless there is just one for the whole CPU.
    pub events: Vec<(Option<u32>, Event)>,
    /// So many of the events, from the first on, are known to have outlived their threads.
    pub ended: usize,
    ring: Ring,
    size: u64,
    tail: u64,
}

impl Trace {
    pub fn new(owner: u32, event: (Option<u32>, Event), ring: Ring, size: u64) -> Self {
        Self { owner, events: vec![event], ended: 0, ring, size, tail: 0 }
    }

    /// An event to wait on.
    pub fn live(&self) -> Option<&Event> {
        Some(&self.events.get(self.ended)?.1)
    }

    fn cut(&mut self, end: u64, is_truncated: bool) -> Chunk {
        let offset = std::mem::replace(&mut self.tail, end);
        let bytes = Arc::new(self.ring.copy_aux(offset..end));
        Chunk { owner: self.owner, offset, bytes, is_truncated }
    }

    pub fn set_tracing(&self, is_on: bool) -> Result<(), Error> {
        let set = if is_on { Event::enable } else { Event::disable };
        let mut events = self.events[self.ended..].iter();
        events.try_for_each(|(_, event)| set(event)).map_err(Error::kernel("switch tracing"))
    }

    /// A thread that is not running has handed its trace over already.
    pub fn flush(&self, may_run: impl Fn(u32) -> bool) -> Result<(), Error> {
        let events = self.events[self.ended..].iter();
        let mut running = events.filter(|(tid, _)| tid.is_none_or(&may_run));
        running.try_for_each(|(_, event)| event.flush()).map_err(Error::kernel("flush the trace"))
    }

    /// Returns the time at which the kernel turned tracing off for want of room, if it did.
    pub fn take(&mut self, readout: &mut Readout, overwrites: bool) -> Result<Option<u64>, Error> {
        // The head covers for records that were lost, and records may be ahead of the head.
        let (first, start, mut end) = (self.tail, readout.records.bytes(), self.ring.aux_head());
        self.ring.take_records(&mut readout.records.0);
        let (mut stopped_at, mut last) = (None, SampleId::default());
        for record in readout.records.iter_from(start) {
            let (Ok(Body::Aux(aux)), Ok(id)) = (record.parse(), record.sample_id()) else {
                continue;
            };
            let (reach, is_truncated) = (aux.offset + aux.size, aux.flags & TRUNCATED != 0);
            if is_truncated && reach == 0 {
                return Err(Error::Refused(id.cpu.unwrap_or(self.owner)));
            }
            (end, last) = (end.max(reach), id);
            if is_truncated {
                stopped_at = stopped_at.or(id.time);
                if !overwrites {
                    readout.chunks.push(self.cut(reach.max(self.tail), true));
                }
            }
        }
        if overwrites {
            return Ok(stopped_at);
        }
        // With no room at all, the kernel disables the event and writes no record of that.
        let is_full = end > self.tail && end - first >= self.size - 1;
        if is_full {
            stopped_at = stopped_at.or(last.time).or(Some(0));
            readout.records.push(&Body::Aux(Aux { offset: end, size: 0, flags: TRUNCATED }), &last);
        }
        if end > self.tail {
            readout.chunks.push(self.cut(end, is_full));
        }
        self.ring.free_aux(self.tail);
        Ok(stopped_at)
    }

    /// The contents of an overwriting ring, oldest first. Tracing must be off.
    pub fn copy_ring(&self, head_wraps: bool) -> Chunk {
        let Self { ring, size, .. } = self;
        // PT's head is only a position in the ring, so it is assumed to have wrapped. What was never written is
        // still zero, and cannot hold a sync point.
        let end = ring.aux_head() + if head_wraps { *size } else { 0 };
        let mut bytes = ring.copy_aux(end.saturating_sub(*size)..end);
        if head_wraps {
            bytes.drain(..bytes.iter().take_while(|byte| **byte == 0).count());
        }
        let offset = end - bytes.len() as u64;
        Chunk { owner: self.owner, offset, bytes: Arc::new(bytes), is_truncated: false }
    }
}
