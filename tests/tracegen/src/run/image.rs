//! The executable mappings that the kernel would have reported.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

/// Workloads give their signal handlers names that start so. QEMU does not say when it delivers
/// a signal; arriving at such a function does.
const HANDLER_PREFIX: &str = "on_signal";
const PAGE: u64 = 4096;

#[derive(Clone, Debug)]
pub struct Mapping {
    pub path: PathBuf,
    pub start: u64,
    pub len: u64,
    pub offset: u64,
    pub build_id: Vec<u8>,
    /// The functions that its full symbol table has, if it has one.
    pub functions: Vec<(String, Range<u64>)>,
}

impl Mapping {
    /// The mapping of the segment of `path` that puts `offset` at `address`.
    pub fn around(path: &Path, offset: u64, address: u64) -> Result<Self> {
        let bytes =
            fs::read(path).with_context(|| format!("code at {address:#x} from {path:?}"))?;
        let elf = object::File::parse(&*bytes)?;
        let (segment, (first, size)) = elf
            .segments()
            .map(|segment| (segment.address(), segment.file_range()))
            .find(|(_, (first, size))| (*first..first + size).contains(&offset))
            .with_context(|| format!("no segment of {path:?} holds offset {offset:#x}"))?;
        let bias = address - (offset - first) - segment;
        let thumb_bit = u64::from(elf.architecture() == object::Architecture::Arm);
        let functions = elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
        let functions = functions.filter_map(|symbol| {
            let start = bias + (symbol.address() & !thumb_bit);
            Some((symbol.name().ok()?.to_owned(), start..start + symbol.size()))
        });
        Ok(Self {
            path: path.to_owned(),
            start: bias + segment - first % PAGE,
            len: (first % PAGE + size).next_multiple_of(PAGE),
            offset: first - first % PAGE,
            build_id: elf.build_id()?.unwrap_or_default().to_vec(),
            functions: functions.collect(),
        })
    }

    pub fn has_handler_at(&self, address: u64) -> bool {
        self.functions
            .iter()
            .any(|(name, code)| code.start == address && name.starts_with(HANDLER_PREFIX))
    }

    pub fn puts(&self, path: &Path, offset: u64, address: u64) -> bool {
        (self.start..self.start + self.len).contains(&address)
            && address - self.start + self.offset == offset
            && self.path == path
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.start + other.len && other.start < self.start + self.len
    }
}
