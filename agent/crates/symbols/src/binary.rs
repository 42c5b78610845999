//! A file of code: ELF, or bare bytes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;
use object::{Object, ObjectSegment};

use crate::{Error, Symbols, elf, hex, printable};

pub(crate) type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A part of the file that is loaded.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub address: u64,
    pub offset: u64,
    pub len: u64,
}

impl Segment {
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let distance = address.checked_sub(self.address).filter(|distance| *distance < self.len)?;
        self.offset.checked_add(distance)
    }
}

pub struct Binary {
    pub(crate) bytes: Bytes,
    segments: Vec<Segment>,
    build_id: Option<Vec<u8>>,
    /// Where the symbols that were stripped from the file may be.
    pub(crate) debug_files: Vec<PathBuf>,
    symbols: OnceLock<Symbols>,
}

/// The contents of a regular file. Opening anything else might block, or set a device going.
pub(crate) fn map(path: &Path) -> Result<Bytes, Error> {
    let map = || {
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        #[expect(unsafe_code)]
        // SAFETY: the map is private and only read. Programs and libraries are replaced by renaming,
        // which leaves it as it is; the dynamic linker relies on the same.
        unsafe {
            Mmap::map(&File::open(path)?)
        }
    };
    match map() {
        Ok(map) => Ok(Arc::new(map)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(Error::NotFound(printable(path)))
        }
        Err(error) => Err(Error::Unreadable(printable(path), error)),
    }
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self, Error> {
        map(path).map(Self::new)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self::new(Arc::new(bytes))
    }

    pub(crate) fn new(bytes: Bytes) -> Self {
        let file = object::File::parse((*bytes).as_ref()).ok();
        let segments = file.iter().flat_map(|file| file.segments()).map(|segment| {
            let (offset, len) = segment.file_range();
            Segment { address: segment.address(), offset, len }
        });
        let segments: Vec<_> = segments.collect();
        let build_id = file.and_then(|file| Some(file.build_id().ok()??.to_vec()));
        Self { bytes, segments, build_id, debug_files: Vec::new(), symbols: OnceLock::new() }
    }

    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_deref()
    }

    /// Passes if no build id is `wanted`. `path` is for the message.
    pub(crate) fn check(self, wanted: Option<&[u8]>, path: &Path) -> Result<Self, Error> {
        match wanted {
            Some(wanted) if !self.build_id().is_some_and(|id| is_same_build(id, wanted)) => {
                let found = self.build_id().map_or("none".into(), hex);
                Err(Error::WrongBuild { path: printable(path), found, wanted: hex(wanted) })
            }
            _ => Ok(self),
        }
    }

    /// The address, as symbols have it, of an offset in the file.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let distance = offset.checked_sub(segment.offset).filter(|it| *it < segment.len)?;
            segment.address.checked_add(distance)
        })
    }

    /// The offset in the file of an address as symbols have it.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| segment.offset_of(address))
    }

    /// The loaded bytes from `address` to the end of its segment.
    pub fn at_address(&self, address: u64) -> &[u8] {
        let found = self.segments.iter().find_map(|segment| {
            let start = usize::try_from(segment.offset_of(address)?).ok()?;
            let end = usize::try_from(segment.offset.saturating_add(segment.len)).ok()?;
            self.bytes().get(start..end.min(self.bytes().len()))
        });
        found.unwrap_or_default()
    }

    /// Read on first use.
    pub fn symbols(&self) -> &Symbols {
        self.symbols.get_or_init(|| {
            let open = |path: &PathBuf| Self::open(path).ok()?.check(self.build_id(), path).ok();
            elf::symbols(&self.bytes, || self.debug_files.iter().find_map(open).map(|it| it.bytes))
        })
    }
}

/// perf keeps 20 bytes of a build id, and used to fill shorter ones with zeros.
pub(crate) fn is_same_build(found: &[u8], recorded: &[u8]) -> bool {
    let padded =
        |id: &[u8]| -> [u8; 20] { std::array::from_fn(|at| id.get(at).copied().unwrap_or(0)) };
    padded(found) == padded(recorded)
}
