//! Tells which Arm instructions take an atom, and where they lead.

mod a32;
mod a64;
mod t32;

use crate::{Branch, BranchKind, Instruction, Isa, Mode};

/// In [`Mode::options`]: WFI, WFE and their timed forms take an atom.
pub const WAITS: u8 = 1;
/// In [`Mode::options`]: DMB and DSB take an atom.
pub const BARRIERS: u8 = 2;

/// Classifies `code` from its start, until `visit` says no or the bytes end.
#[inline]
pub fn scan(mode: Mode, address: u64, code: &[u8], mut visit: impl FnMut(Instruction) -> bool) {
    let mut done = 0;
    // Most A64 instructions need one test, which is worth a loop of its own.
    while mode.isa == Isa::A64
        && let Some(&word) = code[done..].first_chunk()
    {
        let address = address.wrapping_add(done as u64);
        let branch = a64::branch(u32::from_le_bytes(word), address, mode.options);
        if !visit(Instruction { len: 4, branch, special: None }) {
            return;
        }
        done += 4;
    }
    while let Some(instruction) = classify(mode, address.wrapping_add(done as u64), &code[done..])
        && visit(instruction)
    {
        done += usize::from(instruction.len);
    }
}

/// `None` if `code` ends inside the instruction.
#[inline(always)]
fn classify(mode: Mode, address: u64, code: &[u8]) -> Option<Instruction> {
    let word = || code.first_chunk().copied().map(u32::from_le_bytes);
    let (len, branch) = match mode.isa {
        Isa::A32 => (4, a32::branch(word()?, address as u32, mode.options)),
        Isa::T32 => match u16::from_le_bytes(*code.first_chunk()?) {
            half @ ..0xe800 => (2, t32::narrow(half.into(), address as u32, mode.options)),
            _ => (4, t32::wide(word()?.rotate_left(16), address as u32, mode.options)),
        },
        _ => (4, a64::branch(word()?, address, mode.options)),
    };
    Some(Instruction { len, branch, special: None })
}

/// An instruction that takes an atom and goes on with the next, if `is_traced`.
fn waypoint(is_traced: bool) -> Option<Branch> {
    is_traced.then(|| Branch::indirect(BranchKind::Waypoint).conditional(true))
}

/// By the option field that A32 and T32 share.
fn barrier(word: u32, options: u8) -> Option<Branch> {
    match word >> 4 & 0xf {
        4 | 5 => waypoint(options & BARRIERS != 0),
        kind => waypoint(kind == 6),
    }
}

/// Armv6 asked for barriers by writing to coprocessor 15.
fn coprocessor_barrier(word: u32, options: u8) -> Option<Branch> {
    match word & 0x0fff_0fff {
        0x0e07_0f9a | 0x0e07_0fba => waypoint(options & BARRIERS != 0),
        other => waypoint(other == 0x0e07_0f95),
    }
}

/// Compilers return by loading the PC through the stack or frame pointer.
fn load_kind(word: u32) -> BranchKind {
    if matches!(word >> 16 & 0xf, 11 | 13) { BranchKind::Return } else { BranchKind::Jump }
}

/// The low `width` bits of `value` as a signed number.
const fn signed(value: u32, width: u32) -> i32 {
    (value << (32 - width)) as i32 >> (32 - width)
}

#[cfg(test)]
mod tests;
