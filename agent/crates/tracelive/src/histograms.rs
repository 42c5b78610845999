//! The durations of a bounded number of functions.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Call, Name, Patterns};

/// Names are asked about anew after so many.
const MAX_CACHED_NAMES: usize = 1 << 18;

#[derive(Clone, Debug)]
pub struct Histogram {
    pub name: Arc<Name>,
    /// Of time on a CPU: one for each bound, and one for the longer calls.
    pub counts: Vec<u64>,
    pub on_cpu_ns: u64,
    pub waiting_ns: u64,
    pub asleep_ns: u64,
    /// Time off a CPU that the scheduler's events could not split.
    pub unknown_ns: u64,
    /// Calls that are in none of the above, because they were not seen whole.
    pub cut: u64,
}

#[derive(Clone, Copy)]
enum Slot {
    Unwanted,
    NoRoom,
    At(usize),
}

/// The first functions to be called get the slots.
pub struct Histograms {
    patterns: Patterns,
    bounds: Vec<u64>,
    max: usize,
    slots: FxHashMap<u64, Slot>,
    pub functions: Vec<Histogram>,
    /// Calls of functions that there was no slot for.
    pub over_limit: u64,
}

impl Histograms {
    pub fn new(patterns: Patterns, bounds: Vec<u64>, max: usize) -> Self {
        Self {
            patterns,
            bounds,
            max,
            slots: FxHashMap::default(),
            functions: Vec::new(),
            over_limit: 0,
        }
    }

    #[inline]
    pub fn add(&mut self, call: &Call) {
        let slot = self.slots.get(&call.name.id).copied().unwrap_or_else(|| self.slot(call.name));
        let histogram = match slot {
            Slot::Unwanted => return,
            Slot::NoRoom => return self.over_limit += 1,
            Slot::At(index) => &mut self.functions[index],
        };
        if !call.is_whole {
            return histogram.cut += 1;
        }
        let on_cpu = call.duration - call.off_cpu;
        histogram.counts[self.bounds.partition_point(|bound| *bound < on_cpu)] += 1;
        histogram.on_cpu_ns += on_cpu;
        match call.waiting {
            Some(waiting) => {
                histogram.waiting_ns += waiting;
                histogram.asleep_ns += call.off_cpu - waiting;
            }
            None => histogram.unknown_ns += call.off_cpu,
        }
    }

    #[cold]
    fn slot(&mut self, name: &Arc<Name>) -> Slot {
        let is_it =
            |it: &Histogram| (&it.name.dso, &it.name.function) == (&name.dso, &name.function);
        let slot = match self.functions.iter().position(is_it) {
            Some(index) => Slot::At(index),
            None if !self.patterns.matches(name) => Slot::Unwanted,
            None if self.functions.len() == self.max => Slot::NoRoom,
            None => {
                let (name, counts) = (name.clone(), vec![0; self.bounds.len() + 1]);
                let [on_cpu_ns, waiting_ns, asleep_ns, unknown_ns, cut] = [0; 5];
                self.functions.push(Histogram {
                    name,
                    counts,
                    on_cpu_ns,
                    waiting_ns,
                    asleep_ns,
                    unknown_ns,
                    cut,
                });
                Slot::At(self.functions.len() - 1)
            }
        };
        if self.slots.len() == MAX_CACHED_NAMES {
            self.slots.clear();
        }
        self.slots.insert(name.id, slot);
        slot
    }
}
