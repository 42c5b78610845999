//! Reads all the symbols of an ELF file that is in memory.

use std::sync::Arc;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::ReadRef;
use object::read::elf::{SectionHeader, Sym};
use object::{Endianness, SectionIndex};

use crate::debug_id::DebugId;
use crate::eh_frame::EhFrame;
use crate::file::Bytes;
use crate::go::GoTable;
use crate::mini_debug_info;
use crate::plt::Plt;
use crate::sections::{Header, Sections};
use crate::table::{Binding, Entry, Symbols};

/// `debug_file` is asked for when the file has been stripped.
pub(crate) fn symbols(bytes: &Bytes, debug_file: impl Fn(&DebugId) -> Option<Bytes>) -> Symbols {
    read::<FileHeader64<Endianness>>(bytes, &debug_file)
        .or_else(|| read::<FileHeader32<Endianness>>(bytes, &debug_file))
        .unwrap_or_default()
}

fn read<Elf: Header>(
    bytes: &Bytes,
    debug_file: impl Fn(&DebugId) -> Option<Bytes>,
) -> Option<Symbols> {
    let sections = Sections::<Elf, _>::parse((**bytes).as_ref())?;
    let mut symbols = table::<Elf>(bytes, elf::SHT_SYMTAB)
        .or_else(|| table::<Elf>(&debug_file(&DebugId::new(&sections))?, elf::SHT_SYMTAB))
        .unwrap_or_else(|| remains(bytes, &sections));
    symbols.plt = Plt::new(&sections);
    symbols.eh_frame = EhFrame::new(&sections, Arc::new(bytes.clone()));
    Some(symbols)
}

/// What a stripped file still has. Each kind has functions that the others lack.
fn remains<'a, Elf: Header>(bytes: &Bytes, sections: &Sections<'a, Elf, &'a [u8]>) -> Symbols {
    let mini = mini_debug_info::unpack(sections, bytes);
    let mini = mini.and_then(|bytes| table::<Elf>(&bytes, elf::SHT_SYMTAB));
    let go = GoTable::find(sections, bytes).map(|table| {
        let entries = table.functions(bytes).map(|function| Entry::of_go(&function)).collect();
        Symbols::new(entries, bytes.clone(), table.names.start as usize)
    });
    let tables = [table::<Elf>(bytes, elf::SHT_DYNSYM), mini, go];
    tables.into_iter().flatten().reduce(Symbols::join).unwrap_or_default()
}

/// `None` if the file has no code symbols of this kind.
fn table<Elf: Header>(bytes: &Bytes, kind: u32) -> Option<Symbols> {
    let sections = Sections::<Elf, _>::parse((**bytes).as_ref())?;
    let table = sections.table.symbols(sections.endian, sections.data, kind).ok()?;
    let text = sections.offsets(sections.table.section(table.string_section()).ok()?)?;
    let entries = (0..).zip(table.symbols()).filter_map(|(index, symbol)| {
        let entry = code_entry(&sections, symbol, index)?;
        let is_function = symbol.st_type() != elf::STT_NOTYPE
            || is_label(table.symbol_name(sections.endian, symbol).ok()?);
        is_function.then_some(entry)
    });
    let entries: Vec<_> = entries.collect();
    if entries.is_empty() {
        return None;
    }
    Some(Symbols::new(entries, bytes.clone(), text.start.try_into().ok()?))
}

/// `None` unless the symbol is in code. An untyped one must also pass [`is_label`].
pub(crate) fn code_entry<'a, Elf: Header>(
    sections: &Sections<'a, Elf, impl ReadRef<'a>>,
    symbol: &Elf::Sym,
    index: u32,
) -> Option<Entry> {
    let endian = sections.endian;
    let section = symbol.st_shndx(endian);
    let may_be_code =
        [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE].contains(&symbol.st_type());
    if !may_be_code || section >= elf::SHN_LORESERVE {
        return None;
    }
    let section = sections.table.section(SectionIndex(section.into())).ok()?;
    if section.sh_flags(endian).into() & u64::from(elf::SHF_EXECINSTR) == 0 {
        return None;
    }
    // The lowest bit of an Arm function's address only says that it is Thumb code.
    let mask = if sections.machine() == elf::EM_ARM { !1 } else { !0 };
    let (start, size) = (symbol.st_value(endian).into() & mask, symbol.st_size(endian).into());
    Some(Entry {
        start,
        end: if size > 0 { start.checked_add(size)? } else { sections.addresses(section).end },
        name: symbol.st_name(endian),
        index,
        is_sized: size > 0,
        binding: match symbol.st_bind() {
            elf::STB_LOCAL => Binding::Local,
            elf::STB_WEAK => Binding::Weak,
            _ => Binding::Global,
        },
    })
}

/// Whether an untyped symbol is more than an assembler's or a linker's marker.
pub(crate) fn is_label(name: &[u8]) -> bool {
    !matches!(name, [] | [b'$' | b'.', ..])
}
