//! What a real program executed under QEMU's user mode.

mod arm32;
mod code;
mod image;
mod log;
mod qemu;

pub use code::{Arch, Block, Exit};
pub use image::Mapping;
pub use qemu::Program;

/// Index into [`Run::blocks`].
pub type BlockId = u32;

pub struct Run {
    pub arch: Arch,
    pub blocks: Vec<Block>,
    pub mappings: Vec<Mapping>,
    /// The first is the main thread of the first process.
    pub threads: Vec<Thread>,
    /// What the program wrote to its standard output.
    pub output: Vec<u8>,
}

pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    pub legs: Vec<Leg>,
}

/// The blocks that a thread ran before the program next entered the kernel.
pub struct Leg {
    pub blocks: Vec<BlockId>,
    pub end: LegEnd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LegEnd {
    Syscall,
    /// A system call that starts the thread of this index.
    Spawn(usize),
    Exec,
    /// A signal arrived, or the log ended, before the instruction at this address.
    Interrupted(u64),
}
