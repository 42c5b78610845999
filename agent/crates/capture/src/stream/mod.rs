//! Merges the CPUs' rings into one stream in time order. Each reader has its own position, so a
//! slow one loses records, is told so, and affects nobody else.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::time::{Duration, Instant};

use runlag_layout::{Body, Record, WHOLE_SLICE};

use crate::ring::Rings;
use crate::{Arrival, Capture, Event, Migration, Switch, TaskState, TimeSlice};

/// Covers a hook's mark that is still in its CPU's store buffer, and skew between CPUs' clocks.
const SETTLE_NS: u64 = 200_000;

/// How far back to look, past migrations, for the switch that began a CPU's first time slice.
const LOOK_BACK: u64 = 256;

pub struct Stream<'a> {
    rings: &'a Rings,
    cursors: Vec<Cursor>,
}

#[derive(Default)]
struct Cursor {
    cpu: usize,
    position: u64,
    head: u64,
    /// The record before `position`, read and not yet delivered.
    ahead: Option<Record>,
    lost: u64,
    /// The latest switch. It is unpacked only for readers that use it.
    last_switch: Option<Record>,
}

impl Capture {
    /// The time from which the flight recorder holds every CPU's events.
    pub fn recorded_since(&self) -> u64 {
        let rings = (0..self.rings.count()).filter_map(|cpu| self.rings.complete_since(cpu));
        rings.fold(self.armed_at, u64::max)
    }

    /// The number of CPUs that have a ring.
    pub fn recorded_cpus(&self) -> u32 {
        self.rings.count() as u32
    }

    /// How many CPUs are running a task.
    pub fn busy_cpus(&self) -> usize {
        self.rings.busy_cpus()
    }

    /// The task that had a CPU for all of a span, if one had.
    pub fn ran_throughout(&self, cpu: u32, span: std::ops::RangeInclusive<u64>) -> Option<u32> {
        let cpu = Some(cpu as usize).filter(|&cpu| cpu < self.rings.count())?;
        if let Some((tid, since)) = self.rings.unrecorded_task(cpu)
            && since < *span.end()
        {
            return (since <= *span.start()).then_some(tid);
        }
        let slice =
            slice_from(&switch_before(&self.rings, cpu, self.rings.seek(cpu, *span.end()))?)?;
        (slice.since <= *span.start()).then_some(slice.arrival.tid)
    }

    /// The events from `time` on.
    pub fn stream(&self, time: u64) -> Stream<'_> {
        Stream::new(&self.rings, time)
    }
}

/// The last switch on a CPU before the record at `position`.
fn switch_before(rings: &Rings, cpu: usize, position: u64) -> Option<Record> {
    let earlier = (position.saturating_sub(LOOK_BACK)..position).rev();
    earlier.map_while(|at| rings.record(cpu, at)).find(|record| slice_from(record).is_some())
}

/// The time slice that a switch begins.
#[inline(always)]
fn slice_from(record: &Record) -> Option<TimeSlice> {
    match record.unpack() {
        (since, _, Body::Switch { next, .. }) => {
            Some(TimeSlice { since, arrival: Arrival::new(since, next) })
        }
        _ => None,
    }
}

impl<'a> Stream<'a> {
    fn new(rings: &'a Rings, time: u64) -> Self {
        let cursor = |cpu| {
            let position = rings.seek(cpu, time);
            let last_switch = switch_before(rings, cpu, position);
            Cursor { cpu, position, last_switch, ..Cursor::default() }
        };
        Self { rings, cursors: (0..rings.count()).map(cursor).collect() }
    }

    /// How many records each CPU has written that have not been read.
    pub fn backlogs(&self) -> Vec<u64> {
        let backlog = |it: &Cursor| self.rings.head(it.cpu).position.saturating_sub(it.position);
        self.cursors.iter().map(backlog).collect()
    }

    /// Passes over all but a CPU's latest records, as if they were lost, and gives how many are left.
    pub fn keep_latest(&mut self, cpu: u32, count: u64) -> u64 {
        let (rings, cursor) = (self.rings, &mut self.cursors[cpu as usize]);
        let head = rings.head(cursor.cpu).position;
        let first = head.saturating_sub(count).max(rings.tail(cursor.cpu));
        if first > cursor.position {
            cursor.lost += first - cursor.position + u64::from(cursor.ahead.take().is_some());
            cursor.position = first;
        }
        head.saturating_sub(cursor.position)
    }

    /// Delivers everything up to `end`, which is not in the future.
    ///
    /// The last events are released only once no other CPU's can precede them. A CPU that stalls in
    /// a hook is waited for as long as `patience`.
    pub fn read_until(
        &mut self,
        capture: &Capture,
        end: u64,
        patience: Duration,
        mut deliver: impl FnMut(Event),
    ) {
        let deadline = Instant::now() + patience;
        while let Some(until) = self.read(capture.now(), end, usize::MAX, &mut deliver)
            && until < end
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_nanos(SETTLE_NS));
        }
    }

    /// Delivers, in time order, about `limit` events at most, none later than `end`.
    ///
    /// `now` is a reading of the clock. Returns the time up to which all has now been delivered,
    /// or `None` if the limit came first.
    pub fn read(
        &mut self,
        now: u64,
        end: u64,
        limit: usize,
        mut deliver: impl FnMut(Event),
    ) -> Option<u64> {
        let rings = self.rings;
        let mut horizon = end.min(now.saturating_sub(SETTLE_NS));
        let mut earliest = BinaryHeap::with_capacity(self.cursors.len());
        for cursor in &mut self.cursors {
            let head = rings.head(cursor.cpu);
            if head.is_writing {
                let last = head.position.checked_sub(1).and_then(|at| rings.read(cursor.cpu, at));
                horizon = horizon.min(last.map_or(0, |(time, ..)| time));
            }
            cursor.head = head.position;
            earliest.extend(cursor.peek(rings).map(|time| Reverse((time, cursor.cpu))));
        }
        for _ in 0..limit {
            let Some(mut first) = earliest.peek_mut().filter(|first| first.0.0 <= horizon) else {
                if horizon == end {
                    self.cursors
                        .iter_mut()
                        .for_each(|cursor| cursor.report_loss(end, &mut deliver));
                }
                return Some(horizon);
            };
            let cursor = &mut self.cursors[first.0.1];
            cursor.deliver(&mut deliver);
            match cursor.peek(rings) {
                Some(time) => first.0.0 = time,
                None => drop(PeekMut::pop(first)),
            }
        }
        None
    }
}

impl Cursor {
    /// The time of the next record before the head.
    #[inline(always)]
    fn peek(&mut self, rings: &Rings) -> Option<u64> {
        while self.ahead.is_none() && self.position < self.head {
            self.ahead = rings.record(self.cpu, self.position);
            if self.ahead.is_some() {
                self.position += 1;
            } else {
                let resume = rings.tail(self.cpu).max(self.position + 1);
                self.lost += resume - self.position;
                self.position = resume;
            }
        }
        self.ahead.as_ref().map(Record::time)
    }

    fn report_loss(&mut self, time: u64, deliver: &mut impl FnMut(Event)) {
        if self.lost > 0 {
            self.last_switch = None;
            let count = std::mem::take(&mut self.lost);
            deliver(Event::Lost { time, cpu: self.cpu as u32, count });
        }
    }

    #[inline(always)]
    fn deliver(&mut self, deliver: &mut impl FnMut(Event)) {
        let Some(record) = self.ahead.take() else { return };
        let (time, subject, body) = record.unpack();
        let (cpu, task) = (self.cpu as u32, subject.into());
        self.report_loss(time, deliver);
        deliver(match body {
            Body::Migration { from, to, by_tid } => {
                let (from, to) = (from.into(), to.into());
                Event::Migration(Migration { time, cpu, task, from, to, by_tid })
            }
            Body::Switch { state, cgroup_id, interrupted_share, next } => {
                let next = Arrival::new(time, next);
                let slice = self.last_switch.replace(record).and_then(|last| slice_from(&last));
                // They differ if the kernel skipped the hook for a switch in between.
                let slice = slice.filter(|slice| slice.arrival.tid == subject.tid);
                let state = TaskState::of(state).unwrap_or(TaskState::Runnable);
                let interrupted_share = interrupted_share * (u8::MAX / WHOLE_SLICE as u8);
                Event::Switch(Switch {
                    time,
                    cpu,
                    task,
                    state,
                    cgroup: cgroup_id,
                    slice,
                    interrupted_share,
                    next,
                })
            }
        });
    }
}
