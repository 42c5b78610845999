//! Build ids, which tell one build of a file from another.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use object::Endianness;
use object::elf::{ELF_NOTE_GNU, FileHeader32, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};

/// Looks where the kernel does: in the notes of the first page.
pub fn build_id_of(file: &File) -> Option<Vec<u8>> {
    fn find<Elf: FileHeader>(page: &[u8]) -> Option<Vec<u8>> {
        let header = Elf::parse(page).ok()?;
        let endian = header.endian().ok()?;
        let mut segments = header.program_headers(endian, page).ok()?.iter();
        let id = segments.find_map(|segment| in_notes(segment.notes(endian, page).ok()??, endian));
        id.filter(|id| id.len() <= 20)
    }
    let mut page = [0; 4096];
    file.read_at(&mut page, 0).ok()?;
    find::<FileHeader64<Endianness>>(&page).or_else(|| find::<FileHeader32<Endianness>>(&page))
}

pub(crate) fn of_running_kernel() -> Option<Vec<u8>> {
    let (notes, endian) = (fs::read("/sys/kernel/notes").ok()?, Endianness::default());
    in_notes(NoteIterator::<FileHeader64<Endianness>>::new(endian, 4, &notes).ok()?, endian)
}

pub(crate) fn in_notes<Elf: FileHeader>(
    notes: NoteIterator<Elf>,
    endian: Elf::Endian,
) -> Option<Vec<u8>> {
    let mut notes = notes.map_while(Result::ok);
    let id = notes.find(|it| it.name() == ELF_NOTE_GNU && it.n_type(endian) == NT_GNU_BUILD_ID)?;
    Some(id.desc().to_vec())
}

/// perf keeps 20 bytes of a build id, and used to fill shorter ones with zeros.
pub(crate) fn is_same_build(found: &[u8], recorded: &[u8]) -> bool {
    let padded =
        |id: &[u8]| -> [u8; 20] { std::array::from_fn(|at| id.get(at).copied().unwrap_or(0)) };
    padded(found) == padded(recorded)
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn from_hex(text: &str) -> Option<Vec<u8>> {
    let byte = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
    (0..text.len()).step_by(2).map(byte).collect()
}

/// `.build-id/ab/cdef`, and the same without the zeros that an old perf added.
pub(crate) fn cache_entries(id: &[u8]) -> impl Iterator<Item = PathBuf> {
    let short =
        [8, 16].into_iter().filter(|len| id.len() > *len && id[*len..].iter().all(|it| *it == 0));
    [id.len()].into_iter().chain(short).filter_map(|len| {
        let (first, rest) = id[..len].split_first()?;
        Some(format!(".build-id/{first:02x}/{}", hex(rest)).into())
    })
}
