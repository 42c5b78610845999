//! A table of functions by address.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use runlag_text::until_nul;

use crate::eh_frame::EhFrame;
use crate::file::Bytes;
use crate::go::GoFunction;
use crate::plt::Plt;
use crate::symbol::Symbol;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Binding {
    Weak,
    Local,
    Global,
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub start: u64,
    /// For a symbol with no size, the end of its section.
    pub end: u64,
    /// Where its name is in the table's text.
    pub name: u32,
    /// Its place in the file's own order.
    pub index: u32,
    pub is_sized: bool,
    pub binding: Binding,
}

impl Entry {
    pub fn of_go(function: &GoFunction) -> Self {
        let (Range { start, end }, name) = (function.addresses.clone(), function.name);
        Self { start, end, name, index: 0, is_sized: true, binding: Binding::Local }
    }
}

/// Names are not read until they are asked for, so a table of many thousands loads quickly.
pub struct Symbols {
    entries: Vec<Entry>,
    /// Holds the names, each ended by a NUL.
    text: Bytes,
    text_start: usize,
    pub(crate) plt: Plt,
    pub(crate) eh_frame: Option<EhFrame>,
    /// Each entry's name's hash and its place, sorted, once a cold part needs its owner.
    by_name: OnceLock<Vec<(u32, u32)>>,
}

fn is_thunk(name: &[u8]) -> bool {
    let prefixes: [&[u8]; 5] =
        [b"_dl_runtime_resolve", b"__x86_indirect_", b"__llvm_retpoline_", b"__SCT__", b"srso_"];
    let is_return = name.ends_with(b"_return_thunk");
    is_return || prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// `f` for `f.cold` or `f.cold.3`.
fn owner_name(name: &[u8]) -> Option<&[u8]> {
    let digits = name.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let name = &name[..name.len() - digits];
    name.strip_suffix(if digits > 0 { b".cold.".as_slice() } else { b".cold" })
}

fn hash(name: &[u8]) -> u32 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, name) as u32
}

impl Default for Symbols {
    fn default() -> Self {
        Self::new(Vec::new(), Arc::new([]), 0)
    }
}

impl Symbols {
    pub(crate) const BYTES_PER_SYMBOL: u64 = size_of::<(Entry, (u32, u32))>() as u64;

    pub(crate) fn new(mut entries: Vec<Entry>, text: Bytes, text_start: usize) -> Self {
        entries.sort_unstable_by_key(|entry| entry.start);
        // A label within a function does not start another.
        let mut function = 0..0;
        entries.retain(|entry| {
            if entry.is_sized {
                function = entry.start..entry.end;
            }
            entry.is_sized || !function.contains(&entry.start)
        });
        let (plt, by_name) = (Plt::default(), OnceLock::new());
        Self { entries, text, text_start, plt, eh_frame: None, by_name }
    }

    /// One table of the functions in both.
    pub(crate) fn join(self, other: Self) -> Self {
        let (mut entries, mut text) = (Vec::new(), vec![0]);
        for table in [self, other] {
            // Names may overlap, and so add up to far more than the file.
            let limit = text.len() + (*table.text).as_ref().len();
            for entry in &table.entries {
                let mut name = 0;
                if text.len() < limit {
                    name = text.len() as u32;
                    text.extend_from_slice(table.raw_name(entry));
                    text.push(0);
                }
                entries.push(Entry { name, ..*entry });
            }
        }
        Self::new(entries, Arc::new(text), 0)
    }

    fn raw_name(&self, entry: &Entry) -> &[u8] {
        let text = (*self.text).as_ref();
        until_nul(
            text.get(self.text_start.saturating_add(entry.name as usize)..).unwrap_or_default(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Every named function, under each of its names.
    pub(crate) fn all(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.entries.iter().map(|entry| {
            let (start, raw_name) = (entry.start, self.raw_name(entry));
            let end = if entry.is_sized { entry.end } else { start };
            Symbol { start, end, entry: start, is_stub: false, raw_name, is_plt: false }
        })
    }

    /// Searches the whole table.
    pub fn address_of(&self, name: &[u8]) -> Option<u64> {
        self.entries.iter().find(|entry| self.raw_name(entry) == name).map(|entry| entry.start)
    }

    pub fn at(&self, address: u64) -> Option<Symbol<'_>> {
        self.plt.at(address).or_else(|| self.named_at(address)).or_else(|| self.unnamed_at(address))
    }

    fn unnamed_at(&self, address: u64) -> Option<Symbol<'_>> {
        let Range { start, end } = self.eh_frame.as_ref()?.function_at(address)?;
        Some(Symbol { start, end, entry: start, is_stub: false, raw_name: b"", is_plt: false })
    }

    /// Whether the symbol that would name `address` has no size.
    pub(crate) fn is_unsized_at(&self, address: u64) -> bool {
        self.entry_at(address).is_some_and(|(entry, _)| !entry.is_sized)
    }

    /// The addresses that have the same `symbol` as `address`, up to the next symbol's start. It holds
    /// even if the table has only the symbols nearest below `address`.
    pub(crate) fn certain_part(&self, symbol: &Symbol, address: u64) -> Range<u64> {
        let last = self.entries[..self.entries.partition_point(|it| it.start <= address)].last();
        let is_certain = match self.entry_at(address) {
            _ if symbol.is_plt => true,
            Some((entry, _)) if entry.start == symbol.start => entry.is_sized,
            _ => last.is_none_or(|it| {
                it.start < symbol.start && (!it.is_sized || it.end <= symbol.start)
            }),
        };
        if is_certain { symbol.start..symbol.end } else { address..address.saturating_add(1) }
    }

    /// The entry that covers `address`, and where it ends.
    fn entry_at(&self, address: u64) -> Option<(&Entry, u64)> {
        let (before, after) =
            self.entries.split_at(self.entries.partition_point(|it| it.start <= address));
        let start = before.last()?.start;
        let aliases = before.iter().rev().take_while(|entry| entry.start == start);
        // perf's order of preference.
        let best = aliases.max_by_key(|entry| {
            let name = self.raw_name(entry);
            let underscores = name.iter().take_while(|byte| **byte == b'_').count();
            (entry.is_sized, entry.binding, !underscores, name.len(), !entry.index)
        })?;
        let end = best.end.min(after.first().map_or(u64::MAX, |next| next.start));
        (address < end).then_some((best, end))
    }

    fn named_at(&self, address: u64) -> Option<Symbol<'_>> {
        let (best, end) = self.entry_at(address)?;
        let start = best.start;
        // A symbol without a size ends where `.eh_frame` shows another function.
        if !best.is_sized && self.unnamed_at(address).is_some_and(|other| other.start > start) {
            return None;
        }
        let raw_name = self.raw_name(best);
        let entry = self.owner(best).unwrap_or(start);
        Some(Symbol { start, end, entry, is_stub: is_thunk(raw_name), raw_name, is_plt: false })
    }

    fn owner(&self, part: &Entry) -> Option<u64> {
        let name = owner_name(self.raw_name(part))?;
        let by_name = self.by_name.get_or_init(|| {
            let hashes = self.entries.iter().map(|entry| hash(self.raw_name(entry)));
            let mut by_name: Vec<_> = hashes.zip(0..).collect();
            by_name.sort_unstable();
            by_name
        });
        // Static functions can share a name, but each file's symbols stand together.
        let wanted = hash(name);
        let from_first = &by_name[by_name.partition_point(|(hash, _)| *hash < wanted)..];
        let namesakes = (from_first.iter().take_while(|(hash, _)| *hash == wanted))
            .map(|(_, at)| &self.entries[*at as usize])
            .filter(|entry| self.raw_name(entry) == name);
        let owner = namesakes.min_by_key(|entry| entry.index.abs_diff(part.index))?;
        Some(owner.start)
    }
}
