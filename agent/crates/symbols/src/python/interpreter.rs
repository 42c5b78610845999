//! Recognises a CPython interpreter by its file, and knows the layout of each version's structures.
//!
//! The offsets are those of 64-bit builds with the global lock. To add a version, print them with
//! `offsetof` from its headers, and run the live test of Python on it.

use object::Endianness;
use object::elf::{FileHeader64, SHT_DYNSYM};
use object::read::elf::{SectionHeader, Sym};
use runlag_layout::PythonProgram;

use crate::file::BoundedReader;
use crate::mapping::Mapping;
use crate::read_at::ReadAt;
use crate::sections::{Sections, Segment};
use crate::versioned_file::VersionedFile;

const TYPE_BASIC_SIZE: u64 = 32;
const FINAL_RELEASE: u64 = 0xf0;
const DEBUG_OFFSETS_COOKIE: [u8; 8] = *b"xdebugpy";

/// `interpreters` is an offset in `_PyRuntime` here.
const PYTHON_3_10: PythonProgram = PythonProgram {
    interpreters: 32,
    interpreter_next: 0,
    interpreter_threads: 8,
    thread_next: 8,
    thread_id: 176,
    thread_frame: 24,
    indirect_frame: u32::MAX,
    frame_previous: 24,
    frame_code: 32,
    frame_owner: 0,
    code_name: 112,
    code_file: 104,
    ascii_text: 48,
    other_text: 24,
    padding: 0,
};
const PYTHON_3_11: PythonProgram = PythonProgram {
    interpreters: 40,
    interpreter_threads: 16,
    thread_id: 152,
    thread_frame: 56,
    indirect_frame: 8,
    frame_previous: 48,
    code_name: 128,
    code_file: 112,
    ..PYTHON_3_10
};
const PYTHON_3_12: PythonProgram = PythonProgram {
    interpreter_threads: 72,
    thread_id: 136,
    indirect_frame: 0,
    frame_previous: 8,
    frame_code: 0,
    frame_owner: 70,
    ascii_text: 40,
    other_text: 16,
    ..PYTHON_3_11
};

/// From 3.13 on, `_PyRuntime` starts with `_Py_DebugOffsets`, which lists the offsets of that very
/// build. `read` gives a word of it. Its own layout is given by where three of its parts start.
fn listed_layout(
    read: impl Fn(u64) -> Option<u64>,
    [thread, frame, code]: [u64; 3],
) -> Option<PythonProgram> {
    let offset = |at| u32::try_from(read(at)?).ok();
    let is_usual = read(0)?.to_le_bytes() == DEBUG_OFFSETS_COOKIE && read(16)? == 0;
    is_usual.then_some(PythonProgram {
        interpreters: read(40)?,
        interpreter_next: offset(64)?,
        interpreter_threads: offset(72)?,
        thread_next: offset(thread + 16)?,
        thread_frame: offset(thread + 32)?,
        thread_id: offset(thread + 40)?,
        indirect_frame: u32::MAX,
        frame_previous: offset(frame + 8)?,
        frame_code: offset(frame + 16)?,
        frame_owner: offset(frame + 40)?,
        code_file: offset(code + 8)?,
        code_name: offset(code + 24)?,
        ..PYTHON_3_12
    })
}

/// Addresses are as the file's symbols have them, until it is [placed](Self::placed).
#[derive(Clone, Default)]
pub struct PythonInterpreter {
    pub program: PythonProgram,
    pub(super) code_type: u64,
    /// From 3.12 on, some frames only mark where C called Python.
    pub(super) has_entry_frames: bool,
    segments: Vec<Segment>,
}

impl PythonInterpreter {
    /// Whether a mapping's file is worth [reading](Self::read).
    pub fn may_be_in(mapping: &Mapping) -> bool {
        let prefixes = ["python", "libpython3", "platform-python"];
        prefixes.iter().any(|prefix| mapping.file_name().starts_with(prefix.as_bytes()))
    }

    /// `None` unless the file has an interpreter whose layout is known.
    pub fn read(file: &VersionedFile) -> Option<Self> {
        let reader = BoundedReader::new(&file.file);
        let sections = Sections::<FileHeader64<Endianness>, _>::parse(&reader)?;
        let (segments, endian) =
            (Segment::all::<FileHeader64<Endianness>>(&reader)?, sections.endian);
        let symbols = sections.table.symbols(endian, &reader, SHT_DYNSYM).ok()?;
        let names =
            sections.table.section(symbols.string_section()).ok()?.data(endian, &reader).ok()?;
        let address_of = |wanted: &str| {
            let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined(endian));
            let found = defined.find(|symbol| {
                let name = names.get(symbol.st_name(endian) as usize..).unwrap_or_default();
                name.strip_prefix(wanted.as_bytes()).is_some_and(|rest| rest.starts_with(b"\0"))
            });
            Some(found?.st_value(endian))
        };
        let word = |address: u64, offset: u64| {
            let address = address.checked_add(offset)?;
            let offset = segments.iter().find_map(|segment| segment.offset_of(address))?;
            (&file.file as &dyn ReadAt).number(offset, 8, endian)
        };
        let (runtime, code_type) = (address_of("_PyRuntime")?, address_of("PyCode_Type")?);
        let version = match address_of("Py_Version") {
            Some(address) => word(address, 0).filter(|it| it & 0xff == FINAL_RELEASE)? >> 16,
            // The first came with 3.11, and this with 3.10.
            None => address_of("Py_NewRef").map(|_| 0x30a)?,
        };
        let listed = |parts| listed_layout(|at| word(runtime, at), parts);
        let (mut program, code_size) = match version {
            0x30a => (PYTHON_3_10, 176),
            0x30b => (PYTHON_3_11, 184),
            0x30c => (PYTHON_3_12, 192),
            0x30d => (listed([152, 224, 272])?, 200),
            0x30e => (listed([176, 248, 312])?, 208),
            _ => return None,
        };
        program.interpreters = program.interpreters.checked_add(runtime)?;
        // A build with other objects, such as one without the global lock, fails this.
        let is_as_expected = word(code_type, TYPE_BASIC_SIZE)? == code_size;
        is_as_expected.then_some(Self {
            program,
            code_type,
            has_entry_frames: version >= 0x30c,
            segments,
        })
    }

    /// With the addresses of a process that has the file's code at `mapping`.
    pub fn placed(&self, mapping: &Mapping) -> Option<Self> {
        let bias = Segment::load_bias(&self.segments, mapping)?;
        let mut placed = self.clone();
        placed.program.interpreters = self.program.interpreters.wrapping_add(bias);
        placed.code_type = self.code_type.wrapping_add(bias);
        Some(placed)
    }
}
