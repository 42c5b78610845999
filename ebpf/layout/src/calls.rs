//! What the programs of `runlag catch` are told, and what they report.

/// Registers are given by their byte offset in `struct pt_regs`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CallConfig {
    pub instruction_pointer: u64,
    pub stack_pointer: u64,
    /// [`NO_REGISTER`] where a call pushes its return address.
    pub link_register: u64,
}

pub const NO_REGISTER: u64 = u64::MAX;

/// The slots of the array through which user space steers the programs.
pub mod call_control {
    /// Calls begin to be timed only while this is not 0.
    pub const IS_TIMING: u32 = 0;
    pub const LIMIT_NS: u32 = 1;
    pub const IS_CAUGHT: u32 = 2;
    /// An [`OpenCall::task`](super::OpenCall). The next switch fills the three slots below, and
    /// clears this one.
    pub const READ_REGISTERS: u32 = 3;
    pub const STACK_POINTER: u32 = 4;
    pub const LINK_REGISTER: u32 = 5;
    /// 0 if the thread has exited.
    pub const TID: u32 = 6;
    pub const SLOTS: u32 = 7;
}

/// What a probed instruction means for a call. It can have several roles.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct ProbeSite {
    pub roles: u64,
    /// For `JUMP`, the next probe that the call will hit.
    pub next: u64,
    /// For `INDIRECT_JUMP`.
    pub operand: JumpOperand,
    /// An indirect jump to between these two is a `switch`.
    pub function_start: u64,
    pub function_end: u64,
    pub cost_ns: u64,
    /// Approximate, because CPUs do not synchronise.
    pub hits: u64,
}

impl ProbeSite {
    /// The start of the function that is timed.
    pub const ENTRY: u64 = 1;
    /// The start of a function that it reaches by tail calls.
    pub const TAIL_ENTRY: u64 = 2;
    pub const JUMP: u64 = 4;
    pub const INDIRECT_JUMP: u64 = 8;
    /// The instruction after a conditional `JUMP`.
    pub const NOT_TAKEN: u64 = 16;
    pub const RETURN: u64 = 32;
}

/// `base + index * scale + displacement`, or what memory holds there.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct JumpOperand {
    pub base: u64,
    pub index: u64,
    pub scale: u64,
    pub displacement: u64,
    pub is_in_memory: u64,
}

/// A call whose end has not been seen.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct OpenCall {
    pub start: Clocks,
    pub tid: u64,
    pub return_address: u64,
    /// During a tail call, the address of the next probe, or one of the constants.
    pub next: u64,
    /// The address of the thread's task.
    pub task: u64,
}

impl OpenCall {
    pub const NOT_JUMPING: u64 = 0;
    /// The dynamic linker has yet to choose among several functions.
    pub const ANY_TAIL_ENTRY: u64 = 1;
    /// It has jumped to code without probes.
    pub const UNPROBED: u64 = 2;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CallCounts {
    pub begun: u64,
    pub timed: u64,
    pub longest_ns: u64,
    pub hits: u64,
    /// The sum of the hits' [`ProbeSite::cost_ns`].
    pub cost_ns: u64,
}

/// A moment, and a thread's running totals of its time off a CPU.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Clocks {
    pub time: u64,
    pub waiting: u64,
    pub asleep: u64,
    /// Time next to a switch that the kernel did not report.
    pub unknown: u64,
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
