//! What the programs of `runlag catch` are told, and what they report.

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CallConfig {
    pub limit_ns: u64,
    /// Where the stack pointer is in the saved registers.
    pub stack_pointer_offset: u64,
    /// How far a return moves the stack pointer.
    pub return_bytes: u64,
}

/// A moment, and a thread's running totals of its time off a CPU.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Clocks {
    pub time: u64,
    pub waiting: u64,
    pub asleep: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Running {
    pub tid: u32,
    pub pid: u32,
    pub cpu: u64,
    pub comm: [u8; 16],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SlowCall {
    pub start: Clocks,
    pub end: Clocks,
    pub thread: Running,
}

/// A sleep within a call. Stacks are innermost first, and end at a zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sleep {
    pub tid: u64,
    /// When the thread's outermost open call began. No earlier sleep can matter any more.
    pub call_start: u64,
    pub start: u64,
    pub end: u64,
    pub waker: Running,
    pub kernel: [u64; 24],
    pub user: [u64; 16],
    pub waker_kernel: [u64; 32],
    pub waker_user: [u64; 6],
}
