//! T32. An IT instruction can put a condition on any branch, and trace can begin after the IT, so
//! a branch that is not marked conditional here may still fall through.

use super::{WAITS, barrier, coprocessor_barrier, load_kind, signed, waypoint};
use crate::BranchKind::{Call, FarReturn, Jump, Return};
use crate::bits::{bit, field};
use crate::{Branch, BranchKind, Isa};

fn direct(kind: BranchKind, address: u32, halfwords: i32) -> Branch {
    let target = address.wrapping_add(4).wrapping_add_signed(halfwords * 2);
    Branch::direct(kind, target.into(), Isa::T32)
}

pub fn narrow(half: u32, address: u32, options: u8) -> Option<Branch> {
    Some(match half {
        // MOV PC, LR and BX LR; POP with the PC.
        0x46f7 | 0x4770 | 0xbd00..=0xbdff => Branch::indirect(Return),
        // ADD and MOV.
        0x4400..=0x44ff | 0x4600..=0x46ff if half & 0x87 == 0x87 => Branch::indirect(Jump),
        0x4700..=0x477f => Branch::indirect(Jump),
        0x4780..=0x47ff => Branch::indirect(Call),
        0xbf20 | 0xbf30 => return waypoint(options & WAITS != 0),
        // CBZ and CBNZ, which only go forward.
        _ if half & 0xf500 == 0xb100 => {
            let halfwords = field(half, 9, 1) << 5 | field(half, 3, 5);
            direct(Jump, address, halfwords as i32).conditional(true)
        }
        0xd000..=0xddff => direct(Jump, address, signed(half, 8)).conditional(true),
        0xe000.. => direct(Jump, address, signed(half, 11)),
        _ => return None,
    })
}

/// `word` has the first halfword in its upper half.
pub fn wide(word: u32, address: u32, options: u8) -> Option<Branch> {
    if word & 0xf800_8000 == 0xf000_8000 {
        return control(word, address, options);
    }
    Some(Branch::indirect(match word >> 20 {
        // RFE.
        0xe81 | 0xe83 | 0xe99 | 0xe9b => FarReturn,
        // LDM.
        0xe89 | 0xe8b | 0xe91 | 0xe93 if bit(word, 15) => load_kind(word),
        // TBB and TBH.
        0xe8d if word & 0xffe0 == 0xf000 => Jump,
        // LDR.
        0xf85 | 0xf8d if field(word, 12, 4) == 15 => {
            if field(word, 16, 4) == 13 {
                Return
            } else {
                Jump
            }
        }
        0xee0 => return coprocessor_barrier(word, options),
        _ => return None,
    }))
}

fn control(word: u32, address: u32, options: u8) -> Option<Branch> {
    let (sign, j1, j2) = (field(word, 26, 1), field(word, 13, 1), field(word, 11, 1));
    let high = sign << 2 | (1 ^ j1 ^ sign) << 1 | (1 ^ j2 ^ sign);
    let far = signed(high << 21 | field(word, 16, 10) << 11 | field(word, 0, 11), 24);
    Some(match (bit(word, 14), bit(word, 12)) {
        (false, true) => direct(Jump, address, far),
        (true, true) => direct(Call, address, far),
        (true, false) if bit(word, 0) => return None,
        (true, false) => {
            let target = (address & !3).wrapping_add(4).wrapping_add_signed(far * 2);
            Branch::direct(Call, target.into(), Isa::A32)
        }
        _ if field(word, 23, 3) != 7 => {
            let high = sign << 2 | j2 << 1 | j1;
            let near = signed(high << 17 | field(word, 16, 6) << 11 | field(word, 0, 11), 20);
            direct(Jump, address, near).conditional(true)
        }
        _ if word & !1 == 0xf3af_8002 => return waypoint(options & WAITS != 0),
        _ if word >> 8 == 0xf3_bf8f => return barrier(word, options),
        // BXJ.
        _ if word >> 20 == 0xf3c => Branch::indirect(Jump),
        // SUBS PC, LR and ERET.
        _ if word >> 20 == 0xf3d => Branch::indirect(FarReturn),
        _ => return None,
    })
}
