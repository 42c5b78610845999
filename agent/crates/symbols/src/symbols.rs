//! A table of functions by address.

use std::sync::{Arc, OnceLock};

use runlag_text::{escape, until_nul};
use rustc_hash::FxHashMap;

use crate::binary::Bytes;
use crate::plt::Plt;
use crate::unwind::UnwindIndex;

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

/// Names are not read until they are asked for, so a table of many thousands loads quickly.
pub struct Symbols {
    entries: Vec<Entry>,
    /// Holds the names, each ended by a NUL.
    text: Bytes,
    text_start: usize,
    pub(crate) plt: Plt,
    pub(crate) unwind: Option<UnwindIndex>,
    /// The entries with each name's hash, once a cold part needs its owner.
    by_name: OnceLock<FxHashMap<u64, Vec<u32>>>,
}

/// A stretch of one function's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol<'a> {
    pub start: u64,
    pub end: u64,
    /// `start`, unless this is a part that the compiler split off as cold.
    pub entry: u64,
    /// A PLT entry, its lazy resolver, or a thunk against speculation.
    pub is_stub: bool,
    /// Empty for a function that only the unwind tables know.
    pub raw_name: &'a [u8],
    pub(crate) is_plt: bool,
}

impl Symbol<'_> {
    /// Demangled, without parameters, and escaped.
    pub fn name(&self) -> Option<String> {
        let raw = self.raw_name.split(|byte| *byte == b'@').next().filter(|it| !it.is_empty())?;
        let demangled = str::from_utf8(raw).ok().and_then(demangle);
        let name = escape(demangled.as_ref().map_or(raw, String::as_bytes));
        Some(format!("{name}{}", if self.is_plt { "@plt" } else { "" }))
    }
}

fn demangle(name: &str) -> Option<String> {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return Some(format!("{rust:#}"));
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let symbol = cpp_demangle::Symbol::new(Some(name).filter(|name| name.starts_with("_Z"))?);
    symbol.ok()?.demangle(&options).ok()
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

fn hash(name: &[u8]) -> u64 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, name)
}

impl Default for Symbols {
    fn default() -> Self {
        Self::new(Vec::new(), Arc::new([]), 0)
    }
}

impl Symbols {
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
        Self { entries, text, text_start, plt, unwind: None, by_name }
    }

    /// Reads the text of /proc/kallsyms. Addresses that were hidden as 0 are left out.
    pub fn from_kallsyms(mut text: Vec<u8>) -> Self {
        let (mut entries, mut start) = (Vec::new(), 0);
        for line in text.split_inclusive_mut(|byte| *byte == b'\n') {
            entries.extend(kallsyms_entry(line, start, entries.len()));
            start += line.len();
        }
        // Among a kernel's aliases perf takes the last: __x64_sys_vfork, not __ia32_sys_vfork.
        for aliases in entries.chunk_by_mut(|a: &Entry, b| a.start == b.start) {
            for (from_end, entry) in aliases.iter_mut().rev().enumerate() {
                entry.binding = if from_end == 0 { Binding::Global } else { Binding::Weak };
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
        let (start, end) = self.unwind.as_ref()?.function_at(address)?;
        Some(Symbol { start, end, entry: start, is_stub: false, raw_name: b"", is_plt: false })
    }

    fn named_at(&self, address: u64) -> Option<Symbol<'_>> {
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
        let is_overtaken = || self.unnamed_at(address).is_some_and(|other| other.start > start);
        if address >= end || !best.is_sized && is_overtaken() {
            return None;
        }
        let raw_name = self.raw_name(best);
        let entry = self.owner(best).unwrap_or(start);
        Some(Symbol { start, end, entry, is_stub: is_thunk(raw_name), raw_name, is_plt: false })
    }

    fn owner(&self, part: &Entry) -> Option<u64> {
        let name = owner_name(self.raw_name(part))?;
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name = FxHashMap::<_, Vec<_>>::default();
            for (at, entry) in (0..).zip(&self.entries) {
                by_name.entry(hash(self.raw_name(entry))).or_default().push(at);
            }
            by_name
        });
        // Static functions can share a name, but each file's symbols stand together.
        let namesakes = by_name.get(&hash(name))?.iter().map(|at| &self.entries[*at as usize]);
        let owner = namesakes.min_by_key(|entry| entry.index.abs_diff(part.index))?;
        Some(owner.start)
    }
}

/// Parses `ADDRESS TYPE NAME [MODULE]`, which is at `offset`, and ends the name with a NUL.
fn kallsyms_entry(line: &mut [u8], offset: usize, index: usize) -> Option<Entry> {
    /// No kernel function is this long, but the last of a module has nothing behind it.
    const LONGEST_FUNCTION: u64 = 1 << 20;
    let digits = line.iter().position(|byte| *byte == b' ')?;
    let binding = match line.get(digits + 1)? {
        b'T' => Binding::Global,
        b't' => Binding::Local,
        b'W' | b'w' => Binding::Weak,
        _ => return None,
    };
    let start = u64::from_str_radix(str::from_utf8(&line[..digits]).ok()?, 16).ok()?;
    if let Some(after) = line.get_mut(digits + 3..)?.iter_mut().find(|it| it.is_ascii_whitespace())
    {
        *after = 0;
    }
    let (name, end) =
        (u32::try_from(offset + digits + 3).ok()?, start.saturating_add(LONGEST_FUNCTION));
    (start != 0).then_some(Entry {
        start,
        end,
        name,
        index: index as u32,
        is_sized: false,
        binding,
    })
}
