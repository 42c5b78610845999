//! Opens files that other users control.

use std::cell::Cell;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use object::read::{ReadCache, ReadRef};

use crate::error::{Error, printable};

pub(crate) type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Opens `path` if it is a regular file. Opening anything else might block, or set a device going.
pub fn open_regular(path: &Path) -> Option<File> {
    let place = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    if !place.metadata().ok()?.is_file() {
        return None;
    }
    File::open(format!("/proc/self/fd/{}", place.as_raw_fd())).ok()
}

/// The contents of a regular file.
pub(crate) fn map(path: &Path) -> Result<Bytes, Error> {
    let map = || {
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        map_file(&File::open(path)?)
    };
    match map() {
        Ok(bytes) => Ok(bytes),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(Error::NotFound(printable(path)))
        }
        Err(error) => Err(Error::Unreadable(printable(path), error)),
    }
}

pub(crate) fn map_file(file: &File) -> io::Result<Bytes> {
    #[expect(unsafe_code)]
    // SAFETY: the map is private and only read. Programs and libraries are replaced by renaming,
    // which leaves it as it is; the dynamic linker relies on the same.
    let map = unsafe { Mmap::map(file) }?;
    Ok(Arc::new(map))
}

/// Reads parts of a file for `object`, in bounded memory whatever sizes its headers claim.
pub(crate) struct BoundedReader<'a> {
    cache: ReadCache<&'a File>,
    left: Cell<u64>,
}

impl<'a> BoundedReader<'a> {
    pub const MAX_BYTES: u64 = 4 << 20;
    /// Roughly what the cache takes for each read, beside its bytes.
    const OVERHEAD: u64 = 96;

    pub fn new(file: &'a File) -> Self {
        Self { cache: ReadCache::new(file), left: Cell::new(Self::MAX_BYTES) }
    }

    fn charge(&self, bytes: u64) -> Result<(), ()> {
        let left = self.left.get().checked_sub(bytes.saturating_add(Self::OVERHEAD));
        self.left.set(left.ok_or(())?);
        Ok(())
    }
}

impl<'a> ReadRef<'a> for &'a BoundedReader<'_> {
    fn len(self) -> Result<u64, ()> {
        self.cache.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.charge(size)?;
        self.cache.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.charge(0)?;
        let text = self.cache.read_bytes_at_until(range, delimiter)?;
        self.left.set(self.left.get().saturating_sub(text.len() as u64));
        Ok(text)
    }
}
