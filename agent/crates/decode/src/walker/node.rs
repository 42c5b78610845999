//! One block of code.

use super::blocks::{NOWHERE, NodeId};
use crate::stack::EntryKind;
use crate::{Branch, BranchKind, Function, Mode, Range, Special, isa};

/// Instructions up to and including the first branch or [`Special`] one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub start: u64,
    pub end: u64,
    /// 0 where there is no code.
    pub instructions: u32,
    /// `None` when the block is very long, or ends with `special`, or the valid code ends.
    pub branch: Option<Branch>,
    pub special: Option<Special>,
}

#[derive(Clone, Copy)]
pub(super) struct Node {
    pub range: Range,
    pub branch: Option<Branch>,
    /// The blocks behind this one and at its branch's target.
    pub links: [NodeId; 2],
    pub region: u32,
    /// For unnamed code, unknown until something enters there.
    pub function: Function,
    pub entry_kind: EntryKind,
    pub last_len: u8,
    pub special: Option<Special>,
    /// The trace has a bit for the branch: on Arm for any, on x86 for a conditional one.
    pub takes_bit: bool,
}

impl Node {
    pub const EMPTY: Self = Self {
        range: Range {
            start: 0,
            len: 0,
            instructions: 0,
            mode: Mode { isa: crate::Isa::X86_64, options: 0 },
        },
        branch: None,
        links: [NOWHERE; 2],
        region: 0,
        function: Function::UNKNOWN,
        entry_kind: EntryKind::Unnamed,
        last_len: 0,
        special: None,
        takes_bit: false,
    };

    pub fn block(&self) -> Block {
        let (start, end) = (self.range.start, self.range.end());
        Block {
            start,
            end,
            instructions: self.range.instructions.into(),
            branch: self.branch,
            special: self.special,
        }
    }

    pub fn last_address(&self) -> u64 {
        self.range.end().wrapping_sub(self.last_len.into())
    }

    /// Whether falling through the block's end would contradict the code.
    pub fn must_branch(&self) -> bool {
        self.branch.is_some_and(|branch| {
            // In T32, an earlier instruction can make any branch conditional.
            !branch.is_conditional
                && self.range.mode.isa != crate::Isa::T32
                && branch.kind != BranchKind::Waypoint
                && branch.target.is_none_or(|(target, _)| target != self.range.end())
        })
    }

    /// Whether the code alone says what runs after this block.
    pub fn is_automatic(&self) -> bool {
        let is_direct = self.branch.is_none_or(|branch| branch.target.is_some());
        self.range.instructions > 0 && !self.takes_bit && is_direct
    }

    /// Adds the instructions of `code` up to the end of the block, and no more than `most`.
    pub fn classify(&mut self, code: &[u8], most: u16) {
        isa::scan(self.range.mode, self.range.start, code, |instruction| {
            self.range.len += u16::from(instruction.len);
            self.range.instructions += 1;
            self.last_len = instruction.len;
            (self.branch, self.special) = (instruction.branch, instruction.special);
            self.branch.is_none() && self.special.is_none() && self.range.instructions < most
        });
    }
}
