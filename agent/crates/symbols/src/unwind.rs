//! Function boundaries from `.eh_frame_hdr`, which survives stripping.

use std::ops::Range;

use object::{File, Object, ObjectSection};

use crate::binary::Bytes;

/// Version 1, then the encodings that every linker uses: a 4-byte pointer and count, and a table
/// of 4-byte pairs relative to the section.
const HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const TABLE_OFFSET: usize = 12;

pub struct UnwindIndex {
    bytes: Bytes,
    address: u64,
    table: Range<usize>,
    frames_address: u64,
    frames: Range<usize>,
}

impl UnwindIndex {
    pub fn new(file: &File, bytes: &Bytes) -> Option<Self> {
        let locate = |name| {
            let section = file.section_by_name(name)?;
            let (start, len) = (section.file_range()?.0 as usize, section.data().ok()?.len());
            Some((section.address(), start..start + len))
        };
        let ((address, index), (frames_address, frames)) =
            (locate(".eh_frame_hdr")?, locate(".eh_frame")?);
        let is_usual = (**bytes).as_ref().get(index.clone())?.starts_with(&HEADER);
        let table = index.start + TABLE_OFFSET..index.end;
        (is_usual && file.is_little_endian()).then(|| Self {
            bytes: bytes.clone(),
            address,
            table,
            frames_address,
            frames,
        })
    }

    /// The start and end of the function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<(u64, u64)> {
        let bytes = (*self.bytes).as_ref();
        let relative =
            |base: u64, word: [u8; 4]| base.wrapping_add_signed(i32::from_le_bytes(word).into());
        let (pairs, _) = bytes.get(self.table.clone())?.as_chunks::<4>().0.as_chunks::<2>();
        let after = pairs.partition_point(|[start, _]| relative(self.address, *start) <= address);
        let [start, record] =
            pairs.get(after.checked_sub(1)?)?.map(|word| relative(self.address, word));
        let offset = usize::try_from(record.checked_sub(self.frames_address)?).ok()?;
        let (words, _) = bytes.get(self.frames.clone())?.get(offset..)?.as_chunks::<4>();
        let [_length, _common, own_start, len] = *words.first_chunk()?;
        // A record in another encoding would not repeat the start here.
        let is_usual = relative(record.wrapping_add(8), own_start) == start;
        let end = start.checked_add(u32::from_le_bytes(len).into())?;
        (is_usual && (start..end).contains(&address)).then_some((start, end))
    }
}
