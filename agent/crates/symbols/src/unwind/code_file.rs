//! Where an ELF file describes its frames.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use object::Endianness;
use object::elf::{self, FileHeader64};
use object::read::ReadRef;
use object::read::elf::{FileHeader, ProgramHeader};

use super::cfi::Index;
use super::pages::{Pages, Reader};
use super::rule::Rule;
use super::snapshot::Arch;
use super::{arm64, go, stubs};
use crate::binary::Binary;
use crate::file::{BoundedReader, Bytes};
use crate::go::GoTable;
use crate::read_at::ReadAt;
use crate::sections::{Sections, Segment};
use crate::versioned_file::VersionedFile;

type Elf = FileHeader64<Endianness>;

/// The dynamic linker's entry point has no `.eh_frame`, and makes its calls within this many bytes.
const ENTRY_BYTES: u64 = 80;
const MAX_SEGMENTS: usize = 64;

/// Making one reads only the file's headers.
pub struct CodeFile {
    /// No other has had it.
    pub(super) id: u64,
    source: Source,
    /// `None` unless it is an ELF file for x86-64 or arm64.
    layout: Option<Layout>,
}

enum Source {
    File(Arc<VersionedFile>),
    Memory(Bytes),
}

struct Layout {
    arch: Arch,
    entry: u64,
    segments: Vec<Segment>,
    index: Option<Index>,
    go: Option<GoTable>,
    /// The addresses of the stubs that lead to other files.
    plt: Option<Range<u64>>,
    is_vdso: bool,
}

impl CodeFile {
    pub fn open(file: Arc<VersionedFile>) -> Self {
        let layout = Layout::read(&BoundedReader::new(&file.file), &file.file);
        Self::new(Source::File(file), layout)
    }

    pub fn of_binary(binary: &Binary) -> Self {
        Self::new(Source::Memory(binary.bytes.clone()), Layout::read(binary.bytes(), &binary.bytes))
    }

    fn new(source: Source, layout: Option<Layout>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), source, layout }
    }

    /// Less than `len` at the end of the file, and nothing if it cannot be read.
    pub(super) fn read(&self, offset: u64, len: usize) -> Vec<u8> {
        match &self.source {
            Source::File(file) => {
                let mut bytes = vec![0; len];
                let read = file.file.read_at(&mut bytes, offset).unwrap_or(0);
                bytes.truncate(read);
                bytes
            }
            Source::Memory(bytes) => {
                let rest = (**bytes).as_ref().get(offset as usize..).unwrap_or_default();
                rest[..len.min(rest.len())].to_vec()
            }
        }
    }

    pub(super) fn offset_of(&self, address: u64) -> Option<u64> {
        self.layout.as_ref()?.segments.iter().find_map(|segment| segment.offset_of(address))
    }

    pub(super) fn rule_at(
        &self,
        offset: u64,
        pages: &Pages,
        context: &mut gimli::UnwindContext<usize>,
    ) -> Option<Rule> {
        let Layout { arch, entry, segments, index, go, plt, is_vdso } = self.layout.as_ref()?;
        let address = segments.iter().find_map(|segment| segment.address_of(offset))?;
        let reader = &Reader { file: self, pages };
        let described = index.as_ref().and_then(|it| it.rule_at(*arch, address, reader, context));
        if let Some(rule) = described.or_else(|| go::rule_at(go.as_ref()?, *arch, address, reader))
        {
            return Some(rule);
        }
        if stubs::is_signal_return(*arch, offset, reader) {
            Some(Rule::SignalReturn)
        } else if plt.as_ref().is_some_and(|plt| plt.contains(&address)) {
            stubs::in_plt(*arch, offset, reader)
        } else if *is_vdso && *arch == Arch::Arm64 {
            arm64::rule_from_epilogue(offset, |offset| reader.u32(offset))
        } else {
            (*entry != 0 && address.wrapping_sub(*entry) < ENTRY_BYTES).then_some(Rule::Outermost)
        }
    }
}

impl Layout {
    fn read<'a>(data: impl ReadRef<'a>, file: &dyn ReadAt) -> Option<Self> {
        let (header, endian) = (Elf::parse(data).ok()?, Endianness::Little);
        let arch = match header.e_machine(endian) {
            elf::EM_X86_64 => Arch::X86_64,
            elf::EM_AARCH64 => Arch::Arm64,
            _ => return None,
        };
        let sections = Sections::<Elf, _>::parse(data);
        let section = |name| Some(sections.as_ref()?.addresses(sections.as_ref()?.named(name)?));
        let mut programs = header.program_headers(endian, data).ok()?.iter();
        let index = match programs.find(|it| it.p_type(endian) == elf::PT_GNU_EH_FRAME) {
            Some(table) if table.p_filesz(endian) > 0 => Some(Index::Header(table.p_vaddr(endian))),
            _ => section(".eh_frame").map(Index::missing),
        };
        let names = section(".dynstr").filter(|names| names.end < 4096);
        let names = names.and_then(|it| data.read_bytes_at(it.start, it.end - it.start).ok());
        let mut segments = Segment::all::<Elf>(data)?;
        segments.truncate(MAX_SEGMENTS);
        Some(Self {
            arch,
            entry: header.e_entry(endian),
            segments,
            index,
            go: sections.as_ref().and_then(|sections| GoTable::find(sections, file)),
            plt: section(".plt"),
            is_vdso: names.is_some_and(|names| {
                names.split(|&byte| byte == 0).any(|name| name == b"__kernel_rt_sigreturn")
            }),
        })
    }
}
