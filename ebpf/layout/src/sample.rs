//! The stack sampler's rings, one per CPU.

pub const SAMPLES_PER_CPU: u32 = 512;
pub const KERNEL_FRAMES: usize = 12;
pub const USER_FRAMES: usize = 17;

/// Tells a process from what it was before an exec, and from an earlier one with its pid. It is made
/// of what both eBPF and /proc show, so that samples can be matched with mappings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct ProgramId(pub u32);

impl ProgramId {
    /// `inode` is the executable's if addresses are not randomised, and otherwise 0.
    #[inline(always)]
    pub fn new(stack_start: u64, code_end: u64, inode: u64) -> Self {
        let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self((mix(mix(mix(0, stack_start), code_end), inode) >> 32) as u32)
    }
}

/// Where the parts of a [`ProgramId`] are, for `bpf_probe_read_kernel`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ProgramOffsets {
    pub task_flags: u32,
    pub task_memory: u32,
    pub stack_start: u32,
    pub code_end: u32,
    pub executable: u32,
    pub file_inode: u32,
    pub inode_number: u32,
    pub padding: u32,
}

/// Frames are innermost first, and end at the first zero.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StackSample {
    /// Written last, and zero meanwhile.
    pub time: u64,
    pub tid: u32,
    pub pid: u32,
    /// In a CPU's first entry, the number of samples taken there.
    pub taken: u32,
    pub program: ProgramId,
    pub kernel: [u64; KERNEL_FRAMES],
    pub user: [u64; USER_FRAMES],
}
