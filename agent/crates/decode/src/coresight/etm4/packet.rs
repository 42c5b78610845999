//! The instruction trace packets of ETMv4 and ETE, with their compression undone.

use std::fmt;

use crate::coresight::packets::{Atoms, Field, Flag};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub value: u64,
    pub is_thumb: bool,
}

/// An id that is left out has not changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    pub level: u8,
    pub is_64_bit: bool,
    pub is_non_secure: bool,
    /// With the previous field, selects Realm or Root state.
    pub is_extended: bool,
    pub vmid: Option<u32>,
    pub context_id: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Sync,
    /// `speculation` counts the uncommitted P0 elements that came before.
    TraceInfo {
        speculation: u32,
        cycle_threshold: u32,
        in_transaction: bool,
    },
    TraceOn,
    Discard,
    Overflow,
    Ignore,
    Atoms(Atoms),
    Address(Address),
    AddressWithContext(Address, Context),
    /// `None` when the context is as before.
    Context(Option<Context>),
    /// The next address is the preferred return address. With `at_target`, it is also the target
    /// of the branch before, so that nothing ran in between.
    Exception {
        number: u16,
        at_target: bool,
    },
    ExceptionReturn,
    /// The branch at this address was taken, and none since the last P0 element.
    SourceAddress(Address),
    /// Some instructions ran, by an untold path, up to this address or else the next.
    Q {
        instructions: Option<u32>,
        address: Option<Address>,
    },
    Commit(u32),
    /// After `atoms`, takes back `count` P0 elements, and then may invert the newest atom.
    Cancel {
        atoms: Atoms,
        count: u32,
        mispredict: bool,
    },
    Cycles {
        count: Option<u32>,
        commit: u32,
    },
    Timestamp {
        value: u64,
        cycles: Option<u32>,
    },
    TimestampMarker,
    Event(u8),
    CoreReset,
    TransactionStart,
    TransactionCommit,
    TransactionFailure,
    Instrumentation {
        level: u8,
        value: u64,
    },
}

/// The exception that SVC, HVC and SMC raise.
pub const CALL: u16 = 2;

fn exception_name(number: u16) -> &'static str {
    match number {
        0 => "reset",
        1 => "debug-halt",
        CALL => "call",
        3 => "trap",
        4 => "system-error",
        6 => "instruction-debug",
        7 => "data-debug",
        10 => "alignment",
        11 => "instruction-fault",
        12 => "data-fault",
        14 => "irq",
        15 => "fiq",
        _ => "other",
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}{}", self.value, Flag("thumb", self.is_thumb))
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let state = match (self.is_extended, self.is_non_secure) {
            (false, false) => "secure",
            (false, true) => "non-secure",
            (true, false) => "root",
            (true, true) => "realm",
        };
        let width = if self.is_64_bit { 64 } else { 32 };
        let (vmid, id) = (Field("vmid", self.vmid), Field("context_id", self.context_id));
        write!(f, "el{} aarch{width} {state}{vmid}{id}", self.level)
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Sync => f.write_str("ASYNC"),
            Self::TraceInfo { speculation, cycle_threshold, in_transaction } => write!(
                f,
                "TRACE_INFO speculation={speculation} cycle_threshold={cycle_threshold}{}",
                Flag("in-transaction", in_transaction)
            ),
            Self::TraceOn => f.write_str("TRACE_ON"),
            Self::Discard => f.write_str("DISCARD"),
            Self::Overflow => f.write_str("OVERFLOW"),
            Self::Ignore => f.write_str("IGNORE"),
            Self::Atoms(atoms) => write!(f, "ATOM {atoms}"),
            Self::Address(address) => write!(f, "ADDRESS {address}"),
            Self::AddressWithContext(address, context) => {
                write!(f, "ADDRESS_CONTEXT {address} {context}")
            }
            Self::Context(None) => f.write_str("CONTEXT unchanged"),
            Self::Context(Some(context)) => write!(f, "CONTEXT {context}"),
            Self::Exception { number, at_target } => {
                let (name, at_target) = (exception_name(number), Flag("at-target", at_target));
                write!(f, "EXCEPTION {name} number={number}{at_target}")
            }
            Self::ExceptionReturn => f.write_str("EXCEPTION_RETURN"),
            Self::SourceAddress(address) => write!(f, "SOURCE_ADDRESS {address}"),
            Self::Q { instructions, address } => {
                write!(f, "Q{}{}", Field("instructions", instructions), Field("address", address))
            }
            Self::Commit(count) => write!(f, "COMMIT {count}"),
            Self::Cancel { atoms, count, mispredict } => {
                let atoms = Field("after", (atoms.count > 0).then_some(atoms));
                match count {
                    0 if mispredict => write!(f, "MISPREDICT{atoms}"),
                    _ => write!(f, "CANCEL {count}{atoms}{}", Flag("mispredict", mispredict)),
                }
            }
            Self::Cycles { count, commit } => {
                let commit = Field("commit", (commit > 0).then_some(commit));
                write!(f, "CYCLE_COUNT{}{commit}", Field("cycles", count))
            }
            Self::Timestamp { value, cycles } => {
                write!(f, "TIMESTAMP {value}{}", Field("cycles", cycles))
            }
            Self::TimestampMarker => f.write_str("TIMESTAMP_MARKER"),
            Self::Event(events) => write!(f, "EVENT {events:#06b}"),
            Self::CoreReset => f.write_str("PE_RESET"),
            Self::TransactionStart => f.write_str("TRANSACTION_START"),
            Self::TransactionCommit => f.write_str("TRANSACTION_COMMIT"),
            Self::TransactionFailure => f.write_str("TRANSACTION_FAILURE"),
            Self::Instrumentation { level, value } => {
                write!(f, "INSTRUMENTATION el{level} {value:#x}")
            }
        }
    }
}
