//! Reads the symbols of an ELF file.

use object::read::elf::{ElfFile, FileHeader, SectionHeader, Sym, SymbolTable};
use object::{Endianness, File, elf};

use crate::Symbols;
use crate::binary::Bytes;
use crate::plt::Plt;
use crate::symbols::{Binding, Entry};
use crate::unwind::UnwindIndex;

/// `debug_file` is asked for when the file has been stripped.
pub fn symbols(bytes: &Bytes, debug_file: impl FnOnce() -> Option<Bytes>) -> Symbols {
    let full = table(bytes, elf::SHT_SYMTAB).or_else(|| table(&debug_file()?, elf::SHT_SYMTAB));
    let mut symbols = full.or_else(|| table(bytes, elf::SHT_DYNSYM)).unwrap_or_default();
    if let Ok(file) = File::parse((**bytes).as_ref()) {
        symbols.plt = Plt::new(&file);
        symbols.unwind = UnwindIndex::new(&file, bytes);
    }
    symbols
}

fn table(bytes: &Bytes, kind: u32) -> Option<Symbols> {
    let (entries, text_start) = match File::parse((**bytes).as_ref()).ok()? {
        File::Elf32(file) => entries(&file, kind),
        File::Elf64(file) => entries(&file, kind),
        _ => None,
    }?;
    (!entries.is_empty()).then(|| Symbols::new(entries, bytes.clone(), text_start))
}

/// The code symbols, and where their names are in the file.
fn entries<Elf: FileHeader<Endian = Endianness>>(
    file: &ElfFile<Elf>,
    kind: u32,
) -> Option<(Vec<Entry>, usize)> {
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let table: SymbolTable<Elf> = sections.symbols(endian, file.data(), kind).ok()?;
    let text_start = sections.section(table.string_section()).ok()?.sh_offset(endian).into();
    // The lowest bit of an Arm function's address only says that it is Thumb code.
    let mask = if file.elf_header().e_machine(endian) == elf::EM_ARM { !1 } else { !0 };
    let entries = table.enumerate().filter_map(|(index, symbol)| {
        match symbol.st_type() {
            elf::STT_FUNC | elf::STT_GNU_IFUNC => {}
            elf::STT_NOTYPE if is_label(table.symbol_name(endian, symbol).ok()?) => {}
            _ => return None,
        }
        let section = sections.section(table.symbol_section(endian, symbol, index).ok()??).ok()?;
        let section_end =
            section.sh_addr(endian).into().checked_add(section.sh_size(endian).into());
        let (start, size) = (symbol.st_value(endian).into() & mask, symbol.st_size(endian).into());
        let is_code = section.sh_flags(endian).into() & u64::from(elf::SHF_EXECINSTR) != 0;
        is_code.then_some(Entry {
            start,
            end: if size > 0 { start.checked_add(size) } else { section_end }?,
            name: symbol.st_name(endian),
            index: index.0 as u32,
            is_sized: size > 0,
            binding: match symbol.st_bind() {
                elf::STB_LOCAL => Binding::Local,
                elf::STB_WEAK => Binding::Weak,
                _ => Binding::Global,
            },
        })
    });
    Some((entries.collect(), usize::try_from(text_start).ok()?))
}

/// Whether an untyped symbol is more than an assembler's or a linker's marker.
fn is_label(name: &[u8]) -> bool {
    !matches!(name, [] | [b'$' | b'.', ..])
}
