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
    /// In a run queue.
    pub queued_tasks: u32,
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

/// The first word of a [`StackCopy`].
pub const COPY_TAG: u64 = 1;
pub const MAX_STACK_BYTES: usize = 64 << 10;

/// What a task's user stack is found from.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StackOffsets {
    pub task_kernel_stack: u32,
    pub task_thread_pointer: u32,
    pub task_memory: u32,
    pub memory_stack_start: u32,
    /// The size of `struct pt_regs`, and two of its members.
    pub registers_size: u32,
    pub instruction_pointer: u32,
    pub stack_pointer: u32,
    /// 0 if only frame pointers are followed, and nothing of the task's is copied.
    pub copies_stacks: u32,
}

/// What it takes to unwind a task's stack. The top of that stack follows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct StackCopy {
    pub tag: u64,
    pub time: u64,
    pub cpu: u32,
    pub pid: u32,
    pub program: ProgramId,
    /// The copies before this one that found no room.
    pub lost: u32,
    /// The address of the bytes that follow, and how many of them are filled in. With none, the
    /// registers and the code are not either.
    pub stack_start: u64,
    pub stack_len: u64,
    /// The start of `struct pt_regs`.
    pub registers: [u64; 33],
    /// At the instruction pointer.
    pub code: [u8; 24],
    /// As in a [`StackSample`], but deeper.
    pub kernel: [u64; 48],
    pub user: [u64; 96],
}

/// What the sampler remembers of one CPU.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SamplerState {
    /// The sum of the CPU's delays at the last sample.
    delay_ns: u64,
    wanted_until: u64,
    pub lost: u32,
}

impl SamplerState {
    /// A short delay is explained from the samples up to this long after it.
    pub const NEARBY_NS: u64 = 250_000_000;
    /// Less than this between two samples is everyday scheduling.
    const NOTABLE_NS: u64 = 500_000;

    /// Whether tasks are waiting for the CPU, or have lately.
    #[inline(always)]
    pub fn is_contended(&mut self, now: u64, delay_ns: u64, has_waiting_tasks: bool) -> bool {
        if delay_ns.wrapping_sub(self.delay_ns) >= Self::NOTABLE_NS {
            self.wanted_until = now + Self::NEARBY_NS;
        }
        self.delay_ns = delay_ns;
        has_waiting_tasks || now < self.wanted_until
    }
}
