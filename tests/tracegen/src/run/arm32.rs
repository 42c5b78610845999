//! How A32 and T32 blocks end. Any of their branches may be conditional.

use super::Exit;

pub fn could_be_a32(start: u64, instructions: &[&[u8]]) -> bool {
    start.is_multiple_of(4) && instructions.iter().all(|bytes| bytes.len() == 4)
}

/// QEMU does not tell a plugin which instruction set a block is in, so its shape has to.
pub fn is_thumb(start: u64, instructions: &[&[u8]]) -> bool {
    let are_wide = instructions.iter().all(|bytes| bytes[1] >= 0xe8);
    let fills_page = (start + 4 * instructions.len() as u64).is_multiple_of(4096);
    let is_branch = t32_exit(instructions[instructions.len() - 1], 0) != Exit::Plain;
    !could_be_a32(start, instructions) || are_wide && (is_branch || fills_page)
}

/// `base` plus the low `bits` of `offset`, as a signed number.
fn relative(base: u64, offset: u32, bits: u32) -> u64 {
    base.wrapping_add_signed((((offset << (32 - bits)) as i32) >> (32 - bits)).into())
}

pub fn a32_exit(bytes: &[u8], address: u64) -> Exit {
    let word = u32::from_le_bytes(bytes.try_into().expect("A32 instructions are four bytes"));
    let is = |mask: u32, value: u32| word & mask == value;
    let target = relative(address + 8, word << 2, 26);
    let is_arithmetic = is(0x0c00_f000, 0xf000) && !is(0x0180_0000, 0x0100_0000);
    match word >> 24 {
        0xfa | 0xfb => Exit::Call(target + u64::from(word >> 23 & 2)),
        0xf5 if is(!0xf, 0xf57f_f060) => Exit::Barrier,
        0xf0.. => Exit::Plain,
        _ if is(0x0f00_0000, 0x0a00_0000) => Exit::Jump(target),
        _ if is(0x0f00_0000, 0x0b00_0000) => Exit::Call(target),
        _ if is(0x0f00_0000, 0x0f00_0000) => Exit::Far,
        _ if is(0x0fff_fff0, 0x012f_ff30) => Exit::IndirectCall,
        _ if is(0x0fff_ffff, 0x012f_ff1e) || is(0x0e10_8000, 0x0810_8000) => Exit::Return,
        _ if is(0x0fff_fff0, 0x012f_ff10) || is_arithmetic => Exit::IndirectJump,
        _ if is(0x0c50_f000, 0x0410_f000) && !is(0x0200_0010, 0x0200_0010) => Exit::IndirectJump,
        _ => Exit::Plain,
    }
}

pub fn t32_exit(bytes: &[u8], address: u64) -> Exit {
    let half = |at: usize| u32::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
    let (first, base) = (half(0), address + 4);
    if bytes.len() == 4 {
        return wide_exit(first, half(2), base);
    }
    match first {
        0xd000..0xde00 => Exit::Conditional(relative(base, first << 1, 9)),
        0xdf00..0xe000 => Exit::Far,
        0xe000..0xe800 => Exit::Jump(relative(base, first << 1, 12)),
        0x4770 | 0xbd00..0xbe00 => Exit::Return,
        0x4780..0x4800 => Exit::IndirectCall,
        0x4700..0x4780 => Exit::IndirectJump,
        _ if first & 0xfd87 == 0x4487 => Exit::IndirectJump,
        _ if first & 0xf500 == 0xb100 => {
            Exit::Conditional(base + u64::from(first >> 3 & 0x40 | first >> 2 & 0x3e))
        }
        _ => Exit::Plain,
    }
}

fn wide_exit(first: u32, second: u32, base: u64) -> Exit {
    let (sign, j1, j2) = (first >> 10 & 1, second >> 13 & 1, second >> 11 & 1);
    let low = (second & 0x7ff) << 1;
    let near = sign << 20 | j2 << 19 | j1 << 18 | (first & 0x3f) << 12 | low;
    let far = sign << 24 | (j1 ^ sign ^ 1) << 23 | (j2 ^ sign ^ 1) << 22 | (first & 0x3ff) << 12;
    match (first, second & 0xd000) {
        (0xf3bf, _) if second & !0xf == 0x8f60 => Exit::Barrier,
        (0xf000..0xf800, 0x8000) if first & 0x380 != 0x380 => {
            Exit::Conditional(relative(base, near, 21))
        }
        (0xf000..0xf800, 0x9000) => Exit::Jump(relative(base, far | low, 25)),
        (0xf000..0xf800, 0xd000) => Exit::Call(relative(base, far | low, 25)),
        (0xf000..0xf800, 0xc000) => Exit::Call(relative(base & !3, far | low, 25)),
        (0xe8d0..0xe8e0, _) if second & 0xffe0 == 0xf000 => Exit::IndirectJump,
        _ if first & 0xfe50 == 0xe810 && second & 0x8000 != 0 => Exit::Return,
        _ if first & 0xff70 == 0xf850 && second >> 12 == 15 => Exit::IndirectJump,
        _ => Exit::Plain,
    }
}
