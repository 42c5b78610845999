//! What decoders need to know of an instruction: its length, and where it may go.

pub(crate) mod arm;
mod x86;
mod x86_apx;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Isa {
    X86_16,
    X86_32,
    #[default]
    X86_64,
    A64,
    A32,
    T32,
}

impl Isa {
    pub fn is_x86(self) -> bool {
        matches!(self, Self::X86_16 | Self::X86_32 | Self::X86_64)
    }
}

/// Everything but the bytes that decides how code is classified.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mode {
    pub isa: Isa,
    /// Flags whose meaning belongs to the instruction set's classifier.
    pub options: u8,
}

impl From<Isa> for Mode {
    fn from(isa: Isa) -> Self {
        Self { isa, options: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub len: u8,
    pub branch: Option<Branch>,
    pub special: Option<Special>,
}

/// An instruction that is no branch, but that a packet can refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    PtWrite,
    /// A MOV to CR3.
    WriteCr3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchKind {
    Jump,
    Call,
    Return,
    /// A system call.
    FarCall,
    /// A software interrupt.
    Trap,
    /// A return from an interrupt or exception.
    FarReturn,
    /// A return from a system call, where that is an instruction of its own.
    SystemReturn,
    FarJump,
    VmEntry,
    /// Traced like a branch, but always falls through.
    Waypoint,
}

/// What a branch does to the call stack. Retpolines are why this is not just its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Jump,
    Call,
    Return,
    FarCall,
    FarReturn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub kind: BranchKind,
    pub role: Role,
    /// `None` when only the trace can tell.
    pub target: Option<(u64, Isa)>,
    pub is_conditional: bool,
    /// Whether the trace hardware pushes or pops its return stack here.
    pub uses_return_stack: bool,
}

impl Branch {
    pub fn direct(kind: BranchKind, target: u64, isa: Isa) -> Self {
        Self { target: Some((target, isa)), ..Self::indirect(kind) }
    }

    pub fn indirect(kind: BranchKind) -> Self {
        use BranchKind::*;
        let role = match kind {
            Jump | FarJump | Waypoint => Role::Jump,
            Call => Role::Call,
            Return => Role::Return,
            FarCall | Trap | VmEntry => Role::FarCall,
            FarReturn | SystemReturn => Role::FarReturn,
        };
        let uses_return_stack = matches!(kind, Call | Return);
        Self { kind, role, target: None, is_conditional: false, uses_return_stack }
    }

    pub fn conditional(self, is_conditional: bool) -> Self {
        Self { is_conditional, ..self }
    }
}

/// Instructions that ran one after the other. Only the last can be a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub start: u64,
    pub len: u16,
    pub instructions: u16,
    pub mode: Mode,
}

impl Range {
    pub fn end(&self) -> u64 {
        self.start.wrapping_add(self.len.into())
    }
}

/// Classifies `code` from its start, until `visit` says no or the bytes are no instruction.
pub fn scan(mode: Mode, address: u64, code: &[u8], visit: impl FnMut(Instruction) -> bool) {
    match mode.isa {
        Isa::X86_16 | Isa::X86_32 | Isa::X86_64 => x86::scan(mode.isa, address, code, visit),
        Isa::A64 | Isa::A32 | Isa::T32 => arm::scan(mode, address, code, visit),
    }
}
