//! Puts events in time order, in bounded memory. Equal times keep their order.
//!
//! perf writes one CPU's ring after another, so events come in long sorted runs. They are cut into
//! chunks, which are merged. Past a budget, chunks wait in a temporary file until their turn.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io;
use std::mem;
use std::os::unix::fs::FileExt;

use runlag_sched::Event;

const CHUNK_EVENTS: usize = 512;
const BUDGET_BYTES: usize = 32 << 20;
/// Room in the file for a chunk of the largest events.
const SLOT_BYTES: u64 = CHUNK_EVENTS as u64 * 128;

pub struct Sorter {
    filling: Vec<Event>,
    /// For each chunk: the time of its next event, its serial number, and its place in `chunks`.
    heap: BinaryHeap<Reverse<(u64, u64, usize)>>,
    chunks: Vec<Chunk>,
    vacant: Vec<usize>,
    spare: Vec<Vec<Event>>,
    serial: u64,
    resident: usize,
    budget: usize,
    file: Option<File>,
    /// Why a chunk could not be written. It stayed in memory, so nothing is lost yet.
    failure: Option<io::Error>,
    latest: u64,
}

#[derive(Default)]
struct Chunk {
    events: Vec<Event>,
    taken: usize,
    /// Its size in the file, while it is there.
    spilled: Option<usize>,
}

impl Default for Sorter {
    fn default() -> Self {
        Self::with_budget(BUDGET_BYTES / CHUNK_EVENTS / size_of::<Event>())
    }
}

impl Sorter {
    fn with_budget(budget: usize) -> Self {
        let (filling, heap, chunks, vacant, spare, file, failure) = Default::default();
        let (serial, resident, latest) = (0, 0, 0);
        Self {
            filling,
            heap,
            chunks,
            vacant,
            spare,
            serial,
            resident,
            budget,
            file,
            failure,
            latest,
        }
    }

    #[inline]
    pub fn push(&mut self, event: Event) {
        self.filling.push(event);
        if self.filling.len() == CHUNK_EVENTS {
            self.seal();
        }
    }

    /// Makes all events so far available to [`take`](Self::take), and gives their latest time.
    pub fn seal(&mut self) -> u64 {
        if self.filling.is_empty() {
            return self.latest;
        }
        let empty = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(CHUNK_EVENTS));
        let mut events = mem::replace(&mut self.filling, empty);
        events.sort_by_key(|event| event.time);
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.chunks.push(Chunk::default());
            self.chunks.len() - 1
        });
        self.serial += 1;
        self.heap.push(Reverse((events[0].time, self.serial, place)));
        self.latest = self.latest.max(events[events.len() - 1].time);
        if self.resident >= self.budget {
            match self.spill(&events, place) {
                Ok(size) => {
                    self.chunks[place] = Chunk { spilled: Some(size), ..Chunk::default() };
                    events.clear();
                    self.spare.push(events);
                    return self.latest;
                }
                Err(error) => self.failure = Some(error),
            }
        }
        self.resident += 1;
        self.chunks[place] = Chunk { events, ..Chunk::default() };
        self.latest
    }

    /// Fails if memory can no longer be bounded.
    #[inline]
    pub fn check(&mut self) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Appends the earliest sealed events up to the time `limit`: a few hundred, or none if there
    /// are none.
    pub fn take(&mut self, limit: u64, out: &mut Vec<Event>) -> io::Result<()> {
        while out.len() < CHUNK_EVENTS / 2
            && let Some(mut top) = self.heap.peek_mut()
            && top.0.0 <= limit
        {
            let place = top.0.2;
            let chunk = &mut self.chunks[place];
            if let (Some(size), Some(file)) = (chunk.spilled, &self.file) {
                let mut bytes = vec![0; size];
                file.read_exact_at(&mut bytes, place as u64 * SLOT_BYTES)?;
                chunk.events = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
                chunk.spilled = None;
                self.resident += 1;
            }
            out.push(chunk.events[chunk.taken]);
            chunk.taken += 1;
            if let Some(next) = chunk.events.get(chunk.taken) {
                top.0.0 = next.time;
                continue;
            }
            PeekMut::pop(top);
            let mut events = mem::take(&mut chunk.events);
            if self.resident + self.spare.len() <= self.budget {
                events.clear();
                self.spare.push(events);
            }
            self.resident -= 1;
            self.vacant.push(place);
        }
        Ok(())
    }

    fn spill(&mut self, events: &[Event], place: usize) -> io::Result<usize> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        let mut slot = vec![0; SLOT_BYTES as usize];
        let bytes = postcard::to_slice(events, &mut slot).map_err(io::Error::other)?;
        file.write_all_at(bytes, place as u64 * SLOT_BYTES)?;
        Ok(bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use runlag_sched::{Kind, State, Switch, Task};

    use super::*;

    fn largest_event(time: u64, serial: usize) -> Event {
        let task = Task::new(u32::MAX, Some(u32::MAX), &[0xff; 16]);
        let (prio, number) = (Some(i16::MIN), u32::MAX);
        let kind = Kind::Switch(Switch {
            prev: task,
            next: task,
            prev_prio: prio,
            next_prio: prio,
            state: State(0xff),
            stack: number,
            cgroup: number,
        });
        Event { time: u64::MAX / 2 + time, cpu: u32::MAX - serial as u32, kind }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default()
        })]

        #[test]
        fn it_is_a_stable_sort_whatever_the_budget(
            runs in prop::collection::vec((0..2000_u64, 0..3_u64, 0..900_u64), 0..8),
            budget in 0..8_usize,
        ) {
            let times = runs.iter().flat_map(|&(start, step, count)| {
                (0..count).map(move |n| start + n * step)
            });
            let mut events: Vec<_> = times.zip(0..).map(|(t, n)| largest_event(t, n)).collect();
            let mut sorter = Sorter::with_budget(budget);
            events.iter().for_each(|&event| sorter.push(event));
            sorter.seal();
            prop_assert!(sorter.check().is_ok() && sorter.resident <= budget);

            let (mut sorted, mut batch) = (Vec::new(), Vec::new());
            while sorter.take(u64::MAX, &mut batch).is_ok() && !batch.is_empty() {
                sorted.append(&mut batch);
            }
            events.sort_by_key(|event| event.time);
            prop_assert!(sorted == events);
        }
    }
}
