//! The table of functions that Go's runtime needs, and so keeps in a stripped program: its pclntab.
//!
//! It has a header, a sorted list of each function's start and record, and the names. Go 1.16 moved
//! the names to a part of their own, and 1.18 made the starts relative to the start of Go's code.

use std::ops::Range;

use object::Endianness;
use object::read::ReadRef;

use crate::pacer::Pacer;
use crate::read_at::{ReadAt, last_at_most};
use crate::sections::{Header, Sections};

const SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
/// A C linker merges the table of a position-independent program into this.
const MERGED_SECTION: &str = ".data.rel.ro";
const MAX_SEARCHED_BYTES: u64 = 128 << 20;
const BYTES_PER_READ: usize = 64 << 10;
/// Where the start of the code is in the runtime's `moduledata`, in words.
const MODULE_TEXT_WORD: u64 = 22;

/// Offsets are in the file.
#[derive(Clone)]
pub(crate) struct GoTable {
    endian: Endianness,
    pub header: u64,
    count: u64,
    /// Of each number in the list.
    size: u64,
    list: u64,
    /// What the starts, the records' places and the names' places are relative to.
    text: u64,
    records: u64,
    /// In the file, to the end of the table's section.
    pub names: Range<u64>,
}

pub(crate) struct GoFunction {
    pub addresses: Range<u64>,
    /// Its place in [`GoTable::names`].
    pub name: u32,
    /// In the file.
    pub record: u64,
}

impl GoTable {
    pub fn find<'a, Elf: Header>(
        sections: &Sections<'a, Elf, impl ReadRef<'a>>,
        file: &dyn ReadAt,
    ) -> Option<Self> {
        if let Some(section) = SECTIONS.iter().find_map(|name| sections.named(name)) {
            return Self::parse(sections, file, sections.offsets(section)?);
        }
        sections.named(".go.buildinfo")?;
        let Range { start, end } = sections.offsets(sections.named(MERGED_SECTION)?)?;
        let (mut buffer, mut pacer) = (vec![0; BYTES_PER_READ], Pacer::new());
        for from in (start..end.min(start.saturating_add(MAX_SEARCHED_BYTES))).step_by(buffer.len())
        {
            pacer.pause_if_due();
            let buffer = &mut buffer[..BYTES_PER_READ.min((end - from) as usize)];
            file.fill(buffer, from)?;
            for (at, word) in (from..).step_by(8).zip(buffer.as_chunks::<8>().0) {
                if matches!(word, [0xf0..=0xff, 0xff, 0xff, 0xff, 0, 0, 1..=4, 4 | 8]) {
                    pacer.pause_if_due();
                    if let Some(table) = Self::parse(sections, file, at..end) {
                        return Some(table);
                    }
                }
            }
        }
        None
    }

    /// The sections that [`find`](Self::find) reads.
    pub fn needs_section(name: &[u8]) -> bool {
        SECTIONS.iter().chain(&[MERGED_SECTION, ".go.module"]).any(|it| it.as_bytes() == name)
    }

    fn parse<'a, Elf: Header>(
        sections: &Sections<'a, Elf, impl ReadRef<'a>>,
        file: &dyn ReadAt,
        Range { start, end }: Range<u64>,
    ) -> Option<Self> {
        let endian = sections.endian;
        let [_, _, _, _, 0, 0, _, word @ (4 | 8)] = file.array(start)? else { return None };
        let word = u64::from(word);
        let field = |index: u64| file.number(start + 8 + index * word, word, endian);
        let place = |index| start.checked_add(field(index)?).filter(|place| *place < end);
        let (size, text, names, list, records) = match file.number(start, 4, endian)? {
            0xffff_fffb => (word, 0, start, start + 8 + word, start),
            0xffff_fffa => (word, 0, place(2)?, place(6)?, place(6)?),
            0xffff_fff0 | 0xffff_fff1 => {
                // From Go 1.26 on, only the module's data has it.
                let in_module = || {
                    let module = sections.offsets(sections.named(".go.module")?)?.start;
                    file.number(module.checked_add(MODULE_TEXT_WORD * word)?, word, endian)
                };
                let text = field(2).filter(|text| *text != 0).or_else(in_module)?;
                (4, text, place(3)?, place(7)?, place(7)?)
            }
            _ => return None,
        };
        let count = field(0).filter(|count| *count < end.saturating_sub(list) / (2 * size))?;
        let table =
            Self { endian, header: start, count, size, list, text, records, names: names..end };
        // Wrong names are worse than none. A linker may have left the start to be filled in at run time.
        let code = sections.addresses(sections.named(".text")?);
        let is_code = code.start <= table.start(file, 0)? && table.start(file, count)? <= code.end;
        is_code.then_some(table)
    }

    /// The list ends with the end of the last function.
    fn start(&self, file: &dyn ReadAt, index: u64) -> Option<u64> {
        self.text.checked_add(file.number(
            self.list + index * 2 * self.size,
            self.size,
            self.endian,
        )?)
    }

    fn function(&self, file: &dyn ReadAt, index: u64) -> Option<GoFunction> {
        let addresses = self.start(file, index)?..self.start(file, index + 1)?;
        let record =
            file.number(self.list + (index * 2 + 1) * self.size, self.size, self.endian)?;
        // The record repeats the start, and the name follows.
        let record = self.records.checked_add(record)?;
        let is_own = file.number(record, self.size, self.endian)? == addresses.start - self.text;
        let name = file.number(record + self.size, 4, self.endian)? as u32;
        (is_own && !addresses.is_empty()).then_some(GoFunction { addresses, name, record })
    }

    pub fn function_at(&self, file: &dyn ReadAt, address: u64) -> Option<GoFunction> {
        let index = last_at_most(self.count, address, |index| self.start(file, index))?;
        self.function(file, index).filter(|function| function.addresses.contains(&address))
    }

    pub fn functions(&self, file: &dyn ReadAt) -> impl Iterator<Item = GoFunction> {
        (0..self.count).filter_map(|index| self.function(file, index))
    }
}
