//! Copies the code and symbols of a running process's file, for the trace decoders.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::Endianness;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::SectionHeader;

use crate::binary::Binary;
use crate::debug_id::{DebugId, LINK_SECTION};
use crate::file::{BoundedReader, Bytes};
use crate::finder::Finder;
use crate::go::GoTable;
use crate::mini_debug_info;
use crate::pacer::Pacer;
use crate::sections::{Header, Sections};
use crate::table::Symbols;
use crate::versioned_file::VersionedFile;

const BYTES_PER_READ: usize = 256 << 10;

#[derive(Default)]
struct Plan {
    /// Data and debugging information, which are most of a large file.
    skipped: Vec<Range<u64>>,
    /// What the table of its symbols will take.
    table_bytes: u64,
}

impl Plan {
    fn new<Elf: Header>(file: &File) -> Option<Self> {
        let reader = BoundedReader::new(file);
        let sections = Sections::<Elf, _>::parse(&reader)?;
        let (endian, mut plan) = (sections.endian, Self::default());
        let is_stripped_go =
            !DebugId::new(&sections).has_symbols && sections.named(".go.buildinfo").is_some();
        let has_names = |name: &[u8]| {
            name.starts_with(b".eh_frame")
                || [LINK_SECTION, mini_debug_info::SECTION].iter().any(|it| it.as_bytes() == name)
                || is_stripped_go && GoTable::needs_section(name)
        };
        for section in sections.table.iter() {
            let Some(offsets) = sections.offsets(section) else { continue };
            let name = sections.table.section_name(endian, section).unwrap_or_default();
            let is_code = section.sh_flags(endian).into() & u64::from(elf::SHF_EXECINSTR) != 0;
            match section.sh_type(endian) {
                elf::SHT_PROGBITS if !is_code && !has_names(name) => {
                    plan.skipped.push(offsets);
                }
                elf::SHT_SYMTAB | elf::SHT_DYNSYM => {
                    let count = (offsets.end - offsets.start) / size_of::<Elf::Sym>() as u64;
                    let bytes = count.saturating_mul(Symbols::BYTES_PER_SYMBOL);
                    plan.table_bytes = plan.table_bytes.max(bytes);
                }
                _ => {}
            }
        }
        plan.skipped.sort_by_key(|range| range.start);
        Some(plan)
    }

    /// What is left of a file of `len` bytes.
    fn parts(&self, len: u64) -> Vec<Range<u64>> {
        let (mut parts, mut from) = (Vec::new(), 0);
        for range in &self.skipped {
            parts.push(from..range.start.clamp(from, len));
            from = range.end.clamp(from, len);
        }
        parts.push(from..len);
        parts
    }
}

impl Finder {
    /// Copies the code and symbols of `source`, which is known as `path`, and says how many bytes they
    /// take. Fails if that is more than `room`. A mapping would let whoever truncates the file kill
    /// this process.
    pub fn copy(
        &self,
        source: &VersionedFile,
        path: &[u8],
        room: u64,
    ) -> io::Result<(Binary, u64)> {
        let (bytes, mut size) = copy_code_and_symbols(&source.file, room)?;
        let id = DebugId::of_file(&source.file).filter(|id| !id.has_symbols);
        if !source.is_intact() {
            return Err(io::Error::other("it has been overwritten since it ran"));
        }
        let mut binary = Binary::new(bytes);
        if let Some(debug_file) = id.and_then(|id| self.debug_file(&id, path, source.root.as_ref()))
            && let Ok((bytes, more)) = copy_code_and_symbols(&debug_file, room - size)
        {
            binary.debug_file = Box::new(move |_| Some(bytes.clone()));
            size += more;
        }
        Ok((binary, size))
    }
}

fn copy_code_and_symbols(file: &File, room: u64) -> io::Result<(Bytes, u64)> {
    let len = file.metadata()?.len();
    let plan = Plan::new::<FileHeader64<Endianness>>(file)
        .or_else(|| Plan::new::<FileHeader32<Endianness>>(file))
        .unwrap_or_default();
    let parts = plan.parts(len);
    let size: u64 = parts.iter().map(|part| part.end - part.start).sum();
    let size = size.saturating_add(plan.table_bytes);
    if size > room {
        let (size, room) = (size.div_ceil(1 << 20), room >> 20);
        let reason =
            format!("its code and symbols need {size} MiB of memory, and {room} MiB are left");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, reason));
    }
    // Pages that are never written take no memory.
    let mut bytes = memmap2::MmapOptions::new().len(len as usize).no_reserve_swap().map_anon()?;
    let mut pacer = Pacer::new();
    for part in parts {
        let chunks = bytes[part.start as usize..part.end as usize].chunks_mut(BYTES_PER_READ);
        for (offset, chunk) in part.step_by(BYTES_PER_READ).zip(chunks) {
            pacer.pause_if_due();
            file.read_exact_at(chunk, offset)?;
        }
    }
    Ok((std::sync::Arc::new(bytes), size))
}
