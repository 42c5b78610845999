//! Function boundaries from `.eh_frame`, which survives stripping.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrameHdr, RunTimeEndian, UnwindSection};
use object::Endian;
use object::read::ReadRef;

use crate::file::Bytes;
use crate::sections::{Header, Sections};

pub(crate) struct EhFrame {
    index: Part,
    frames: Part,
    bases: BaseAddresses,
    endian: RunTimeEndian,
    address_size: u8,
}

/// Some of `bytes`.
pub(crate) struct Part {
    pub bytes: Bytes,
    pub range: Range<usize>,
}

impl Part {
    fn get(&self) -> Option<&[u8]> {
        (*self.bytes).as_ref().get(self.range.clone())
    }
}

impl EhFrame {
    /// `read` gives a range of the file.
    pub fn new<'a, Elf: Header>(
        sections: &Sections<'a, Elf, impl ReadRef<'a>>,
        read: impl Fn(Range<u64>) -> Option<Part>,
    ) -> Option<Self> {
        let (index, frames) = (sections.named(".eh_frame_hdr")?, sections.named(".eh_frame")?);
        let is_little = sections.endian.is_little_endian();
        Some(Self {
            frames: read(sections.offsets(frames)?)?,
            index: read(sections.offsets(index)?)?,
            bases: BaseAddresses::default()
                .set_eh_frame_hdr(sections.addresses(index).start)
                .set_eh_frame(sections.addresses(frames).start),
            endian: if is_little { RunTimeEndian::Little } else { RunTimeEndian::Big },
            address_size: if sections.header.is_type_64() { 8 } else { 4 },
        })
    }

    /// The addresses of the function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let index = EhFrameHdr::new(self.index.get()?, self.endian);
        let index = index.parse(&self.bases, self.address_size).ok()?;
        let mut frames = gimli::EhFrame::new(self.frames.get()?, self.endian);
        frames.set_address_size(self.address_size);
        // gimli's own `fde_for_address` does this subtraction unchecked.
        let record = index.table()?.lookup(address, &self.bases).ok()?.direct().ok()?;
        let offset = record.checked_sub(index.eh_frame_ptr().direct().ok()?)?;
        let offset = gimli::EhFrameOffset(usize::try_from(offset).ok()?);
        let entry = frames.fde_from_offset(&self.bases, offset, gimli::EhFrame::cie_from_offset);
        let entry = entry.ok().filter(|entry| entry.contains(address))?;
        Some(entry.initial_address()..entry.end_address())
    }
}
