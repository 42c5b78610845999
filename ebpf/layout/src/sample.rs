//! The stack sampler's rings, one per CPU.

pub const SAMPLES_PER_CPU: u32 = 512;
pub const KERNEL_FRAMES: usize = 12;
pub const USER_FRAMES: usize = 17;

/// Frames are innermost first, and end at the first zero.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StackSample {
    /// Written last, and zero meanwhile.
    pub time: u64,
    pub tid: u32,
    pub pid: u32,
    /// In a CPU's first entry, the number of samples taken there.
    pub taken: u64,
    pub kernel: [u64; KERNEL_FRAMES],
    pub user: [u64; USER_FRAMES],
}
