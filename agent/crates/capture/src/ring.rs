//! The per-CPU rings, which the kernel overwrites without regard to their readers.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use runlag_layout::{Body, Cpu, Record, Subject, Totals};

use crate::mapped::Mapped;

/// A hook takes a fraction of a microsecond, unless the hypervisor stops its CPU.
const PATIENCE: u32 = 200;

pub(crate) struct Rings {
    pub(crate) cpus: Mapped<Cpu>,
    pub(crate) records: Mapped<Record>,
    length: u64,
}

pub(crate) type Entry = (u64, Subject, Body);

pub(crate) struct Head {
    /// The position of the next record.
    pub position: u64,
    /// A hook has read the clock, and not yet written that record.
    pub is_writing: bool,
}

impl Rings {
    pub fn new(cpus: Mapped<Cpu>, records: Mapped<Record>, length: u32) -> Self {
        Self { cpus, records, length: length.into() }
    }

    pub fn bytes(&self) -> u64 {
        self.cpus.bytes() + self.records.bytes()
    }

    pub fn count(&self) -> usize {
        self.records.len() / self.length as usize
    }

    fn sequence(&self, cpu: usize) -> u64 {
        self.cpus.word(cpu, offset_of!(Cpu, sequence)).load(Ordering::Acquire)
    }

    pub fn head(&self, cpu: usize) -> Head {
        let first = self.sequence(cpu);
        let is_writing =
            first & 1 == 1 && patiently(|| (self.sequence(cpu) != first).then_some(())).is_none();
        Head { position: (first + u64::from(!is_writing)) >> 1, is_writing }
    }

    /// The oldest position that is worth reading: the very oldest are about to be overwritten.
    pub fn tail(&self, cpu: usize) -> u64 {
        (self.sequence(cpu) >> 1).saturating_sub(self.length - self.length / 32)
    }

    /// The record at a position before the head. `None` if it has been overwritten.
    pub fn read(&self, cpu: usize, position: u64) -> Option<Entry> {
        Some(self.record(cpu, position)?.unpack())
    }

    /// The same, still packed.
    #[inline(always)]
    pub fn record(&self, cpu: usize, position: u64) -> Option<Record> {
        let index = cpu * self.length as usize + (position & (self.length - 1)) as usize;
        let record = self.records.get(index);
        if record.is_whole(position) {
            Some(record)
        } else {
            self.await_record(cpu, index, position)
        }
    }

    /// On arm64 the head can become visible before the record does.
    #[cold]
    fn await_record(&self, cpu: usize, index: usize, position: u64) -> Option<Record> {
        if position < self.tail(cpu) {
            return None;
        }
        patiently(|| Some(self.records.get(index)).filter(|record| record.is_whole(position)))
    }

    /// The time from which a CPU's ring is complete, if it has begun to overwrite itself.
    pub fn complete_since(&self, cpu: usize) -> Option<u64> {
        let oldest = || match self.tail(cpu) {
            0 => Some(None),
            tail => self.read(cpu, tail).map(|(time, ..)| Some(time)),
        };
        patiently(oldest)?
    }

    /// The first position, from the tail on, whose record is not before `time`.
    pub fn seek(&self, cpu: usize, time: u64) -> u64 {
        let (mut low, mut high) = (self.tail(cpu), self.head(cpu).position);
        while low < high {
            let middle = low.midpoint(high);
            match self.read(cpu, middle) {
                Some((found, ..)) if found >= time => high = middle,
                _ => low = middle + 1,
            }
        }
        low
    }

    /// When a CPU last switched, or was found to have.
    pub fn last_switch(&self, cpu: usize) -> u64 {
        let read = |offset| self.cpus.part::<u64>(cpu, offset);
        read(offset_of!(Cpu, since)).max(read(offset_of!(Cpu, synced_at)))
    }

    /// The task that a CPU is running and since when, if it came by a switch that has no record.
    pub fn unrecorded_task(&self, cpu: usize) -> Option<(u32, u64)> {
        let read = |offset| self.cpus.part::<u64>(cpu, offset);
        let (tid, synced_at) =
            (read(offset_of!(Cpu, tid)) as u32, read(offset_of!(Cpu, synced_at)));
        if read(offset_of!(Cpu, since)) == 0 && synced_at != 0 {
            Some((tid, synced_at))
        } else {
            None
        }
    }

    /// A kernel that was built to do so still does not if its clock is unfit.
    pub fn kernel_times_interrupts(&self) -> bool {
        let offset = offset_of!(Cpu, kernel_interrupt);
        let half = |word: u64| (word >> (offset % 8 * 8)) as u32;
        (0..self.count()).any(|cpu| half(self.cpus.part(cpu, offset)) != 0)
    }

    /// How many CPUs are running a task.
    pub fn busy_cpus(&self) -> usize {
        let tid = |cpu| self.cpus.part::<u64>(cpu, offset_of!(Cpu, tid)) as u32;
        (0..self.count()).filter(|&cpu| tid(cpu) != 0).count()
    }

    pub fn totals(&self) -> impl Iterator<Item = Totals> {
        self.totals_by_cpu().map(|(_, totals)| totals)
    }

    /// Leaves out the CPUs that have never switched.
    pub fn totals_by_cpu(&self) -> impl Iterator<Item = (usize, Totals)> {
        let used = (0..self.cpus.len())
            .filter(|&cpu| self.sequence(cpu) != 0 || self.last_switch(cpu) != 0);
        used.map(|cpu| (cpu, self.cpus.part(cpu, offset_of!(Cpu, totals))))
    }
}

fn patiently<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    (0..PATIENCE).find_map(|_| {
        let outcome = attempt();
        if outcome.is_none() {
            std::hint::spin_loop();
        }
        outcome
    })
}
