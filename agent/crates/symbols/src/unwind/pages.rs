//! Reads small parts of files through one cache. Files are never mapped, as their owners could
//! truncate them.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use lru::LruCache;

use super::code_file::CodeFile;
use crate::read_at::ReadAt;

const PAGE_BYTES: u64 = 4096;
const MAX_PAGES: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// By the file's id and the page's number.
pub(super) struct Pages(Mutex<LruCache<(u64, u64), Vec<u8>>>);

impl Default for Pages {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_PAGES)))
    }
}

pub(super) struct Reader<'a> {
    pub file: &'a CodeFile,
    pub pages: &'a Pages,
}

impl ReadAt for Reader<'_> {
    fn fill(&self, mut buffer: &mut [u8], mut offset: u64) -> Option<()> {
        let mut pages = self.pages.0.lock().ok()?;
        while !buffer.is_empty() {
            let number = offset / PAGE_BYTES;
            let read = || self.file.read(number * PAGE_BYTES, PAGE_BYTES as usize);
            let page = pages.get_or_insert((self.file.id, number), read);
            let rest = page.get((offset % PAGE_BYTES) as usize..).filter(|it| !it.is_empty())?;
            let part = buffer.split_off_mut(..rest.len().min(buffer.len()))?;
            part.copy_from_slice(&rest[..part.len()]);
            offset = offset.checked_add(part.len() as u64)?;
        }
        Some(())
    }
}

impl Reader<'_> {
    pub fn array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        <dyn ReadAt>::array(self, offset)
    }

    pub fn u32(&self, offset: u64) -> Option<u32> {
        self.array(offset).map(u32::from_le_bytes)
    }
}
