//! What the sampler needs to walk a CPython thread's frames, and what it sends of them.

/// The first word of a [`PythonStackHeader`].
pub const PYTHON_TAG: u64 = 2;
pub const PYTHON_FRAMES: usize = 128;
pub const PYTHON_PROGRAMS: u32 = 4096;
/// No string's header is smaller, so this much before a string's end can always be read.
pub const PYTHON_TAIL_BYTES: usize = 40;

/// Where things are in one process. All but the first are offsets in CPython's structures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct PythonProgram {
    /// The address of the pointer to the first interpreter.
    pub interpreters: u64,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub thread_next: u32,
    pub thread_id: u32,
    pub thread_frame: u32,
    /// `thread_frame` leads to a structure that has the frame at this offset, unless it is `u32::MAX`.
    pub indirect_frame: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    pub frame_owner: u32,
    pub code_name: u32,
    pub code_file: u32,
    /// Of a string's characters if all are ASCII, and how much further on they are otherwise.
    pub ascii_text: u32,
    pub other_text: u32,
    pub padding: u32,
}

/// A string's header from its length on, which is the same in every version.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PythonString {
    pub len: u64,
    pub hash: u64,
    pub state: u64,
}

impl PythonString {
    pub const OFFSET: u32 = 16;

    /// The bytes of each character.
    #[inline(always)]
    pub fn width(&self) -> u64 {
        self.state >> 2 & 7
    }

    /// Whether the characters follow the header.
    pub fn is_compact(&self) -> bool {
        self.state >> 5 & 1 == 1
    }

    /// How far its end is from its object's start. There is no branch, for the verifier's sake.
    #[inline(always)]
    pub fn end(&self, program: &PythonProgram) -> u64 {
        let is_not_ascii = core::hint::black_box(!self.state >> 6 & 1);
        let text = u64::from(program.ascii_text) + is_not_ascii * u64::from(program.other_text);
        text.wrapping_add(self.len.wrapping_mul(self.width()))
    }
}

/// As it was read. User space checks it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PythonFrame {
    /// The type of what should be its code object.
    pub code_type: u64,
    /// In the lowest byte.
    pub owner: u64,
    pub name: PythonString,
    pub file: PythonString,
    /// The bytes before each string's end.
    pub name_tail: [[u8; PYTHON_TAIL_BYTES]; 2],
    pub file_tail: [u8; PYTHON_TAIL_BYTES],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct PythonStackHeader {
    pub tag: u64,
    /// Those of the sample.
    pub time: u64,
    pub cpu: u32,
    /// How many of those that follow are filled in, innermost first.
    pub frames: u32,
    /// 0 if the last frame is the outermost.
    pub next_frame: u64,
}
