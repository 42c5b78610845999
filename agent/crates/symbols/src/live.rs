//! The files of running processes, which may be in containers, deleted, or changed at any moment.

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use object::Endianness;
use object::elf::{
    ELF_NOTE_GNU, FileHeader32, FileHeader64, NT_GNU_BUILD_ID, SHF_EXECINSTR, SHT_PROGBITS,
};
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::{Binary, Finder};

/// The most that is copied of one file.
const MOST_BYTES: u64 = 1 << 30;

/// Opens `path` if it is a regular file. Opening anything else might block, or set a device going.
pub fn open_regular(path: &Path) -> Option<File> {
    let place = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    place.metadata().ok().filter(|found| found.is_file())?;
    File::open(format!("/proc/self/fd/{}", place.as_raw_fd())).ok()
}

/// The file that `pid` has mapped at `span` from `path`, or else the one that it now has there.
pub fn open_mapped(pid: u32, span: Range<u64>, path: &[u8]) -> Option<File> {
    let mapped = format!("/proc/{pid}/map_files/{:x}-{:x}", span.start, span.end);
    let by_name = [format!("/proc/{pid}/root").as_bytes(), path].concat();
    let is_file = path.starts_with(b"/") && !path.starts_with(b"//");
    is_file.then(|| {
        open_regular(mapped.as_ref()).or_else(|| open_regular(OsStr::from_bytes(&by_name).as_ref()))
    })?
}

/// Looks where the kernel does: in the notes of the first page.
pub fn build_id_of(file: &File) -> Option<Vec<u8>> {
    fn find<Elf: FileHeader>(page: &[u8]) -> Option<Vec<u8>> {
        let header = Elf::parse(page).ok()?;
        let endian = header.endian().ok()?;
        let segments = header.program_headers(endian, page).ok()?.iter();
        let mut notes = segments
            .filter_map(|it| it.notes(endian, page).ok()?)
            .flat_map(|it| it.map_while(Result::ok));
        let id =
            notes.find(|it| it.name() == ELF_NOTE_GNU && it.n_type(endian) == NT_GNU_BUILD_ID)?;
        Some(id.desc().to_vec()).filter(|id| id.len() <= 20)
    }
    let mut page = [0; 4096];
    file.read_at(&mut page, 0).ok()?;
    find::<FileHeader64<Endianness>>(&page).or_else(|| find::<FileHeader32<Endianness>>(&page))
}

/// Data and debugging information, which are most of a large file.
fn unneeded<Elf: FileHeader>(file: &File, needs_code: bool) -> Option<Vec<Range<u64>>> {
    let data = &ReadCache::new(file);
    let header = Elf::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let sections = header.sections(endian, data).ok()?;
    let is_needed = |section: &Elf::SectionHeader| {
        let name = sections.section_name(endian, section).unwrap_or_default();
        let is_code = section.sh_flags(endian).into() & u64::from(SHF_EXECINSTR) != 0;
        // Stubs are named from their code.
        let is_stubs = name.starts_with(b".plt") || name == b".iplt";
        section.sh_type(endian) != SHT_PROGBITS
            || is_code && (needs_code || is_stubs)
            || name.starts_with(b".eh_frame")
    };
    let ranges = sections.iter().filter(|it| !is_needed(it)).filter_map(|it| it.file_range(endian));
    Some(ranges.map(|(start, len)| start..start.saturating_add(len)).collect())
}

impl Finder {
    /// Copies the code and symbols of `file`, which is known as `path`, and says how many bytes that
    /// took. A mapping would let whoever truncates the file kill this process.
    pub fn copy(&self, file: &File, path: &[u8]) -> io::Result<(Binary, u64)> {
        self.copy_parts(file, path, true, MOST_BYTES)
    }

    /// The same without the bulk of the code. Fails with `FileTooLarge` if it takes more than `room`.
    pub fn copy_symbols(&self, file: &File, path: &[u8], room: u64) -> io::Result<(Binary, u64)> {
        self.copy_parts(file, path, false, room)
    }

    fn copy_parts(
        &self,
        file: &File,
        path: &[u8],
        needs_code: bool,
        room: u64,
    ) -> io::Result<(Binary, u64)> {
        let len = file.metadata()?.len();
        let skipped = unneeded::<FileHeader64<Endianness>>(file, needs_code);
        let mut skipped = skipped
            .or_else(|| unneeded::<FileHeader32<Endianness>>(file, needs_code))
            .unwrap_or_default();
        skipped.sort_by_key(|range| range.start);
        let (mut parts, mut from) = (Vec::new(), 0);
        for range in skipped.into_iter().chain(std::iter::once(len..len)) {
            parts.push(from..range.start.clamp(from, len));
            from = range.end.clamp(from, len);
        }
        let size = parts.iter().map(|part| part.end - part.start).sum();
        if size > room {
            let reason = format!("it has more than {} MiB of code and symbols", room >> 20);
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, reason));
        }
        // Pages that are never written take no memory.
        let mut bytes =
            memmap2::MmapOptions::new().len(len as usize).no_reserve_swap().map_anon()?;
        for part in parts {
            file.read_exact_at(&mut bytes[part.start as usize..part.end as usize], part.start)?;
        }
        let mut binary = Binary::new(std::sync::Arc::new(bytes));
        binary.debug_files = self.debug_files(OsStr::from_bytes(path).as_ref(), binary.build_id());
        Ok((binary, size))
    }
}
