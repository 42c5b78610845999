//! A32, where any instruction that writes the PC is a branch, and nearly any has a condition.

use super::{WAITS, barrier, coprocessor_barrier, load_kind, signed, waypoint};
use crate::BranchKind::{Call, FarReturn, Jump, Return};
use crate::bits::{bit, field};
use crate::{Branch, BranchKind, Isa};

const ALWAYS: u32 = 0xe;

pub fn branch(word: u32, address: u32, options: u8) -> Option<Branch> {
    let target = address.wrapping_add(8).wrapping_add_signed(signed(word, 24) * 4);
    let is_conditional = word >> 28 < ALWAYS;
    let kind = match (word >> 28 > ALWAYS, field(word, 25, 3)) {
        (true, 0b101) => {
            return Some(Branch::direct(Call, (target | field(word, 24, 1) << 1).into(), Isa::T32));
        }
        // RFE.
        (true, 0b100) if word & 0x0050_0000 == 0x0010_0000 => FarReturn,
        (true, _) if word >> 20 == 0xf57 => return barrier(word, options),
        (true, _) => return None,
        (_, 0b101) => {
            let kind = if bit(word, 24) { Call } else { Jump };
            return Some(Branch::direct(kind, target.into(), Isa::A32).conditional(is_conditional));
        }
        (_, 0b001) if word & 0x0fff_fffe == 0x0320_f002 => return waypoint(options & WAITS != 0),
        (_, 0b000 | 0b001) => data_processing(word)?,
        // LDR. Bit 4 of the register form selects the media instructions.
        (_, 0b011) if bit(word, 4) => return None,
        (_, 0b010 | 0b011) if word & 0x0050_f000 == 0x0010_f000 => {
            if field(word, 16, 4) == 13 {
                Return
            } else {
                Jump
            }
        }
        // LDM.
        (_, 0b100) if bit(word, 20) && bit(word, 15) => {
            if bit(word, 22) {
                FarReturn
            } else {
                load_kind(word)
            }
        }
        _ => return coprocessor_barrier(word, options),
    };
    Some(Branch::indirect(kind).conditional(is_conditional))
}

fn data_processing(word: u32) -> Option<BranchKind> {
    // Comparisons have no destination, and their encodings without flags hold BX and its kin.
    if field(word, 23, 2) == 0b10 {
        return match word & 0x0ff0_00f0 {
            0x0120_0010 if word & 0xf == 14 => Some(Return),
            0x0120_0010 | 0x0120_0020 => Some(Jump),
            0x0120_0030 => Some(Call),
            0x0160_0060 => Some(FarReturn),
            _ => None,
        };
    }
    let is_multiply_or_transfer = word & 0x0200_0090 == 0x90;
    if field(word, 12, 4) != 15 || is_multiply_or_transfer {
        return None;
    }
    Some(match word & 0x0fff_ffff {
        0x01a0_f00e => Return,
        _ if bit(word, 20) => FarReturn,
        _ => Jump,
    })
}
