//! A large symbol table's symbols by address, so that naming a few more functions takes no pass over it.

use std::ops::Range;

use crate::table::Entry;

/// Each run is sorted alone, which keeps every step short.
const SYMBOLS_PER_RUN: usize = 16 << 10;
const MAX_ALIASES: usize = 16;

/// A symbol's address, and its place in the table.
type Item = (u32, u32);

pub(crate) struct SymbolIndex {
    /// Where the table is in its file.
    pub table: Range<u64>,
    /// The symbols without a size, and those with one.
    runs: [Vec<Vec<Item>>; 2],
}

impl SymbolIndex {
    /// A smaller table is read as quickly, and a larger one's index would take over 4 MiB.
    pub const SYMBOLS: Range<u64> = 4 << 10..512 << 10;

    pub fn new(table: Range<u64>) -> Self {
        Self { table, runs: Default::default() }
    }

    /// Fails for an address past 4 GiB.
    pub fn add(&mut self, entry: &Entry) -> Option<()> {
        let runs = &mut self.runs[usize::from(entry.is_sized)];
        if runs.last().is_none_or(|run| run.len() == SYMBOLS_PER_RUN) {
            runs.last_mut().into_iter().for_each(|run| run.sort_unstable());
            runs.push(Vec::new());
        }
        runs.last_mut()?.push((entry.start.try_into().ok()?, entry.index));
        Some(())
    }

    pub fn finish(mut self) -> Self {
        for run in self.runs.iter_mut().filter_map(|runs| runs.last_mut()) {
            run.sort_unstable();
            run.shrink_to_fit();
        }
        self
    }

    pub fn bytes(&self) -> usize {
        self.runs.iter().flatten().map(|run| size_of_val(&run[..])).sum()
    }

    /// Adds the places of the symbols of each kind that are nearest below `address`, and next above it.
    pub fn add_nearest(&self, address: u64, places: &mut Vec<u32>) {
        for runs in &self.runs {
            let is_below = |&(start, _): &Item| u64::from(start) <= address;
            let halves =
                Vec::from_iter(runs.iter().map(|run| run.split_at(run.partition_point(is_below))));
            let next = halves.iter().filter_map(|(_, above)| above.first()).min();
            places.extend(next.map(|&(_, place)| place));
            let Some(&(nearest, _)) = halves.iter().filter_map(|(below, _)| below.last()).max()
            else {
                continue;
            };
            let aliases = halves.iter().flat_map(|(below, _)| {
                &below[below.partition_point(|&(start, _)| start < nearest)..]
            });
            places.extend(aliases.take(MAX_ALIASES).map(|&(_, place)| place));
        }
    }
}
