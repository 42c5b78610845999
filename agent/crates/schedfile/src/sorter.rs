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

use runlag_sched::{Event, Kind};

const CHUNK_EVENTS: usize = 512;
const BUDGET_BYTES: usize = 24 << 20;
/// Room in the file for a chunk of the largest events.
const SLOT_BYTES: u64 = CHUNK_EVENTS as u64 * 128;

/// Cuts events into the sorted chunks that a [`Sorter`] takes.
#[derive(Default)]
pub struct Chunker {
    filling: Vec<Event>,
    full: Vec<Vec<Event>>,
    sealed: u64,
}

impl Chunker {
    #[inline(always)]
    pub fn push(&mut self, time: u64, cpu: u32, kind: Kind) {
        self.filling.push(Event { time, cpu, kind });
        if self.filling.len() == CHUNK_EVENTS {
            self.seal();
        }
    }

    /// Ends the current chunk.
    #[inline(never)]
    pub fn seal(&mut self) {
        if !self.filling.is_empty() {
            let mut events = mem::replace(&mut self.filling, Vec::with_capacity(CHUNK_EVENTS));
            events.sort_by_key(|event| event.time);
            self.sealed += events.len() as u64;
            self.full.push(events);
        }
    }

    /// How many events have been pushed.
    pub(crate) fn count(&self) -> u64 {
        self.sealed + self.filling.len() as u64
    }

    /// The chunks that have ended since the last call.
    pub fn take(&mut self) -> Chunks {
        Chunks(mem::take(&mut self.full))
    }
}

pub struct Chunks(Vec<Vec<Event>>);

pub struct Sorter {
    heap: BinaryHeap<Reverse<Head>>,
    chunks: Vec<Chunk>,
    vacant: Vec<usize>,
    serial: u64,
    /// How many chunks are in memory, and how many may be.
    resident: usize,
    budget: usize,
    file: Option<File>,
}

/// From the top bit down: the time of a chunk's next event, the chunk's serial number, and its
/// place in `chunks`. One number compares faster than three.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head(u128);

impl Head {
    const PLACE_BITS: u32 = 28;

    fn new(time: u64, serial: u64, place: usize) -> Self {
        Self((serial << Self::PLACE_BITS | place as u64).into()).at(time)
    }

    fn at(self, time: u64) -> Self {
        Self(u128::from(time) << 64 | u128::from(self.0 as u64))
    }

    fn time(self) -> u64 {
        (self.0 >> 64) as u64
    }

    fn place(self) -> usize {
        self.0 as usize % (1 << Self::PLACE_BITS)
    }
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
        let (heap, chunks, vacant, serial, resident, file) = Default::default();
        Self { heap, chunks, vacant, serial, resident, budget, file }
    }

    pub fn add(&mut self, Chunks(chunks): Chunks) -> io::Result<()> {
        for events in chunks {
            let place = self.vacant.pop().unwrap_or_else(|| {
                self.chunks.push(Chunk::default());
                self.chunks.len() - 1
            });
            let first = events[0].time;
            self.chunks[place] = if self.resident < self.budget {
                self.resident += 1;
                Chunk { events, ..Chunk::default() }
            } else {
                Chunk { spilled: Some(self.spill(&events, place)?), ..Chunk::default() }
            };
            self.serial += 1;
            self.heap.push(Reverse(Head::new(first, self.serial, place)));
        }
        Ok(())
    }

    /// Appends the earliest events up to the time `limit`: a few hundred, or none if there
    /// are none.
    pub fn take(&mut self, limit: u64, out: &mut Vec<Event>) -> io::Result<()> {
        while out.len() < CHUNK_EVENTS / 2
            && let Some(mut top) = self.heap.peek_mut()
            && top.0.time() <= limit
        {
            let place = top.0.place();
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
                top.0 = top.0.at(next.time);
                continue;
            }
            PeekMut::pop(top);
            chunk.events = Vec::new();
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
    use runlag_sched::{State, Switch, Task};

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
            let (mut chunker, mut sorter) = (Chunker::default(), Sorter::with_budget(budget));
            events.iter().for_each(|event| chunker.push(event.time, event.cpu, event.kind));
            chunker.seal();
            sorter.add(chunker.take()).unwrap();
            prop_assert!(sorter.resident <= budget);

            let (mut sorted, mut batch) = (Vec::new(), Vec::new());
            while sorter.take(u64::MAX, &mut batch).is_ok() && !batch.is_empty() {
                sorted.append(&mut batch);
            }
            events.sort_by_key(|event| event.time);
            prop_assert!(sorted == events);
        }
    }
}
