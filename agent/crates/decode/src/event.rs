//! What a walker hands to the replay.

use std::fmt;

use crate::stack::{Destination, Link};
use crate::{BranchKind, Function, ImageId, Range, Role, Space, Thread};

/// Why the flow of control was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Gap {
    /// The CPU made trace faster than it could write it.
    Overflow,
    /// Trace was written but not recorded.
    Lost,
    /// One snapshot ended, and the next begins later. This is no error.
    Unrecorded,
    BadPacket,
    /// The trace says something that the code cannot have done.
    Mismatch,
    /// No image has the code.
    NoCode,
    /// The code would go round for ever without making any trace.
    Loop,
    /// A return whose call went by during an earlier gap.
    UnknownReturn,
    /// A virtual machine ran, whose code is not known. This is no error.
    Guest,
}

impl Gap {
    /// Whether the same gap straight afterwards is just this one going on.
    pub(crate) fn can_last(self) -> bool {
        matches!(self, Self::NoCode | Self::Guest)
    }

    pub fn is_error(self) -> bool {
        !matches!(self, Self::Unrecorded | Self::Guest)
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Overflow => "overflow in the CPU",
            Self::Lost => "lost trace data",
            Self::Unrecorded => "not recorded",
            Self::BadPacket => "bad packet",
            Self::Mismatch => "trace and code disagree",
            Self::NoCode => "no code for this address",
            Self::Guest => "code of a virtual machine",
            Self::Loop => "endless loop in the code",
            Self::UnknownReturn => "return from a call that was not seen",
        })
    }
}

/// What a stretch of undecodable trace is blamed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Cause {
    pub gap: Gap,
    /// For missing or disagreeing code, its image, if one is mapped there.
    pub image: Option<ImageId>,
}

impl Cause {
    pub(crate) fn new(gap: Gap, image: Option<ImageId>) -> Self {
        let is_about_code = matches!(gap, Gap::NoCode | Gap::Mismatch | Gap::Loop);
        Self { gap, image: image.filter(|_| is_about_code) }
    }
}

/// A branch that was taken. An address that the trace does not show is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Taken {
    pub from: u64,
    pub to: u64,
    /// `None` when no instruction branched: for an interrupt, an abort, or the start of tracing.
    pub kind: Option<BranchKind>,
    pub is_conditional: bool,
    pub is_abort: bool,
    pub in_transaction: bool,
    pub begins_trace: bool,
    pub ends_trace: bool,
}

/// A value that the program put into the trace with Intel's PTWRITE instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PtWrite {
    pub payload: u64,
    /// Of the instruction, if the trace shows it.
    pub address: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// The time of the events that follow.
    Time(u64),
    Progress {
        instructions: u64,
        calls: u64,
    },
    Thread(Option<Thread>),
    Space(Space),
    /// Tracing is on. With `resumes`, it may have been on at the end of the previous piece.
    Begin {
        at: Destination,
        resumes: bool,
    },
    End,
    /// An address of 0 is unknown.
    Gap {
        gap: Gap,
        address: u64,
        cause: Cause,
    },
    Range(Range),
    Branch(Taken),
    Sample(u64),
    PtWrite(PtWrite),
    /// A branch that matters to the call stack.
    Move {
        role: Role,
        to: Destination,
        return_to: u64,
    },
    /// A call that the walker had hoped to see the end of.
    Open {
        function: Function,
        link: Link,
        return_to: u64,
    },
    /// Time that the innermost function spent in calls which the walker saw whole.
    Folded(u64),
    /// One of those calls, of a function that is watched.
    Whole {
        function: Function,
        start: u64,
        end: u64,
        own: u64,
    },
    /// The length of the next line of the batch's text.
    Log(usize),
}

/// What a walker saw in a piece of trace.
#[derive(Default)]
pub struct Batch {
    pub(crate) events: Vec<Event>,
    pub(crate) text: String,
    pub(crate) packets: u64,
    /// Bytes of trace that could not be followed. `None` is whatever ended the previous batch.
    pub(crate) skipped: Vec<(Option<Cause>, u64)>,
}

impl Batch {
    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        size_of_val(&self.events[..]) + self.text.len()
    }
}
