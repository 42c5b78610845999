//! What the dynamic linker does with a file: where it puts it, and the pointers that it fills in.

use object::{
    File, Object, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, SymbolKind,
    elf,
};

use crate::sections::Segment;
use crate::{Binary, Mapping};

/// What a GOT slot is filled with.
#[derive(Clone, Copy, PartialEq)]
pub enum Link<'a> {
    Symbol(&'a [u8]),
    /// The answer of the ifunc resolver at this address.
    Resolver(u64),
}

impl Binary {
    /// An address in `mapping`, which holds code of this file, less the address that symbols give it.
    pub fn load_bias(&self, mapping: &Mapping) -> Option<u64> {
        Segment::load_bias(&self.segments, mapping)
    }

    /// The address of each slot, and what it is filled with. For x86-64 and arm64.
    pub fn got_slots(&self) -> Vec<(u64, Link<'_>)> {
        let Ok(file) = File::parse(self.bytes()) else { return Vec::new() };
        let relocations = file.dynamic_relocations().into_iter().flatten();
        let slots = relocations.filter_map(|(slot, relocation)| {
            let RelocationFlags::Elf { r_type } = relocation.flags() else { return None };
            match (r_type, relocation.target()) {
                (elf::R_X86_64_IRELATIVE | elf::R_AARCH64_IRELATIVE, _) => {
                    Some((slot, Link::Resolver(relocation.addend() as u64)))
                }
                (
                    elf::R_X86_64_JUMP_SLOT
                    | elf::R_X86_64_GLOB_DAT
                    | elf::R_AARCH64_JUMP_SLOT
                    | elf::R_AARCH64_GLOB_DAT,
                    RelocationTarget::Symbol(index),
                ) => {
                    let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
                    Some((slot, Link::Symbol(symbol.name_bytes().ok()?)))
                }
                _ => None,
            }
        });
        slots.collect()
    }

    /// The addresses of the functions that it exports as `name`, one for each version.
    pub fn exports(&self, name: &[u8]) -> Vec<u64> {
        let Ok(file) = File::parse(self.bytes()) else { return Vec::new() };
        let functions = file.dynamic_symbols().filter(|symbol| {
            symbol.kind() == SymbolKind::Text
                && !symbol.is_undefined()
                && symbol.name_bytes() == Ok(name)
        });
        functions.map(|symbol| symbol.address()).collect()
    }

    /// Whether a symbol says that `address` is code. A bare assembler label may mark data.
    pub fn is_typed_as_function(&self, address: u64) -> bool {
        let Ok(file) = File::parse(self.bytes()) else { return false };
        let mut symbols = file.dynamic_symbols().chain(file.symbols());
        symbols.any(|symbol| symbol.address() == address && symbol.kind() == SymbolKind::Text)
    }
}
