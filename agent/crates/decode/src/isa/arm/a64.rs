//! A64.

use super::{WAITS, signed, waypoint};
use crate::BranchKind::{Call, FarReturn, Jump, Return};
use crate::{Branch, Isa};

#[inline(always)]
pub fn branch(word: u32, address: u64, options: u8) -> Option<Branch> {
    // One group of encodings holds all branches and system instructions.
    if word >> 26 & 7 == 0b101 { control(word, address, options) } else { None }
}

fn control(word: u32, address: u64, options: u8) -> Option<Branch> {
    let direct = |kind, low: u32, width| {
        let offset = i64::from(signed(word >> low, width)) * 4;
        Branch::direct(kind, address.wrapping_add_signed(offset), Isa::A64)
    };
    Some(match word >> 24 {
        0x14..=0x17 => direct(Jump, 0, 26),
        0x94..=0x97 => direct(Call, 0, 26),
        // CBZ and CBNZ; B.cond and BC.cond.
        0x34 | 0x35 | 0xb4 | 0xb5 | 0x54 => direct(Jump, 5, 19).conditional(true),
        // TBZ and TBNZ.
        0x36 | 0x37 | 0xb6 | 0xb7 => direct(Jump, 5, 14).conditional(true),
        // CB<cc>, CBB<cc> and CBH<cc>.
        0x74 | 0x75 | 0xf4 | 0xf5 => direct(Jump, 5, 9).conditional(true),
        // RETAASPPC and RETABSPPC.
        0x55 if word & 0x00c0_001f == 0x1f => Branch::indirect(Return),
        0xd5 => return waypoint(is_system_waypoint(word, options)),
        // To a register, with or without pointer authentication.
        0xd6 | 0xd7 if word & 0x001f_f000 == 0x001f_0000 => {
            Branch::indirect(match word >> 21 & 0xf {
                0 | 8 => Jump,
                1 | 9 => Call,
                2 => Return,
                // ERET and TEXIT.
                4 | 7 => FarReturn,
                _ => return None,
            })
        }
        _ => return None,
    })
}

fn is_system_waypoint(word: u32, options: u8) -> bool {
    let is_isb = word & 0xffff_f0ff == 0xd503_30df;
    let is_tstart = word & 0xffff_ffe0 == 0xd523_3060;
    let is_wait = word & 0xffff_ffdf == 0xd503_205f || word & 0xffff_ffc0 == 0xd503_1000;
    is_isb || is_tstart || (is_wait && options & WAITS != 0)
}
