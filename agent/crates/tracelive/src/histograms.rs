//! The durations of a bounded number of functions.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Call, Name, Patterns};

/// Names are asked about anew after so many.
const MOST_ANSWERS: usize = 1 << 18;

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
enum Place {
    Unwanted,
    NoRoom,
    At(usize),
}

/// The first functions to be called get the places.
pub struct Histograms {
    patterns: Patterns,
    bounds: Vec<u64>,
    most: usize,
    places: FxHashMap<u64, Place>,
    pub functions: Vec<Histogram>,
    /// Calls of functions that there was no place for.
    pub crowded_out: u64,
}

impl Histograms {
    pub fn new(patterns: Patterns, bounds: Vec<u64>, most: usize) -> Self {
        Self {
            patterns,
            bounds,
            most,
            places: FxHashMap::default(),
            functions: Vec::new(),
            crowded_out: 0,
        }
    }

    #[inline]
    pub fn add(&mut self, call: &Call) {
        let place =
            self.places.get(&call.name.id).copied().unwrap_or_else(|| self.place(call.name));
        let histogram = match place {
            Place::Unwanted => return,
            Place::NoRoom => return self.crowded_out += 1,
            Place::At(index) => &mut self.functions[index],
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
    fn place(&mut self, name: &Arc<Name>) -> Place {
        let is_it =
            |it: &Histogram| (&it.name.dso, &it.name.function) == (&name.dso, &name.function);
        let place = match self.functions.iter().position(is_it) {
            Some(index) => Place::At(index),
            None if !self.patterns.matches(name) => Place::Unwanted,
            None if self.functions.len() == self.most => Place::NoRoom,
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
                Place::At(self.functions.len() - 1)
            }
        };
        if self.places.len() == MOST_ANSWERS {
            self.places.clear();
        }
        self.places.insert(name.id, place);
        place
    }
}
