//! Classifies x86 instructions as Intel PT sees them.

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, OpKind, Register};

use super::{Branch, BranchKind, Instruction, Isa, Role, Special, x86_apx};

pub fn scan(isa: Isa, address: u64, code: &[u8], mut visit: impl FnMut(Instruction) -> bool) {
    let bits = match isa {
        Isa::X86_16 => 16,
        Isa::X86_32 => 32,
        _ => 64,
    };
    let mut decoder = Decoder::with_ip(bits, code, address, DecoderOptions::NO_INVALID_CHECK);
    let mut decoded = iced_x86::Instruction::default();
    let mut previous: &[u8] = &[];
    loop {
        let start = decoder.position();
        decoder.decode_out(&mut decoded);
        let len = if !decoded.is_invalid() {
            decoded.len()
        } else if isa == Isa::X86_64
            && let Some((len, equivalent)) = x86_apx::decode(&code[start..])
        {
            decoded = equivalent;
            if decoder.set_position(start + len).is_err() {
                return;
            }
            decoder.set_ip(address.wrapping_add((start + len) as u64));
            len
        } else {
            return;
        };
        let (bytes, after) = code[start..].split_at(len);
        let branch = branch(&decoded, isa).map(|branch| match branch.kind {
            BranchKind::Call => refine_call(branch, decoder.ip(), after),
            BranchKind::Return if sets_return_address(previous) => {
                Branch { role: Role::Jump, ..branch }
            }
            _ => branch,
        });
        if !visit(Instruction { len: len as u8, branch, special: special(&decoded) }) {
            return;
        }
        previous = bytes;
    }
}

/// VMCALL, UD2, INTO and the transaction instructions are left out: when they leave the straight
/// path, the trace says so as it does for an interrupt.
#[inline]
fn branch(decoded: &iced_x86::Instruction, isa: Isa) -> Option<Branch> {
    use Mnemonic::*;
    let near = |kind| match decoded.op0_kind() {
        // Only the offset within the segment wraps.
        OpKind::NearBranch16 if isa == Isa::X86_16 => {
            Branch::direct(kind, decoded.ip() & !0xffff | decoded.near_branch_target(), isa)
        }
        OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64 => {
            Branch::direct(kind, decoded.near_branch_target(), isa)
        }
        _ => Branch::indirect(kind),
    };
    let far = |kind| Branch { uses_return_stack: false, ..Branch::indirect(kind) };
    Some(match decoded.mnemonic() {
        Ja | Jae | Jb | Jbe | Je | Jg | Jge | Jl | Jle | Jne | Jno | Jnp | Jns | Jo | Jp | Js
        | Jcxz | Jecxz | Jrcxz | Loop | Loope | Loopne => near(BranchKind::Jump).conditional(true),
        Jmp => near(BranchKind::Jump),
        Call => match decoded.code() {
            Code::Call_ptr1616
            | Code::Call_ptr1632
            | Code::Call_m1616
            | Code::Call_m1632
            | Code::Call_m1664 => far(BranchKind::Call),
            _ => near(BranchKind::Call),
        },
        Ret => Branch::indirect(BranchKind::Return),
        Retf => far(BranchKind::Return),
        Syscall | Sysenter => far(BranchKind::FarCall),
        Int | Int1 | Int3 => far(BranchKind::Trap),
        Sysret | Sysretq | Sysexit | Sysexitq => far(BranchKind::SystemReturn),
        Iret | Iretd | Iretq | Uiret | Erets | Eretu => far(BranchKind::FarReturn),
        Vmlaunch | Vmresume => far(BranchKind::VmEntry),
        _ => return None,
    })
}

#[inline]
fn special(decoded: &iced_x86::Instruction) -> Option<Special> {
    match decoded.code() {
        Code::Ptwrite_rm32 | Code::Ptwrite_rm64 => Some(Special::PtWrite),
        Code::Mov_cr_r32 | Code::Mov_cr_r64 if decoded.op0_register() == Register::CR3 => {
            Some(Special::WriteCr3)
        }
        _ => None,
    }
}

/// Spots the calls that enter no function. `after` is the code at `next`, behind the call.
fn refine_call(call: Branch, next: u64, after: &[u8]) -> Branch {
    let Some((target, _)) = call.target else { return call };
    // Reads the instruction pointer. The hardware leaves these off its return stack.
    if target == next {
        return Branch { role: Role::Jump, uses_return_stack: false, ..call };
    }
    // Retpolines, return thunks and return buffer stuffing all call over a speculation trap.
    const PAUSE_LFENCE: [u8; 5] = [0xf3, 0x90, 0x0f, 0xae, 0xe8];
    let is_trap = match target.wrapping_sub(next) {
        1 => after.first() == Some(&0xcc),
        2..=32 => after.starts_with(&PAUSE_LFENCE),
        _ => false,
    };
    if is_trap { Branch { role: Role::Jump, ..call } } else { call }
}

/// `mov %reg,(%rsp)` or `push %reg`, either of which turns a following return into a jump.
fn sets_return_address(instruction: &[u8]) -> bool {
    match instruction {
        [0x48 | 0x4c, 0x89, operands, 0x24] | [0x89, operands, 0x24] => operands & 0xc7 == 0x04,
        [0xd5, rex2, 0x89, operands, 0x24] => rex2 & 0xb3 == 0 && operands & 0xc7 == 0x04,
        [0x50..=0x57] | [0x41, 0x50..=0x57] | [0xd5, ..0x80, 0x50..=0x57] => true,
        _ => false,
    }
}
