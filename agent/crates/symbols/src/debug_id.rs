//! What a stripped file says about its debug file: where that may be, and how to know it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use object::elf::{FileHeader32, FileHeader64, SHT_SYMTAB};
use object::read::ReadRef;
use object::read::elf::SectionHeader;
use object::{Endian, Endianness};

use crate::build_id::{cache_entries, is_same_build};
use crate::file::BoundedReader;
use crate::pacer::Pacer;
use crate::sections::{Header, Sections};

pub(crate) const LINK_SECTION: &str = ".gnu_debuglink";
const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// Without a build id, all of a debug file has to be read to check it.
const MAX_CHECKSUMMED_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(crate) struct DebugId {
    pub build_id: Option<Vec<u8>>,
    /// Its name and its CRC-32.
    link: Option<(PathBuf, u32)>,
    /// The file needs none.
    pub has_symbols: bool,
}

impl DebugId {
    pub fn of_build(build_id: Vec<u8>) -> Self {
        Self { build_id: Some(build_id), ..Self::default() }
    }

    pub fn of_file(file: &File) -> Option<Self> {
        let reader = BoundedReader::new(file);
        let wide = Sections::<FileHeader64<Endianness>, _>::parse(&reader).map(|it| Self::new(&it));
        wide.or_else(|| Some(Self::new(&Sections::<FileHeader32<Endianness>, _>::parse(&reader)?)))
    }

    pub fn new<'a, Elf: Header>(sections: &Sections<'a, Elf, impl ReadRef<'a>>) -> Self {
        let link = || {
            let data = sections.named(LINK_SECTION)?.data(sections.endian, sections.data).ok()?;
            let name = Path::new(OsStr::from_bytes(runlag_text::until_nul(data))).file_name()?;
            Some((name.into(), sections.endian.read_u32(*data.last_chunk()?)))
        };
        let has_symbols = sections.table.iter().any(|it| it.sh_type(sections.endian) == SHT_SYMTAB);
        Self { build_id: sections.build_id(), link: link(), has_symbols }
    }

    pub fn is_satisfied_by(&self, file: &File) -> bool {
        let Some(found) = Self::of_file(file).filter(|found| found.has_symbols) else {
            return false;
        };
        match (&self.build_id, &self.link) {
            (Some(wanted), _) => found.build_id.is_some_and(|id| is_same_build(&id, wanted)),
            (None, Some((_, wanted))) => checksum(file) == Some(*wanted),
            (None, None) => false,
        }
    }

    /// Where gdb would look, for the file at `path`.
    pub fn places(&self, path: &Path) -> Vec<PathBuf> {
        let (mut places, debug) = (Vec::new(), Path::new(DEBUG_FOLDER));
        for entry in self.build_id.iter().flat_map(|id| cache_entries(id)) {
            places.push(debug.join(entry).with_extension("debug"));
        }
        if let Some(folder) = path.parent().filter(|_| path.is_absolute()) {
            if let Some((name, _)) = &self.link {
                let mirror = debug.join(folder.strip_prefix("/").unwrap_or(folder));
                places.extend([folder, &folder.join(".debug"), &mirror].map(|it| it.join(name)));
            }
            places.push(path.with_added_extension("debug"));
        }
        places
    }
}

fn checksum(file: &File) -> Option<u32> {
    let len = file.metadata().ok().map(|it| it.len()).filter(|it| *it <= MAX_CHECKSUMMED_BYTES)?;
    let (mut sum, mut pacer) = (crc32fast::Hasher::new(), Pacer::new());
    let mut buffer = vec![0; 64 << 10];
    for start in (0..len).step_by(buffer.len()) {
        pacer.pause_if_due();
        let count = buffer.len().min((len - start) as usize);
        file.read_exact_at(&mut buffer[..count], start).ok()?;
        sum.update(&buffer[..count]);
    }
    Some(sum.finalize())
}
