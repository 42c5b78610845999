//! Names a few offsets of an ELF file in one pass over its symbol table, in bounded memory.
//!
//! The pass keeps only the symbols nearest below each address. That small table gives those addresses
//! the same names as the whole one. The file is read and not mapped: whoever truncated a mapped file
//! would crash the agent.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use object::Endianness;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{SectionHeader, Sym};

use crate::eh_frame::{EhFrame, Part};
use crate::elf::{code_entry, is_label};
use crate::file::{BoundedReader, open_regular};
use crate::pacer::Pacer;
use crate::plt::Plt;
use crate::sections::{Header, Sections, Segment};
use crate::table::{Entry, Symbols};

const SYMBOLS_PER_READ: usize = 2048;
/// A sparse file can claim a table of any size.
const MAX_TABLE_BYTES: u64 = 512 << 20;
const MAX_ALIASES: usize = 16;
const MAX_NAME_BYTES: usize = 16 << 10;
const MAX_TEXT_BYTES: usize = 2 << 20;

type FileSections<'a, Elf> = Sections<'a, Elf, &'a BoundedReader<'a>>;

/// The names of the functions at `offsets`. A stripped file's symbols may be in one of `debug_files`.
pub(crate) fn names(file: &File, debug_files: &[PathBuf], offsets: &[u64]) -> Vec<Option<String>> {
    names_in::<FileHeader64<Endianness>>(file, debug_files, offsets)
        .or_else(|| names_in::<FileHeader32<Endianness>>(file, debug_files, offsets))
        .unwrap_or_else(|| vec![None; offsets.len()])
}

fn names_in<Elf: Header>(
    file: &File,
    debug_files: &[PathBuf],
    offsets: &[u64],
) -> Option<Vec<Option<String>>> {
    let reader = BoundedReader::new(file);
    let (segments, sections) = (Segment::all::<Elf>(&reader)?, Sections::<Elf, _>::parse(&reader)?);
    let address_of = |&offset: &u64| segments.iter().find_map(|it| it.address_of(offset));
    let mut addresses: Vec<_> = offsets.iter().filter_map(address_of).collect();
    addresses.sort_unstable();

    let from_debug_file = |path: &PathBuf| {
        let file = open_regular(path)?;
        let reader = BoundedReader::new(&file);
        let debug = Sections::<Elf, _>::parse(&reader)?;
        if debug.build_id()? != sections.build_id()? {
            return None;
        }
        nearest(&file, &debug, elf::SHT_SYMTAB, &addresses)
    };
    let mut symbols = nearest(file, &sections, elf::SHT_SYMTAB, &addresses)
        .or_else(|| debug_files.iter().find_map(from_debug_file))
        .or_else(|| nearest(file, &sections, elf::SHT_DYNSYM, &addresses))
        .unwrap_or_default();
    if Plt::covers_any(&sections, &addresses) {
        symbols.plt = Plt::new(&sections);
    }
    // Only `.eh_frame` shows where a symbol without a size ends.
    let mut trusts_unsized = true;
    if addresses.iter().any(|&address| symbols.is_unsized_at(address)) {
        symbols.eh_frame = EhFrame::new(&sections, |range| read_part(file, range));
        trusts_unsized = symbols.eh_frame.is_some() || sections.named(".eh_frame_hdr").is_none();
    }
    let name = |offset| {
        let address = address_of(offset)?;
        if !trusts_unsized && symbols.is_unsized_at(address) {
            return None;
        }
        symbols.at(address)?.name()
    };
    Some(offsets.iter().map(name).collect())
}

fn read_part(file: &File, range: Range<u64>) -> Option<Part> {
    if range.end - range.start > BoundedReader::MAX_BYTES {
        return None;
    }
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start).ok()?;
    Some(Part { range: 0..bytes.len(), bytes: Arc::new(bytes) })
}

/// The symbols that decide the names of the sorted `addresses`. `None` if the file has no code
/// symbols of this kind.
fn nearest<Elf: Header>(
    file: &File,
    sections: &FileSections<Elf>,
    kind: u32,
    addresses: &[u64],
) -> Option<Symbols> {
    let table = sections.table.iter().find(|section| section.sh_type(sections.endian) == kind)?;
    let text = sections.table.section(table.link(sections.endian)).ok()?;
    let mut strings = Strings::new(file, sections.offsets(text)?);
    let table = sections.offsets(table).filter(|it| it.end - it.start <= MAX_TABLE_BYTES)?;

    // For each address, the last symbols since the address before: without a size, and with one.
    let mut candidates = vec![[Aliases::default(), Aliases::default()]; addresses.len()];
    let mut has_code = false;
    for_each_symbol::<Elf>(file, table, |symbol, index| {
        let Some(entry) = code_entry(sections, symbol, index) else { return };
        let is_typed = symbol.st_type() != elf::STT_NOTYPE;
        has_code |= is_typed;
        let next = addresses.partition_point(|&address| address < entry.start);
        let Some(pair) = candidates.get_mut(next) else { return };
        let aliases = &mut pair[usize::from(entry.is_sized)];
        if aliases.wants(&entry) && (is_typed || is_label(strings.first_byte(entry.name))) {
            aliases.add(entry);
            has_code = true;
        }
    })?;
    if !has_code {
        return None;
    }

    let mut entries: Vec<_> = candidates.into_iter().flatten().flat_map(|it| it.0).collect();
    let (mut text, mut pacer) = (vec![0], Pacer::new());
    for entry in &mut entries {
        pacer.pause_if_due();
        match strings.get(entry.name) {
            Some(name) if text.len() < MAX_TEXT_BYTES => {
                entry.name = text.len() as u32;
                text.extend_from_slice(name);
            }
            // The entry stays, nameless, or the symbol before it would get its addresses.
            _ => entry.name = 0,
        }
    }
    Some(Symbols::new(entries, Arc::new(text), 0))
}

fn for_each_symbol<Elf: Header>(
    file: &File,
    table: Range<u64>,
    mut visit: impl FnMut(&Elf::Sym, u32),
) -> Option<()> {
    let size = size_of::<Elf::Sym>();
    let (mut buffer, mut pacer, mut index) = (vec![0; SYMBOLS_PER_READ * size], Pacer::new(), 0);
    for start in table.clone().step_by(buffer.len()) {
        pacer.pause_if_due();
        let len = buffer.len().min((table.end - start) as usize);
        file.read_exact_at(&mut buffer[..len], start).ok()?;
        for symbol in object::pod::slice_from_bytes(&buffer, len / size).ok()?.0 {
            visit(symbol, index);
            index += 1;
        }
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
    file: &'a File,
    table: Range<u64>,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Strings<'a> {
    const WINDOW_BYTES: usize = 1024;

    fn new(file: &'a File, table: Range<u64>) -> Self {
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
        self.file.read_exact_at(&mut window, start).ok()?;
        (self.window, self.window_start) = (window, name.into());
        Some(())
    }
}
