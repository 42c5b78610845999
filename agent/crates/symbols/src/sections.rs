//! The headers of an ELF file, read without the tables that they point to.

use std::ops::Range;

use object::Endianness;
use object::read::ReadRef;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable};

use crate::build_id;
use crate::frame::FunctionStart;
use crate::mapping::Mapping;

pub(crate) trait Header: FileHeader<Endian = Endianness> {}
impl<Elf: FileHeader<Endian = Endianness>> Header for Elf {}

pub(crate) struct Sections<'a, Elf: Header, R: ReadRef<'a>> {
    pub data: R,
    pub endian: Endianness,
    pub header: &'a Elf,
    pub table: SectionTable<'a, Elf, R>,
}

/// A part of a file that is loaded.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub address: u64,
    pub offset: u64,
    pub len: u64,
    pub alignment: u64,
    pub is_code: bool,
}

impl<'a, Elf: Header, R: ReadRef<'a>> Sections<'a, Elf, R> {
    pub fn parse(data: R) -> Option<Self> {
        let header = Elf::parse(data).ok()?;
        let endian = header.endian().ok()?;
        Some(Self { data, endian, header, table: header.sections(endian, data).ok()? })
    }

    pub fn machine(&self) -> u16 {
        self.header.e_machine(self.endian)
    }

    pub fn named(&self, name: &str) -> Option<&'a Elf::SectionHeader> {
        Some(self.table.section_by_name(self.endian, name.as_bytes())?.1)
    }

    pub fn addresses(&self, section: &Elf::SectionHeader) -> Range<u64> {
        let start: u64 = section.sh_addr(self.endian).into();
        start..start.saturating_add(section.sh_size(self.endian).into())
    }

    /// `None` if the section takes no room in the file.
    pub fn offsets(&self, section: &Elf::SectionHeader) -> Option<Range<u64>> {
        let (start, len) = section.file_range(self.endian)?;
        Some(start..start.checked_add(len)?)
    }

    pub fn build_id(&self) -> Option<Vec<u8>> {
        self.table.iter().find_map(|section| {
            build_id::in_notes(section.notes(self.endian, self.data).ok()??, self.endian)
        })
    }
}

impl Segment {
    pub fn all<'a, Elf: Header>(data: impl ReadRef<'a>) -> Option<Vec<Self>> {
        let header = Elf::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let all = header.program_headers(endian, data).ok()?.iter();
        let loaded = all.filter(|segment| segment.p_type(endian) == object::elf::PT_LOAD);
        let segments = loaded.map(|segment| {
            let (offset, len) = segment.file_range(endian);
            let (address, alignment) =
                (segment.p_vaddr(endian).into(), segment.p_align(endian).into());
            let is_code = segment.p_flags(endian) & object::elf::PF_X != 0;
            Self { address, offset, len, alignment, is_code }
        });
        Some(segments.collect())
    }

    /// An address in a process that has the file's code at `mapping`, less the same as symbols have it.
    pub fn load_bias(segments: &[Self], mapping: &Mapping) -> Option<u64> {
        let mapped_end = mapping.offset_of(mapping.span.end);
        // A mapping is rounded out to pages, so it may overlap a segment of data too.
        let segment = segments.iter().find(|it| {
            it.is_code
                && it.offset < mapped_end
                && mapping.offset < it.offset.saturating_add(it.len)
        })?;
        Some(segment.offset.wrapping_sub(segment.address).wrapping_sub(mapping.offset_of(0)))
    }

    pub fn function_start(&self, address: u64) -> Option<FunctionStart> {
        let segment_address = self.address - self.address % self.alignment.max(1);
        Some(FunctionStart { offset: self.offset_of(address)?, address, segment_address })
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let distance = address.checked_sub(self.address).filter(|distance| *distance < self.len)?;
        self.offset.checked_add(distance)
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let distance = offset.checked_sub(self.offset).filter(|distance| *distance < self.len)?;
        self.address.checked_add(distance)
    }
}
