//! One AUX ring, and the events that write to it.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use runlag_perfdata::{Aux, Body, SampleId};

use super::reading::Reading;
use super::recovery::Marked;
use crate::event::Event;
use crate::ring::Ring;
use crate::{Chunk, Error, Readout};

const TRUNCATED: u64 = 1;
const PARTIAL: u64 = 4;

/// Why the kernel has stopped tracing.
#[derive(Clone, Copy)]
pub(super) enum Stop {
    /// From this time on there was no room.
    Full(u64),
    /// The CPU cannot trace while VMX is on, and that was so for an unknown time.
    Vmx,
}

pub(super) struct Trace {
    /// As in a [`Chunk`].
    pub owner: u32,
    /// Each with its thread, unless there is just one for the whole CPU.
    pub events: Vec<(Option<u32>, Event)>,
    /// So many of the events, from the first on, are known to have outlived their threads.
    pub ended: usize,
    /// `Some` once the ring has been full, if the events come and go with threads.
    pub marked: Option<Marked>,
    /// How soon to read again, if the kernel will not say.
    pub pace: Option<Duration>,
    ring: Ring,
    reading: Reading,
    size: u64,
    tail: u64,
    /// As of the last reading, and when that was.
    head: u64,
    read_at: u64,
    /// Of the last AUX record.
    last: SampleId,
}

impl Trace {
    pub fn new(
        owner: u32,
        event: (Option<u32>, Event),
        ring: Ring,
        size: u64,
        reading: Reading,
    ) -> Self {
        let (ended, marked, pace, tail, head, read_at, last) = Default::default();
        let events = vec![event];
        Self { owner, events, ended, marked, pace, ring, reading, size, tail, head, read_at, last }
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

    /// Moves the new records to `readout`, and with them the trace if that is streamed.
    pub fn take(&mut self, readout: &mut Readout) -> Result<Option<Stop>, Error> {
        let (first, earlier_head) = (self.tail, self.head);
        let mut stop = self.take_once(readout, first)?;
        // Before the room was given back, the kernel may have run out of it.
        fence(Ordering::SeqCst);
        if stop.is_none() && self.is_full(first, self.ring.aux_head()) {
            stop = self.take_once(readout, first)?;
        }
        let passed =
            readout.until.saturating_sub(std::mem::replace(&mut self.read_at, readout.until));
        self.pace = self.reading.pace(self.size, self.head.saturating_sub(earlier_head), passed);
        Ok(stop)
    }

    fn is_full(&self, tail: u64, head: u64) -> bool {
        self.reading != Reading::Overwritten && head - tail >= self.size - 1
    }

    /// `first` is the tail that the kernel has been going by.
    fn take_once(&mut self, readout: &mut Readout, first: u64) -> Result<Option<Stop>, Error> {
        // The head covers for records that were lost, and records may be ahead of the head.
        let (start, mut end) = (readout.records.bytes(), self.ring.aux_head());
        self.ring.take_records(&mut readout.records.0);
        let is_streamed = matches!(self.reading, Reading::Streamed | Reading::Paced);
        let mut stop = None;
        for record in readout.records.iter_from(start) {
            let (Ok(Body::Aux(aux)), Ok(id)) = (record.parse(), record.sample_id()) else {
                continue;
            };
            let (reach, cpu) = (aux.offset + aux.size, id.cpu.unwrap_or(self.owner));
            let is_unwritten = if is_streamed { reach == 0 } else { aux.offset == 0 };
            (end, self.last) = (end.max(reach), id);
            if aux.flags & PARTIAL != 0 {
                if is_unwritten {
                    return Err(Error::Vmx(cpu));
                }
                stop = Some(Stop::Vmx);
            } else if aux.flags & TRUNCATED != 0 {
                if reach == 0 {
                    return Err(Error::Refused(cpu));
                }
                stop = stop.or(id.time.map(Stop::Full));
            } else {
                continue;
            }
            // While the ring stays full, each thread that arrives says so again.
            let is_repeat = reach <= self.tail
                && readout.chunks.last().is_some_and(|it| it.owner == self.owner);
            if is_streamed && !is_repeat {
                readout.chunks.push(self.cut(reach.max(self.tail), true));
            }
        }
        if self.reading == Reading::Overwritten {
            return Ok(stop);
        }
        // With no room at all, the kernel stops the event and writes no record of that.
        let is_full = end > self.tail && self.is_full(first, end);
        if is_full {
            stop = stop.or(Some(Stop::Full(self.last.time.unwrap_or(0))));
            self.record_gap(end, readout);
        }
        if !is_streamed {
            self.tail = self.tail.max(end.saturating_sub(self.size / 2));
        } else if end > self.tail {
            readout.chunks.push(self.cut(end, is_full));
        }
        self.head = end;
        self.ring.free_aux(self.tail);
        Ok(stop)
    }

    fn record_gap(&self, offset: u64, readout: &mut Readout) {
        readout.records.push(&Body::Aux(Aux { offset, size: 0, flags: TRUNCATED }), &self.last);
    }

    /// Says that trace is missing from what has been taken, for the sake of files.
    pub fn record_hole(&self, readout: &mut Readout) {
        self.record_gap(self.head, readout);
    }

    /// The contents of a ring that is not streamed, oldest first. Tracing must be off.
    pub fn copy_ring(&self, head_wraps: bool) -> Chunk {
        let Self { ring, size, .. } = self;
        // PT's head is only a position in the ring, so it is assumed to have wrapped. What was never written is
        // still zero, and cannot hold a sync point.
        let end = ring.aux_head() + if head_wraps { *size } else { 0 };
        let mut bytes = ring.copy_aux(end.saturating_sub(*size).max(self.tail)..end);
        if head_wraps {
            bytes.drain(..bytes.iter().take_while(|byte| **byte == 0).count());
        }
        let offset = end - bytes.len() as u64;
        Chunk { owner: self.owner, offset, bytes: Arc::new(bytes), is_truncated: false }
    }
}
