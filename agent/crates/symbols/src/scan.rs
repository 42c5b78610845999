//! Names a few offsets of an ELF file in one pass over its symbol table, in bounded memory.
//!
//! The pass keeps only the symbols nearest below each address. That small table gives those addresses
//! the same names as the whole one. The file is read and not mapped: whoever truncated a mapped file
//! would crash the agent.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use object::Endianness;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::ReadRef;
use object::read::elf::{SectionHeader, Sym};

use crate::debug_id::DebugId;
use crate::eh_frame::EhFrame;
use crate::elf::{code_entry, is_label};
use crate::file::{BoundedReader, Bytes};
use crate::frame::FunctionStart;
use crate::go::GoTable;
use crate::mini_debug_info;
use crate::pacer::Pacer;
use crate::plt::Plt;
use crate::read_at::ReadAt;
use crate::sections::{Header, Sections, Segment};
use crate::symbol_index::SymbolIndex;
use crate::table::{Entry, Symbols};

const SYMBOLS_PER_READ: usize = 2048;
/// A sparse file can claim a table of any size.
const MAX_TABLE_BYTES: u64 = 512 << 20;
/// An index serves while a table has this many symbols for each address, and then a pass is quicker.
const SYMBOLS_PER_LOOKUP: u64 = 64;
const MAX_ALIASES: usize = 16;
const MAX_NAME_BYTES: usize = 16 << 10;
const MAX_TEXT_BYTES: usize = 2 << 20;

/// What is known of the code at an offset.
#[derive(Default)]
pub(crate) struct Found {
    pub name: Option<String>,
    pub function: Option<FunctionStart>,
    /// The offsets that have the same answer.
    pub offsets: Range<u64>,
}

/// What took long to find in a file, for its next scan. The outer `None` is for not yet looked for.
#[derive(Default)]
pub(crate) struct Extras {
    go: Option<Option<GoTable>>,
    mini_debug_info: Option<Option<Bytes>>,
    indexes: Vec<SymbolIndex>,
}

impl Extras {
    pub fn bytes(&self) -> usize {
        let unpacked = self.mini_debug_info.iter().flatten().map(|bytes| (**bytes).as_ref().len());
        unpacked.chain(self.indexes.iter().map(SymbolIndex::bytes)).sum()
    }
}

/// Covers all of the sorted `offsets`. `debug_file` is asked for if the file has been stripped.
pub(crate) fn find(
    file: &File,
    debug_file: impl Fn(&DebugId) -> Option<File>,
    extras: &mut Extras,
    offsets: &[u64],
) -> Vec<Found> {
    find_in::<FileHeader64<Endianness>>(file, &debug_file, extras, offsets)
        .or_else(|| find_in::<FileHeader32<Endianness>>(file, &debug_file, extras, offsets))
        .unwrap_or_else(|| offsets.iter().map(|&offset| Found::nothing_at(offset)).collect())
}

/// The names in the symbol table of `file`, which may be a debug file, of the functions that start at
/// `addresses`.
pub(crate) fn names_at(file: &File, addresses: &[u64]) -> Vec<Option<String>> {
    let mut nearest = Nearest::new(addresses.to_vec(), Vec::new());
    nearest
        .add_symbol_table_of::<FileHeader64<Endianness>>(file)
        .or_else(|| nearest.add_symbol_table_of::<FileHeader32<Endianness>>(file));
    let symbols = Symbols::new(nearest.entries, Arc::new(nearest.text), 0);
    let name = |&address: &u64| {
        symbols
            .at(address)
            .filter(|it| it.start == address || !symbols.is_unsized_at(address))?
            .name()
    };
    addresses.iter().map(name).collect()
}

impl Found {
    fn nothing_at(offset: u64) -> Self {
        Self { offsets: offset..offset.saturating_add(1), ..Self::default() }
    }
}

fn find_in<Elf: Header>(
    file: &File,
    debug_file: impl Fn(&DebugId) -> Option<File>,
    extras: &mut Extras,
    offsets: &[u64],
) -> Option<Vec<Found>> {
    let reader = BoundedReader::new(file);
    let (segments, sections) = (Segment::all::<Elf>(&reader)?, Sections::<Elf, _>::parse(&reader)?);
    let place = |offset: u64| segments.iter().find_map(|it| Some((it, it.address_of(offset)?)));
    let addresses = offsets.iter().filter_map(|&it| Some(place(it)?.1)).collect();
    let mut nearest = Nearest::new(addresses, std::mem::take(&mut extras.indexes));
    let is_complete = nearest
        .add_table(file, &sections, elf::SHT_SYMTAB)
        .or_else(|| nearest.add_symbol_table_of::<Elf>(&debug_file(&DebugId::new(&sections))?))
        .is_some();
    if !is_complete {
        nearest.add_remains(file, &sections, extras);
    }
    let Nearest { addresses, entries, text, next_starts, indexes } = nearest;
    extras.indexes = indexes;
    let mut symbols = Symbols::new(entries, Arc::new(text), 0);
    if Plt::covers_any(&sections, &addresses) {
        symbols.plt = Plt::new(&sections);
    }
    symbols.eh_frame = EhFrame::new(&sections, Arc::new(file.try_clone().ok()?));
    // Only `.eh_frame` shows where a symbol without a size ends.
    let trusts_unsized = symbols.eh_frame.is_some() || sections.named(".eh_frame_hdr").is_none();
    let mut pacer = Pacer::new();
    let mut found_at = |offset: u64| {
        pacer.pause_if_due();
        let (segment, address) = place(offset)?;
        let symbol = symbols.at(address);
        let symbol = symbol.filter(|_| trusts_unsized || !symbols.is_unsized_at(address))?;
        let next_start = next_starts[addresses.partition_point(|&it| it < address)];
        let Range { start, end } = symbols.certain_part(&symbol, address);
        let offset_of = |address| segment.offset_of(address);
        let last = end.min(next_start).saturating_sub(1).max(address);
        Some(Found {
            name: symbol.name(),
            function: segment.function_start(symbol.start),
            offsets: offset_of(start).unwrap_or(offset)
                ..offset_of(last).unwrap_or(offset).saturating_add(1),
        })
    };
    let mut all = Vec::<Found>::new();
    for &offset in offsets {
        if !all.last().is_some_and(|last| last.offsets.contains(&offset)) {
            all.push(found_at(offset).unwrap_or_else(|| Found::nothing_at(offset)));
        }
    }
    Some(all)
}

/// The symbols that decide the names of some addresses.
struct Nearest {
    /// Sorted.
    addresses: Vec<u64>,
    entries: Vec<Entry>,
    text: Vec<u8>,
    /// For each address, where the first symbol above it starts.
    next_starts: Vec<u64>,
    /// Those from earlier scans of the file, and from this one.
    indexes: Vec<SymbolIndex>,
}

impl Nearest {
    fn new(mut addresses: Vec<u64>, indexes: Vec<SymbolIndex>) -> Self {
        addresses.sort_unstable();
        let next_starts = vec![u64::MAX; addresses.len()];
        Self { addresses, entries: Vec::new(), text: vec![0], next_starts, indexes }
    }

    fn add_symbol_table_of<Elf: Header>(&mut self, file: &File) -> Option<()> {
        let reader = BoundedReader::new(file);
        self.add_table(file, &Sections::<Elf, _>::parse(&reader)?, elf::SHT_SYMTAB)
    }

    /// What a stripped file still has. Each kind has functions that the others lack.
    fn add_remains<'a, Elf: Header>(
        &mut self,
        file: &File,
        sections: &Sections<'a, Elf, impl ReadRef<'a>>,
        extras: &mut Extras,
    ) {
        self.add_table(file, sections, elf::SHT_DYNSYM);
        let unpack = || mini_debug_info::unpack(sections, file);
        if let Some(bytes) = extras.mini_debug_info.get_or_insert_with(unpack)
            && let Some(inner) = Sections::<Elf, _>::parse((**bytes).as_ref())
        {
            self.add_table(bytes, &inner, elf::SHT_SYMTAB);
        }
        if let Some(table) = extras.go.get_or_insert_with(|| GoTable::find(sections, file)) {
            let (mut strings, mut pacer) = (Strings::new(file, table.names.clone()), Pacer::new());
            let mut known_until = 0;
            for index in 0..self.addresses.len() {
                pacer.pause_if_due();
                let address = self.addresses[index];
                if address >= known_until
                    && let Some(function) = table.function_at(file, address)
                {
                    known_until = function.addresses.end;
                    self.add_entry(Entry::of_go(&function), &mut strings);
                }
            }
        }
    }

    /// `None` if the file has no code symbols of this kind.
    fn add_table<'a, Elf: Header>(
        &mut self,
        file: &dyn ReadAt,
        sections: &Sections<'a, Elf, impl ReadRef<'a>>,
        kind: u32,
    ) -> Option<()> {
        let table = sections.table.iter().find(|it| it.sh_type(sections.endian) == kind)?;
        let text = sections.table.section(table.link(sections.endian)).ok()?;
        let mut strings = Strings::new(file, sections.offsets(text)?);
        let table = sections.offsets(table).filter(|it| it.end - it.start <= MAX_TABLE_BYTES)?;

        // For each address, the last symbols since the address before: without a size, and with one.
        let mut candidates = vec![[Aliases::default(), Aliases::default()]; self.addresses.len()];
        let mut has_code = false;
        let count = (table.end - table.start) / size_of::<Elf::Sym>() as u64;
        let known = self.indexes.iter().find(|index| index.table == table);
        let is_worth_indexing = known.is_none() && SymbolIndex::SYMBOLS.contains(&count);
        let mut new_index = is_worth_indexing.then(|| SymbolIndex::new(table.clone()));
        let visit = |symbol: &Elf::Sym, index| {
            let Some(entry) = code_entry(sections, symbol, index) else { return };
            let is_typed = symbol.st_type() != elf::STT_NOTYPE;
            has_code |= is_typed;
            if let Some(index) = &mut new_index
                && (is_typed || is_label(strings.first_byte(entry.name)))
                && index.add(&entry).is_none()
            {
                new_index = None;
            }
            let next = self.addresses.partition_point(|&address| address < entry.start);
            if let Some(before) = next.checked_sub(1) {
                self.next_starts[before] = self.next_starts[before].min(entry.start);
            }
            let Some(pair) = candidates.get_mut(next) else { return };
            let aliases = &mut pair[usize::from(entry.is_sized)];
            if aliases.wants(&entry) && (is_typed || is_label(strings.first_byte(entry.name))) {
                aliases.add(entry);
                has_code = true;
            }
        };
        match known.filter(|_| self.addresses.len() as u64 * SYMBOLS_PER_LOOKUP < count) {
            Some(index) => for_each_near::<Elf>(file, index, &self.addresses, visit)?,
            None => for_each_symbol::<Elf>(file, table, visit)?,
        }
        if !has_code {
            return None;
        }
        self.indexes.extend(new_index.map(SymbolIndex::finish));
        let mut lowest = u64::MAX;
        for next_start in self.next_starts.iter_mut().rev() {
            lowest = lowest.min(*next_start);
            *next_start = lowest;
        }
        let mut pacer = Pacer::new();
        for entry in candidates.into_iter().flatten().flat_map(|it| it.0) {
            pacer.pause_if_due();
            self.add_entry(entry, &mut strings);
        }
        Some(())
    }

    fn add_entry(&mut self, mut entry: Entry, strings: &mut Strings) {
        match strings.get(entry.name) {
            Some(name) if self.text.len() < MAX_TEXT_BYTES => {
                entry.name = self.text.len() as u32;
                self.text.extend_from_slice(name);
            }
            // The entry stays, nameless, or the symbol before it would get its addresses.
            _ => entry.name = 0,
        }
        self.entries.push(entry);
    }
}

fn for_each_symbol<Elf: Header>(
    file: &dyn ReadAt,
    table: Range<u64>,
    mut visit: impl FnMut(&Elf::Sym, u32),
) -> Option<()> {
    let size = size_of::<Elf::Sym>();
    let (mut buffer, mut pacer, mut index) = (vec![0; SYMBOLS_PER_READ * size], Pacer::new(), 0);
    for start in table.clone().step_by(buffer.len()) {
        pacer.pause_if_due();
        let len = buffer.len().min((table.end - start) as usize);
        file.fill(&mut buffer[..len], start)?;
        for symbol in object::pod::slice_from_bytes(&buffer, len / size).ok()?.0 {
            visit(symbol, index);
            index += 1;
        }
    }
    Some(())
}

fn for_each_near<Elf: Header>(
    file: &dyn ReadAt,
    index: &SymbolIndex,
    addresses: &[u64],
    mut visit: impl FnMut(&Elf::Sym, u32),
) -> Option<()> {
    let (mut places, mut pacer) = (Vec::new(), Pacer::new());
    for &address in addresses {
        pacer.pause_if_due();
        index.add_nearest(address, &mut places);
    }
    places.sort_unstable();
    places.dedup();
    let mut buffer = vec![0; size_of::<Elf::Sym>()];
    for place in places {
        pacer.pause_if_due();
        let offset = index.table.start + u64::from(place) * buffer.len() as u64;
        file.fill(&mut buffer, offset)?;
        visit(object::pod::from_bytes(&buffer).ok()?.0, place);
    }
    Some(())
}

/// Of the symbols offered so far, those with the highest address.
#[derive(Clone, Default)]
struct Aliases(Vec<Entry>);

impl Aliases {
    fn wants(&self, entry: &Entry) -> bool {
        self.0.first().is_none_or(|kept| {
            entry.start > kept.start || entry.start == kept.start && self.0.len() < MAX_ALIASES
        })
    }

    fn add(&mut self, entry: Entry) {
        self.0.retain(|kept| kept.start == entry.start);
        self.0.push(entry);
    }
}

/// A string table, read through a window, as names mostly stand in their symbols' order.
struct Strings<'a> {
    file: &'a dyn ReadAt,
    table: Range<u64>,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Strings<'a> {
    const WINDOW_BYTES: usize = 1024;

    fn new(file: &'a dyn ReadAt, table: Range<u64>) -> Self {
        Self { file, table, window: Vec::new(), window_start: 0 }
    }

    /// Nothing for an empty name.
    fn first_byte(&mut self, name: u32) -> &[u8] {
        let is_held = (name as u64).wrapping_sub(self.window_start) < self.window.len() as u64;
        if !is_held && self.fill(name, Self::WINDOW_BYTES).is_none() {
            return &[];
        }
        let at = (u64::from(name) - self.window_start) as usize;
        runlag_text::until_nul(self.window.get(at..=at).unwrap_or_default())
    }

    /// With its NUL.
    fn get(&mut self, name: u32) -> Option<&[u8]> {
        let end = [Self::WINDOW_BYTES, MAX_NAME_BYTES].into_iter().find_map(|len| {
            self.fill(name, len)?;
            self.window.iter().position(|&byte| byte == 0)
        })?;
        Some(&self.window[..=end])
    }

    fn fill(&mut self, name: u32, len: usize) -> Option<()> {
        let start = self.table.start.checked_add(name.into())?;
        let mut window = vec![0; self.table.end.checked_sub(start)?.min(len as u64) as usize];
        self.file.fill(&mut window, start)?;
        (self.window, self.window_start) = (window, name.into());
        Some(())
    }
}
