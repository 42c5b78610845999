//! The stubs through which calls reach other libraries. They have no symbols of their own.

use std::ops::Range;

use object::{
    Architecture, File, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationFlags,
    RelocationTarget, elf,
};
use rustc_hash::FxHashMap;

use crate::Symbol;

struct Stub {
    addresses: Range<u64>,
    name: Vec<u8>,
}

#[derive(Default)]
pub struct Plt(Vec<Stub>);

impl Plt {
    pub fn new(file: &File) -> Self {
        let slots = slots(file);
        let by_address: FxHashMap<_, _> =
            slots.iter().map(|(slot, name, _)| (*slot, *name)).collect();
        let mut stubs = Vec::new();
        for name in [".plt", ".plt.got", ".plt.sec", ".iplt"] {
            let Some(section) = file.section_by_name(name) else { continue };
            let (code, start) = (section.data().unwrap_or_default(), section.address());
            let mut lazy = slots.iter().filter(|(.., is_lazy)| *is_lazy).map(|(_, name, _)| *name);
            let (header, size) = match file.architecture() {
                Architecture::Aarch64 => (32, 16),
                Architecture::Arm => (20, 12),
                // Without an endbr, an entry that is only a jump takes half the room.
                _ if code.get(6..8) == Some(b"\x66\x90") => (0, 8),
                _ => (if name == ".plt" { 16 } else { 0 }, 16),
            };
            let (header, entries) = code.split_at(header.min(code.len()));
            let mut at = start;
            for (index, entry) in [header].into_iter().chain(entries.chunks(size)).enumerate() {
                let name = match file.architecture() {
                    _ if index == 0 => None,
                    Architecture::X86_64 => {
                        slot_of(entry, at).and_then(|it| by_address.get(&it)).copied()
                    }
                    _ => lazy.next().filter(|_| name != ".plt.got"),
                };
                let end = at.saturating_add(entry.len() as u64);
                stubs.push(Stub { addresses: at..end, name: name.unwrap_or_default().to_vec() });
                at = end;
            }
        }
        stubs.sort_unstable_by_key(|stub| stub.addresses.end);
        stubs.retain(|stub| !stub.addresses.is_empty());
        Self(stubs)
    }

    pub fn at(&self, address: u64) -> Option<Symbol<'_>> {
        let stub = self.0.get(self.0.partition_point(|stub| stub.addresses.end <= address))?;
        let (Range { start, end }, raw_name) = (stub.addresses.clone(), &stub.name[..]);
        let symbol = Symbol { start, end, entry: start, is_stub: true, raw_name, is_plt: true };
        (start <= address).then_some(symbol)
    }
}

/// The address of each slot that the dynamic linker fills with a symbol, the symbol's name, and
/// whether the slot is one of those that have a PLT entry each, in this order.
fn slots<'a>(file: &'a File) -> Vec<(u64, &'a [u8], bool)> {
    let (Some(relocations), Some(symbols)) =
        (file.dynamic_relocations(), file.dynamic_symbol_table())
    else {
        return Vec::new();
    };
    let slots = relocations.filter_map(|(slot, relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let RelocationFlags::Elf { r_type } = relocation.flags() else { return None };
        let is_lazy =
            matches!(r_type, elf::R_386_JMP_SLOT | elf::R_ARM_JUMP_SLOT | elf::R_AARCH64_JUMP_SLOT);
        let is_needed = is_lazy || r_type == elf::R_X86_64_GLOB_DAT;
        let symbol = is_needed.then(|| symbols.symbol_by_index(index).ok())??;
        Some((slot, symbol.name_bytes().ok()?, is_lazy))
    });
    slots.collect()
}

/// The slot through which an x86-64 entry jumps.
fn slot_of(entry: &[u8], address: u64) -> Option<u64> {
    let at = entry.windows(2).position(|opcode| opcode == b"\xff\x25")? + 2;
    let distance = i32::from_le_bytes(*entry[at..].first_chunk()?);
    address.checked_add(at as u64 + 4)?.checked_add_signed(distance.into())
}
