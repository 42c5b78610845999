//! The instruction trace packets of ETMv3 and PTM, with their compression undone.

use std::fmt;

use crate::coresight::packets::{Atoms, Field, Flag};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Arm,
    Thumb,
    ThumbEe,
    Jazelle,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub value: u32,
    pub state: State,
    pub is_non_secure: bool,
}

/// Why an instruction sync was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Periodic,
    TraceOn,
    Overflow,
    DebugExit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    pub number: u16,
    /// The last instruction that ETMv3 traced did not complete.
    pub cancels: bool,
}

impl Exception {
    /// Whether SMC, HVC or SVC raised it.
    pub fn is_call(self) -> bool {
        matches!(self.number, 2 | 3 | 10)
    }

    fn name(self) -> &'static str {
        match self.number {
            1 => "debug-halt",
            2 => "smc",
            3 => "hyp",
            4 => "asynchronous-abort",
            5 => "jazelle",
            8 => "reset",
            9 => "undefined",
            10 => "svc",
            11 => "prefetch-abort",
            12 => "data-abort",
            14 => "irq",
            15 => "fiq",
            _ => "other",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Sync,
    /// `address` is that of the next instruction.
    InstructionSync {
        address: Address,
        reason: Reason,
        context_id: Option<u32>,
        cycles: Option<u32>,
    },
    Atoms {
        atoms: Atoms,
        cycles: Option<u32>,
    },
    /// In PTM, a branch that is no exception also stands for an E atom.
    Branch {
        address: Address,
        exception: Option<Exception>,
        cycles: Option<u32>,
    },
    /// PTM: the code ran up to and including the instruction here.
    WaypointUpdate(Address),
    Cycles(u32),
    ContextId(u32),
    Vmid(u8),
    Timestamp {
        value: u64,
        cycles: Option<u32>,
    },
    ExceptionReturn,
    Trigger,
    Ignore,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let state = match self.state {
            State::Arm => "arm",
            State::Thumb => "thumb",
            State::ThumbEe => "thumbee",
            State::Jazelle => "jazelle",
        };
        write!(f, "{:#x} {state}{}", self.value, Flag("non-secure", self.is_non_secure))
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Sync => f.write_str("ASYNC"),
            Self::InstructionSync { address, reason, context_id, cycles } => {
                let reason = match reason {
                    Reason::Periodic => "periodic",
                    Reason::TraceOn => "trace-on",
                    Reason::Overflow => "overflow",
                    Reason::DebugExit => "debug-exit",
                };
                let (id, cycles) = (Field("context_id", context_id), Field("cycles", cycles));
                write!(f, "ISYNC {address} {reason}{id}{cycles}")
            }
            Self::Atoms { atoms, cycles } => {
                let space = if atoms.count > 0 { " " } else { "" };
                write!(f, "ATOM{space}{atoms}{}", Field("cycles", cycles))
            }
            Self::Branch { address, exception, cycles } => write!(
                f,
                "BRANCH {address}{}{}{}",
                Field("exception", exception.map(Exception::name)),
                Flag("cancels", exception.is_some_and(|exception| exception.cancels)),
                Field("cycles", cycles)
            ),
            Self::WaypointUpdate(address) => write!(f, "WAYPOINT_UPDATE {address}"),
            Self::Cycles(count) => write!(f, "CYCLE_COUNT cycles={count}"),
            Self::ContextId(id) => write!(f, "CONTEXT_ID {id}"),
            Self::Vmid(id) => write!(f, "VMID {id}"),
            Self::Timestamp { value, cycles } => {
                write!(f, "TIMESTAMP {value}{}", Field("cycles", cycles))
            }
            Self::ExceptionReturn => f.write_str("EXCEPTION_RETURN"),
            Self::Trigger => f.write_str("TRIGGER"),
            Self::Ignore => f.write_str("IGNORE"),
        }
    }
}
