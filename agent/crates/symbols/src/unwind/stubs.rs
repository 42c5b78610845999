//! Recognises the few pieces of code that linkers and kernels leave undescribed.

use super::pages::Reader;
use super::rule::Rule;
use super::snapshot::Arch;

/// The system call `rt_sigreturn`, as every C library and vDSO makes it.
const X86_SIGNAL_RETURN: &[u8] = &[0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
const ARM64_SIGNAL_RETURN: &[u8] = &[0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];

/// `offset` is that of the code, or, as for a caller, of the byte before it.
pub(super) fn is_signal_return(arch: Arch, offset: u64, reader: &Reader) -> bool {
    let wanted = arch.either(X86_SIGNAL_RETURN, ARM64_SIGNAL_RETURN);
    let code = reader.array::<10>(offset);
    code.is_some_and(|code| code.starts_with(wanted) || code[1..].starts_with(wanted))
}

/// A stub on its way to a function that has been bound already.
pub(super) fn in_plt(arch: Arch, offset: u64, reader: &Reader) -> Option<Rule> {
    const JUMP_THROUGH_MEMORY: [u8; 2] = [0xff, 0x25];
    const PUSH_X16_X30: u32 = 0xa9bf_7bf0;
    let is_frameless = match arch {
        // The first stub pushes a word before its jump, and so has that in its middle.
        Arch::X86_64 => offset.is_multiple_of(16) && reader.array(offset)? == JUMP_THROUGH_MEMORY,
        Arch::Arm64 => {
            (1..=5).all(|back| reader.u32(offset.wrapping_sub(4 * back)) != Some(PUSH_X16_X30))
        }
    };
    is_frameless.then(|| Rule::frameless(arch))
}
