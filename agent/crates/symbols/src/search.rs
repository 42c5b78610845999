//! Finds functions by the name that a user knows them by.

use object::{File, Object, ObjectSymbol, SymbolFlags, elf};

use crate::binary::Binary;
use crate::symbol::Symbol;

/// What compilers append to the name of a function's specialised copy.
const COPY_MARKS: [&str; 6] = [".isra.", ".constprop.", ".part.", ".lto_priv.", ".llvm.", "@"];

pub struct Found {
    /// Demangled, without parameters, and escaped.
    pub name: String,
    pub start: u64,
    pub end: u64,
    /// Otherwise the wanted name is only the end of its path, or lacks its template arguments.
    pub is_exact: bool,
}

impl Binary {
    /// `wanted` is a symbol, or a demangled name with or without its path and parameters.
    pub fn functions_named(&self, wanted: &str) -> Vec<Found> {
        let plain = without_suffix(wanted.trim_end_matches(" const"), '(', ')');
        let plain = if plain.ends_with("operator") { wanted } else { plain };
        // Mangling keeps identifiers whole, which spares demangling nearly every symbol.
        let last = without_suffix(plain, '<', '>').rsplit("::").next().unwrap_or_default();
        let is_word = last.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let (clue, path_end) = (if is_word { last } else { "" }, format!("::{plain}"));
        let found = self.symbols().all().filter_map(|symbol| {
            let raw = str::from_utf8(symbol.raw_name).ok().filter(|raw| raw.contains(clue))?;
            let cut = COPY_MARKS.iter().filter_map(|mark| raw.find(mark)).min();
            let original = &raw[..cut.unwrap_or(raw.len())];
            let name = Symbol { raw_name: original.as_bytes(), ..symbol }.name()?;
            let is_exact = [raw, original].contains(&wanted) || name == plain;
            let generic = without_suffix(&name, '<', '>').trim_end_matches("::");
            let is_close =
                [&name, generic].iter().any(|it| *it == plain || it.ends_with(&path_end));
            let is_cold = raw.ends_with(".cold") || raw.contains(".cold.");
            ((is_exact || is_close) && !is_cold).then_some(Found {
                name,
                start: symbol.start,
                end: symbol.end,
                is_exact,
            })
        });
        found.collect()
    }

    pub fn is_go(&self) -> bool {
        let sections = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];
        self.elf().is_some_and(|file| sections.iter().any(|it| file.section_by_name(it).is_some()))
    }

    pub fn is_64_bit(&self) -> bool {
        self.elf().is_some_and(|file| file.is_64())
    }

    /// Whether the code at `address` only tells the dynamic linker which implementation to use.
    pub fn is_resolver(&self, address: u64) -> bool {
        self.elf().is_some_and(|file| {
            file.dynamic_symbols().chain(file.symbols()).any(|symbol| {
                matches!(symbol.flags(), SymbolFlags::Elf { st_info, .. }
                    if st_info & 0xf == elf::STT_GNU_IFUNC && symbol.address() == address)
            })
        })
    }

    fn elf(&self) -> Option<File<'_>> {
        File::parse(self.bytes()).ok()
    }
}

/// `name` without the bracketed part at its end.
fn without_suffix(name: &str, open: char, close: char) -> &str {
    let mut depth = 0;
    let start = name.char_indices().rev().find(|&(_, c)| {
        depth += i32::from(c == close) - i32::from(c == open);
        depth == 0
    });
    start.filter(|&(_, c)| c == open).map_or(name, |(at, _)| &name[..at])
}
