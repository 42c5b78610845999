//! Blocks of code and how they end. QEMU finds instruction boundaries, so telling branches apart
//! takes only their opcodes, and nothing here is shared with a decoder.

use super::arm32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arch {
    X86_64,
    I386,
    Arm64,
    Arm32,
}

/// The last instruction of a block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    /// Not a branch.
    Plain,
    /// An x86 string instruction with a repeat prefix, which QEMU enters again for each element.
    Repeat,
    /// Arm's ISB, traced as a taken branch to the next instruction.
    Barrier,
    Conditional(u64),
    Jump(u64),
    Call(u64),
    IndirectJump,
    IndirectCall,
    Return,
    /// A system call, or the kernel's return to user space.
    Far,
}

#[derive(Clone, Debug)]
pub struct Block {
    pub start: u64,
    /// Each instruction's offset from `start`, and then the block's size.
    pub offsets: Vec<u16>,
    pub exit: Exit,
    pub is_thumb: bool,
    /// Whether a condition can skip its last instruction, whatever that is.
    may_skip: bool,
    /// How a block that was taken for T32 ends, should it be A32 after all.
    exit_as_a32: Option<Exit>,
    /// Index into [`super::Run::mappings`]; none for the kernel.
    pub mapping: Option<usize>,
}

impl Block {
    pub fn new(arch: Arch, start: u64, instructions: &[&[u8]], mapping: Option<usize>) -> Self {
        let mut offsets = vec![0];
        for bytes in instructions {
            offsets.push(offsets[offsets.len() - 1] + bytes.len() as u16);
        }
        let end = start + u64::from(offsets[instructions.len()]);
        let last = instructions[instructions.len() - 1];
        let is_thumb = arch == Arch::Arm32 && arm32::is_thumb(start, instructions);
        let exit = match arch {
            Arch::X86_64 | Arch::I386 => x86_exit(arch, last, end),
            Arch::Arm64 => a64_exit(last, end - 4),
            Arch::Arm32 if is_thumb => arm32::t32_exit(last, end - last.len() as u64),
            Arch::Arm32 => arm32::a32_exit(last, end - 4),
        };
        let could_be_a32 = is_thumb && arm32::could_be_a32(start, instructions);
        let exit_as_a32 = could_be_a32.then(|| arm32::a32_exit(last, end - 4));
        let may_skip = is_thumb || arch == Arch::Arm32 && last[3] < 0xe0;
        Self { start, offsets, exit, is_thumb, may_skip, exit_as_a32, mapping }
    }

    /// Corrects what QEMU's description got wrong, now that the next block's address is known.
    pub(super) fn learn(&mut self, arch: Arch, next: u64) {
        let is_cut = matches!(self.exit, Exit::Plain | Exit::IndirectJump | Exit::IndirectCall);
        if self.last() == next && is_cut {
            // QEMU lists an instruction that it then leaves to the next block, because it
            // crosses a page.
            self.offsets.pop();
            self.exit = Exit::Plain;
        } else if arch == Arch::Arm32 && self.end() == next + 2 && self.last() < next {
            // In T32 it adds half of such an instruction to the one before.
            *self.offsets.last_mut().expect("a block has a size") -= 2;
            (self.is_thumb, self.exit) = (true, Exit::Plain);
        } else if let Some(exit) = self.exit_as_a32.filter(|_| !self.can_lead_to(next)) {
            (self.is_thumb, self.exit) = (false, exit);
        }
    }

    pub fn instructions(&self) -> u16 {
        self.offsets.len() as u16 - 1
    }

    pub fn address(&self, instruction: u16) -> u64 {
        self.start + u64::from(self.offsets[usize::from(instruction)])
    }

    pub fn last(&self) -> u64 {
        self.address(self.instructions() - 1)
    }

    pub fn end(&self) -> u64 {
        self.address(self.instructions())
    }

    /// Whether Arm's trace calls the branch taken, given that it led to `address`.
    pub fn is_taken(&self, address: u64) -> bool {
        match self.exit {
            Exit::Barrier => true,
            Exit::Conditional(_) => address != self.end(),
            Exit::Jump(target) | Exit::Call(target) => address == target,
            _ => address != self.end() || !self.may_skip,
        }
    }

    pub fn can_lead_to(&self, address: u64) -> bool {
        match self.exit {
            _ if self.may_skip && address == self.end() => true,
            Exit::Plain | Exit::Repeat | Exit::Barrier => address == self.end(),
            Exit::Conditional(target) => address == target || address == self.end(),
            Exit::Jump(target) | Exit::Call(target) => address == target,
            Exit::IndirectJump | Exit::IndirectCall | Exit::Return | Exit::Far => true,
        }
    }
}

fn x86_exit(arch: Arch, bytes: &[u8], end: u64) -> Exit {
    let is_prefix = |byte: &u8| {
        matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
            || (arch == Arch::X86_64 && byte & 0xf0 == 0x40)
    };
    let (prefixes, rest) = bytes.split_at(bytes.iter().take_while(|byte| is_prefix(byte)).count());
    let near = |offset: u8| end.wrapping_add_signed((offset as i8).into());
    let far = |offset| end.wrapping_add_signed(i32::from_le_bytes(offset).into());
    match *rest {
        [0x70..=0x7f | 0xe0..=0xe3, offset] => Exit::Conditional(near(offset)),
        [0x0f, 0x80..=0x8f, a, b, c, d] => Exit::Conditional(far([a, b, c, d])),
        [0xeb, offset] => Exit::Jump(near(offset)),
        [0xe9, a, b, c, d] => Exit::Jump(far([a, b, c, d])),
        [0xe8, a, b, c, d] => Exit::Call(far([a, b, c, d])),
        [0xc3] | [0xc2, _, _] => Exit::Return,
        [0xff, operand, ..] if operand >> 3 & 7 == 2 => Exit::IndirectCall,
        [0xff, operand, ..] if operand >> 3 & 7 == 4 => Exit::IndirectJump,
        [0x0f, 0x05 | 0x07] | [0xcd, _] | [0xcf] => Exit::Far,
        [0xa4..=0xa7 | 0xaa..=0xaf] if prefixes.iter().any(|byte| byte | 1 == 0xf3) => Exit::Repeat,
        _ => Exit::Plain,
    }
}

fn a64_exit(bytes: &[u8], address: u64) -> Exit {
    let word = u32::from_le_bytes(bytes.try_into().expect("A64 instructions are four bytes"));
    let target = |low: u32, bits: u32| {
        let words = ((word << (32 - low - bits)) as i32) >> (32 - bits);
        address.wrapping_add_signed(i64::from(words) * 4)
    };
    match word >> 24 {
        0x14..=0x17 => Exit::Jump(target(0, 26)),
        0x94..=0x97 => Exit::Call(target(0, 26)),
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Exit::Conditional(target(5, 19)),
        0x36 | 0x37 | 0xb6 | 0xb7 => Exit::Conditional(target(5, 14)),
        0xd6 | 0xd7 => match word >> 21 & 7 {
            0 => Exit::IndirectJump,
            1 => Exit::IndirectCall,
            _ => Exit::Return,
        },
        0xd4 if word & 0x00e0_001f == 1 => Exit::Far,
        0xd5 if word & 0x00ff_f0ff == 0x0003_30df => Exit::Barrier,
        _ => Exit::Plain,
    }
}
