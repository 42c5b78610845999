//! A file of code: ELF, or bare bytes.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use object::elf::{FileHeader32, FileHeader64};
use object::{Endianness, Object};

use crate::build_id::{hex, is_same_build};
use crate::debug_id::DebugId;
use crate::elf;
use crate::error::{Error, printable};
use crate::file::{Bytes, map};
use crate::frame::Naming;
use crate::sections::Segment;
use crate::table::Symbols;

type DebugFileSearch = Box<dyn Fn(&DebugId) -> Option<Bytes> + Send + Sync>;

pub struct Binary {
    pub(crate) bytes: Bytes,
    pub(crate) segments: Vec<Segment>,
    build_id: Option<Vec<u8>>,
    /// Gives the symbols that were stripped from the file.
    pub(crate) debug_file: DebugFileSearch,
    symbols: OnceLock<Symbols>,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self, Error> {
        map(path).map(Self::new)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self::new(Arc::new(bytes))
    }

    pub(crate) fn new(bytes: Bytes) -> Self {
        let data = (*bytes).as_ref();
        let segments = Segment::all::<FileHeader64<Endianness>>(data)
            .or_else(|| Segment::all::<FileHeader32<Endianness>>(data))
            .unwrap_or_default();
        let file = object::File::parse(data).ok();
        let build_id = file.and_then(|file| Some(file.build_id().ok()??.to_vec()));
        Self { bytes, segments, build_id, debug_file: Box::new(|_| None), symbols: OnceLock::new() }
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
        self.segments.iter().find_map(|segment| segment.address_of(offset))
    }

    /// The name of the function at an offset in the file.
    pub fn name_at_offset(&self, offset: u64) -> Option<String> {
        self.symbols().at(self.address_of(offset)?)?.name()
    }

    pub(crate) fn naming_at(&self, offset: u64) -> Option<Naming> {
        let symbol = self.symbols().at(self.address_of(offset)?)?;
        let function = self.segments.iter().find_map(|it| it.function_start(symbol.start));
        Some(Naming { name: symbol.name().map(Arc::from), function })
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
        self.symbols.get_or_init(|| elf::symbols(&self.bytes, &self.debug_file))
    }
}
