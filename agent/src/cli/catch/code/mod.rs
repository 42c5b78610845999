//! Reads machine code to decide where probes go. Nothing here does I/O.

mod arm64;
mod exits;
mod plan;
#[cfg(test)]
mod tests;
mod x86;

use runlag_capture::calls::JumpOperand;

pub use self::plan::{MAX_PROBES, Plan, Site};

#[derive(Clone, Copy, PartialEq)]
pub enum Arch {
    X86_64,
    Arm64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::X86_64 };

    /// What a uprobe writes over the start of an instruction.
    pub fn breakpoint(self) -> &'static [u8] {
        match self {
            Self::X86_64 => &[0xcc],
            Self::Arm64 => &[0xa0, 0x00, 0x20, 0xd4],
        }
    }
}

/// The code of a process. Addresses are the process's own.
pub trait Program {
    fn function_at(&self, address: u64) -> Result<Function<'_>, Unprobeable>;
    fn pointer_at(&self, address: u64) -> Option<u64>;
    /// The functions that a PLT entry reaches through this GOT slot, now or once it is bound.
    fn linked_functions(&self, slot: u64) -> Vec<u64>;
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unprobeable {
    #[error("no symbol or unwind table says where its code ends")]
    NoBounds,
    #[error("it is Go code, and Go moves its stacks, so calls cannot be matched with returns")]
    Go,
    #[error("it is 32-bit code, and only 64-bit code can be timed")]
    Not64Bit,
    #[error(
        "its code in memory differs from its file (a debugger's breakpoint, or a patch), and a \
         probe would undo that change"
    )]
    Patched,
    #[error("the kernel cannot safely probe the instruction that it starts with; time its caller")]
    FirstInstruction,
    #[error("it loops to its start by a jump that the kernel cannot safely probe; time its caller")]
    Loop,
    #[error("it never returns, or only by instructions that the kernel cannot safely probe")]
    NoReturn,
}

#[derive(Clone, Copy)]
pub struct Function<'a> {
    pub arch: Arch,
    pub start: u64,
    pub code: &'a [u8],
    /// The compiler split it off from another function, which jumps to it.
    pub is_cold_part: bool,
    pub is_plt: bool,
}

impl Function<'_> {
    fn end(&self) -> u64 {
        self.start + self.code.len() as u64
    }

    fn contains(&self, address: u64) -> bool {
        (self.start..self.end()).contains(&address)
    }

    fn decode(&self, address: u64) -> Option<Instruction> {
        let (before, code) =
            self.code.split_at_checked(address.checked_sub(self.start)? as usize)?;
        match self.arch {
            Arch::X86_64 => x86::decode(address, code),
            Arch::Arm64 => arm64::decode(address, before, code),
        }
    }

    /// One after another, until the bytes are no instruction. Data may be mistaken for code.
    fn instructions_from(&self, address: u64) -> impl Iterator<Item = Instruction> {
        std::iter::successors(self.decode(address), |previous| self.decode(previous.end))
    }

    /// The addresses that it reads or takes, other than to branch to them.
    pub fn references(&self) -> impl Iterator<Item = u64> {
        self.instructions_from(self.start).filter_map(|instruction| instruction.reference)
    }

    /// The GOT slot through which the PLT entry at `address` jumps.
    fn plt_slot(&self, address: u64) -> Option<u64> {
        if !self.is_plt {
            return None;
        }
        let mut slot = None;
        for instruction in self.instructions_from(address) {
            slot = slot.or(instruction.reference);
            match instruction.flow {
                Flow::Next => {}
                Flow::IndirectJump(_) => return slot,
                _ => break,
            }
        }
        None
    }
}

#[derive(Clone, Copy)]
struct Instruction {
    address: u64,
    end: u64,
    flow: Flow,
    /// The state of the stack frame after it, if it changes that.
    frame: Option<Frame>,
    reference: Option<u64>,
    probing: Probing,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Next,
    Call(Option<u64>),
    Jump(u64),
    ConditionalJump(u64),
    IndirectJump(JumpOperand),
    Return,
    /// A trap, or a branch that cannot be followed.
    Stop,
}

/// A jump can be a tail call only while the function has no stack frame. This is an estimate: a
/// wrong one costs a needless probe, or a call that is not timed.
#[derive(Clone, Copy, PartialEq)]
enum Frame {
    Absent,
    Present,
}

/// How the kernel runs an instruction that a probe has replaced.
#[derive(Clone, Copy, PartialEq)]
enum Probing {
    Emulated,
    /// It single-steps a copy, which costs more.
    Stepped,
    /// Unsafe, but it neither branches nor moves the stack pointer, so the next one can stand in.
    UseNext,
    Unsafe,
}

/// The control flow of a branch that the trace decoders know.
fn flow_of(branch: runlag_decode::Branch, operand: Option<JumpOperand>) -> Flow {
    use runlag_decode::{BranchKind, Role};
    match (branch.kind, branch.target.map(|(target, _)| target)) {
        (BranchKind::Waypoint | BranchKind::FarCall, _) => Flow::Next,
        // Retpolines and return thunks call only to push an address.
        (BranchKind::Call, Some(target)) if branch.role == Role::Jump => Flow::Jump(target),
        (BranchKind::Call, target) => Flow::Call(target),
        (BranchKind::Jump, Some(target)) if branch.is_conditional => Flow::ConditionalJump(target),
        (BranchKind::Jump, Some(target)) => Flow::Jump(target),
        (BranchKind::Jump, None) => operand.map_or(Flow::Stop, Flow::IndirectJump),
        (BranchKind::Return, _) => Flow::Return,
        _ => Flow::Stop,
    }
}

fn branch_at(isa: runlag_decode::Isa, address: u64, code: &[u8]) -> Option<runlag_decode::Branch> {
    let mut branch = None;
    runlag_decode::scan(isa.into(), address, code, |instruction| {
        branch = instruction.branch;
        false
    });
    branch
}
