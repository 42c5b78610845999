//! Function boundaries from `.eh_frame`, which survives stripping.
//!
//! A lookup reads only its way through the sorted index in `.eh_frame_hdr`, and the head of one record.

use std::ops::Range;
use std::sync::Arc;

use object::Endianness;
use object::read::ReadRef;

use crate::read_at::{ReadAt, last_at_most};
use crate::sections::{Header, Sections};

/// Version 1, and the encodings that every linker uses: of the pointer to `.eh_frame`, of the count,
/// and of the table, whose entries are two signed 32-bit distances from the index's start.
pub(crate) const INDEX_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

pub(crate) struct EhFrame {
    file: Arc<dyn ReadAt>,
    endian: Endianness,
    index_address: u64,
    table_offset: u64,
    count: u64,
    record_addresses: Range<u64>,
    records_offset: u64,
}

impl EhFrame {
    pub fn new<'a, Elf: Header>(
        sections: &Sections<'a, Elf, impl ReadRef<'a>>,
        file: Arc<dyn ReadAt>,
    ) -> Option<Self> {
        let (index, records) = (sections.named(".eh_frame_hdr")?, sections.named(".eh_frame")?);
        let (endian, Range { start, end }) = (sections.endian, sections.offsets(index)?);
        if file.array(start)? != INDEX_HEADER {
            return None;
        }
        Some(Self {
            count: file.number(start + 8, 4, endian)?.min((end - start).checked_sub(12)? / 8),
            table_offset: start + 12,
            index_address: sections.addresses(index).start,
            record_addresses: sections.addresses(records),
            records_offset: sections.offsets(records)?.start,
            file,
            endian,
        })
    }

    /// The addresses of the function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let cell = |row: u64, column: u64| {
            let distance =
                self.file.number(self.table_offset + row * 8 + column * 4, 4, self.endian);
            Some(self.index_address.wrapping_add_signed((distance? as i32).into()))
        };
        let row = last_at_most(self.count, address, |row| cell(row, 0))?;
        let (start, record) = (cell(row, 0)?, cell(row, 1)?);
        let function = start..start.checked_add(self.length_of(start, record)?)?;
        function.contains(&address).then_some(function)
    }

    /// A record has its own length, a pointer, and then the function's start and length in one encoding.
    /// The start is known from the index, which shows what encoding that is.
    fn length_of(&self, start: u64, record: u64) -> Option<u64> {
        let field = record.checked_add(8).filter(|it| self.record_addresses.contains(it))?;
        let offset = self.records_offset.checked_add(field - self.record_addresses.start)?;
        [(4, u64::from(u32::MAX)), (8, u64::MAX)].into_iter().find_map(|(size, mask)| {
            let value = self.file.number(offset, size, self.endian)?;
            let is_start = value == start.wrapping_sub(field) & mask || value == start;
            let length = self.file.number(offset + size, size, self.endian)?;
            // Otherwise it is the upper half of a start of 8 bytes.
            (is_start && length != 0 && length != mask).then_some(length)
        })
    }
}
