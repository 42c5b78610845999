//! What probing needs to know about an arm64 instruction.

use runlag_capture::calls::{JumpOperand, NO_REGISTER};
use runlag_decode::Isa;

use super::{Flow, Frame, Instruction, Probing, branch_at, flow_of};

const STACK_POINTER: u32 = 31;
/// How far back the other half of a pair of instructions is looked for.
const LOOK_BACK: usize = 16;

/// `before` is the function's code up to `address`.
pub fn decode(address: u64, before: &[u8], code: &[u8]) -> Option<Instruction> {
    let word = u32::from_le_bytes(*code.first_chunk()?);
    let earlier = || words(before).rev().take(LOOK_BACK);
    let base = u64::from(first_source(word)) * 8;
    let operand = JumpOperand { base, index: NO_REGISTER, ..JumpOperand::default() };
    let is_trap = word >> 16 == 0 || word & 0xffe0_001f == 0xd420_0000;
    let flow = match branch_at(Isa::A64, address, code) {
        Some(branch) => flow_of(branch, Some(operand)),
        None if is_trap => Flow::Stop,
        None => Flow::Next,
    };
    let frame = if matches!(flow, Flow::Call(_)) { Some(Frame::Present) } else { frame(word) };
    // A trap between an exclusive load and its store makes the store fail every time.
    let is_in_atomic = earlier().find(|word| is_exclusive(*word)).is_some_and(is_load);
    let probing =
        if is_in_atomic || is_exclusive(word) { Probing::Unsafe } else { probing(word, flow) };
    // A `switch` takes the address of a label, adds an offset to it and jumps there.
    let is_switch = is_adr(word) && words(code).take(4).any(is_register_jump);
    let reference = if is_switch { None } else { reference(word, address, earlier()) };
    Some(Instruction { address, end: address + 4, flow, frame, reference, probing })
}

fn probing(word: u32, flow: Flow) -> Probing {
    let is_plain_return = word & 0xffff_fc1f == 0xd65f_0000;
    let is_hint = word & 0xffff_f01f == 0xd503_201f;
    let is_system = word >> 25 == 0b110_1010;
    // The kernel emulates neither branches that authenticate pointers nor the newest comparisons.
    let is_new_branch = word & 0x7e00_0000 == 0x7400_0000 || word & 0xff00_0010 == 0x5400_0010;
    match flow {
        Flow::Jump(_) | Flow::ConditionalJump(_) if !is_new_branch => Probing::Emulated,
        Flow::IndirectJump(_) if is_register_jump(word) => Probing::Emulated,
        Flow::Return if is_plain_return => Probing::Emulated,
        Flow::Next if is_adr(word) || is_adrp(word) => Probing::Emulated,
        // It refuses most hints and system instructions, and loads relative to the program counter.
        Flow::Next if is_hint || is_system || is_literal_load(word) => Probing::UseNext,
        Flow::Next => Probing::Stepped,
        _ => Probing::Unsafe,
    }
}

fn frame(word: u32) -> Option<Frame> {
    let is_pair_with_writeback = word & 0x3a80_0000 == 0x2880_0000;
    let is_single_with_writeback = word & 0x3b20_0400 == 0x3800_0400;
    if (is_pair_with_writeback || is_single_with_writeback) && first_source(word) == STACK_POINTER {
        return Some(if is_load(word) { Frame::Absent } else { Frame::Present });
    }
    // ADD or SUB, of an immediate or of an extended register.
    let is_arithmetic = word & 0xbf80_0000 == 0x9100_0000 || word & 0xbfe0_0000 == 0x8b20_0000;
    if is_arithmetic && destination(word) == STACK_POINTER {
        return Some(if word >> 30 & 1 == 1 { Frame::Present } else { Frame::Absent });
    }
    None
}

/// `earlier` are the instructions before it, nearest first.
fn reference(word: u32, address: u64, earlier: impl Iterator<Item = u32>) -> Option<u64> {
    if is_adr(word) {
        return Some(address.wrapping_add_signed(adr_offset(word)));
    }
    if is_literal_load(word) {
        return Some(address.wrapping_add_signed(adr_offset(word) & !3));
    }
    // An ADD or a 64-bit LDR completes the address of the page that an ADRP took.
    let in_page = match word >> 22 {
        0x244 => word >> 10 & 0xfff,
        0x3e5 => (word >> 10 & 0xfff) * 8,
        _ => return None,
    };
    let takes_page = |other: u32| is_adrp(other) && destination(other) == first_source(word);
    let (distance, adrp) = (1..).zip(earlier).find(|(_, other)| takes_page(*other))?;
    let page = ((address - distance * 4) & !0xfff).wrapping_add_signed(adr_offset(adrp) << 12);
    Some(page + u64::from(in_page))
}

fn words(code: &[u8]) -> impl DoubleEndedIterator<Item = u32> {
    code.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes))
}

fn adr_offset(word: u32) -> i64 {
    i64::from((word << 8) as i32 >> 13) << 2 | i64::from(word >> 29 & 3)
}

fn destination(word: u32) -> u32 {
    word & 31
}

fn first_source(word: u32) -> u32 {
    word >> 5 & 31
}

fn is_adr(word: u32) -> bool {
    word & 0x9f00_0000 == 0x1000_0000
}

fn is_adrp(word: u32) -> bool {
    word & 0x9f00_0000 == 0x9000_0000
}

fn is_literal_load(word: u32) -> bool {
    word & 0x3b00_0000 == 0x1800_0000
}

fn is_exclusive(word: u32) -> bool {
    word & 0x3f80_0000 == 0x0800_0000
}

/// For an instruction that loads or stores.
fn is_load(word: u32) -> bool {
    word >> 22 & 1 == 1
}

fn is_register_jump(word: u32) -> bool {
    word & 0xffff_fc1f == 0xd61f_0000
}
