//! Reads a few bytes at a time, from a file or from memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::{Endian, Endianness};

use crate::file::Bytes;

pub(crate) trait ReadAt: Send + Sync {
    /// Fails unless all of `buffer` can be filled.
    fn fill(&self, buffer: &mut [u8], offset: u64) -> Option<()>;
}

impl ReadAt for File {
    fn fill(&self, buffer: &mut [u8], offset: u64) -> Option<()> {
        self.read_exact_at(buffer, offset).ok()
    }
}

impl ReadAt for Bytes {
    fn fill(&self, buffer: &mut [u8], offset: u64) -> Option<()> {
        let rest = (**self).as_ref().get(usize::try_from(offset).ok()?..)?;
        buffer.copy_from_slice(rest.get(..buffer.len())?);
        Some(())
    }
}

impl dyn ReadAt + '_ {
    pub fn array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes, offset).map(|()| bytes)
    }

    /// An unsigned number of 4 or 8 bytes.
    pub fn number(&self, offset: u64, size: u64, endian: Endianness) -> Option<u64> {
        Some(match size {
            4 => endian.read_u32(self.array(offset)?).into(),
            _ => endian.read_u64(self.array(offset)?),
        })
    }
}

/// The last of `count` sorted keys that is at most `wanted`.
pub(crate) fn last_at_most(
    count: u64,
    wanted: u64,
    key: impl Fn(u64) -> Option<u64>,
) -> Option<u64> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low + (high - low) / 2;
        if key(middle)? <= wanted {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low.checked_sub(1)
}
