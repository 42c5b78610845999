//! The stubs through which calls reach other libraries. They have no symbols of their own.

use std::ops::Range;

use object::read::ReadRef;
use object::read::elf::{Rel, Rela, SectionHeader};
use object::{SymbolIndex, elf};
use rustc_hash::FxHashMap;

use crate::sections::{Header, Sections};
use crate::symbol::Symbol;

const SECTIONS: [&str; 4] = [".plt", ".plt.got", ".plt.sec", ".iplt"];

struct Stub {
    addresses: Range<u64>,
    name: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Plt(Vec<Stub>);

impl Plt {
    pub fn covers_any<'a, Elf: Header>(
        file: &Sections<'a, Elf, impl ReadRef<'a>>,
        addresses: &[u64],
    ) -> bool {
        let mut spans = SECTIONS.iter().filter_map(|name| Some(file.addresses(file.named(name)?)));
        spans.any(|span| addresses.iter().any(|address| span.contains(address)))
    }

    pub fn new<'a, Elf: Header>(file: &Sections<'a, Elf, impl ReadRef<'a>>) -> Self {
        let slots = slots(file);
        let by_address: FxHashMap<_, _> =
            slots.iter().map(|(slot, name, _)| (*slot, *name)).collect();
        let mut stubs = Vec::new();
        for name in SECTIONS {
            let Some(section) = file.named(name) else { continue };
            let code = section.data(file.endian, file.data).unwrap_or_default();
            let mut lazy = slots.iter().filter(|(.., is_lazy)| *is_lazy).map(|(_, name, _)| *name);
            let (header, size) = match file.machine() {
                elf::EM_AARCH64 => (32, 16),
                elf::EM_ARM => (20, 12),
                // Without an endbr, an entry that is only a jump takes half the room.
                _ if code.get(6..8) == Some(b"\x66\x90") => (0, 8),
                _ => (if name == ".plt" { 16 } else { 0 }, 16),
            };
            let (header, entries) = code.split_at(header.min(code.len()));
            let mut at = file.addresses(section).start;
            for (index, entry) in [header].into_iter().chain(entries.chunks(size)).enumerate() {
                let name = match file.machine() {
                    _ if index == 0 => None,
                    elf::EM_X86_64 => {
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
fn slots<'a, Elf: Header>(
    file: &Sections<'a, Elf, impl ReadRef<'a>>,
) -> Vec<(u64, &'a [u8], bool)> {
    let (endian, data, mut slots) = (file.endian, file.data, Vec::new());
    let Ok(symbols) = file.table.symbols(endian, data, elf::SHT_DYNSYM) else { return slots };
    let mut add = |slot: Elf::Word, symbol: Option<SymbolIndex>, kind| {
        let is_lazy =
            matches!(kind, elf::R_386_JMP_SLOT | elf::R_ARM_JUMP_SLOT | elf::R_AARCH64_JUMP_SLOT);
        if let Some(index) = symbol
            && (is_lazy || kind == elf::R_X86_64_GLOB_DAT)
        {
            let name = symbols.symbol(index).and_then(|it| symbols.symbol_name(endian, it));
            slots.push((slot.into(), name.unwrap_or_default(), is_lazy));
        }
    };
    for section in file.table.iter().filter(|section| section.link(endian) == symbols.section()) {
        if let Ok(Some((relocations, _))) = section.rela(endian, data) {
            for it in relocations {
                add(it.r_offset(endian), it.symbol(endian, false), it.r_type(endian, false));
            }
        } else if let Ok(Some((relocations, _))) = section.rel(endian, data) {
            for it in relocations {
                add(it.r_offset(endian), it.symbol(endian), it.r_type(endian));
            }
        }
    }
    slots
}

/// The slot through which an x86-64 entry jumps.
fn slot_of(entry: &[u8], address: u64) -> Option<u64> {
    let at = entry.windows(2).position(|opcode| opcode == b"\xff\x25")? + 2;
    let distance = i32::from_le_bytes(*entry[at..].first_chunk()?);
    address.checked_add(at as u64 + 4)?.checked_add_signed(distance.into())
}
