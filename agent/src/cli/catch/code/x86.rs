//! What probing needs to know about an x86-64 instruction.

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, OpKind, Register};
use runlag_capture::calls::{JumpOperand, NO_REGISTER};
use runlag_decode::Isa;

use super::{Flow, Frame, Instruction, Probing, branch_at, flow_of};

type Decoded = iced_x86::Instruction;

pub fn decode(address: u64, code: &[u8]) -> Option<Instruction> {
    let decoded = Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode();
    if decoded.is_invalid() {
        return None;
    }
    let flow = match branch_at(Isa::X86_64, address, code) {
        Some(branch) => flow_of(branch, jump_operand(&decoded)),
        None if matches!(decoded.mnemonic(), Mnemonic::Ud2 | Mnemonic::Hlt) => Flow::Stop,
        None => Flow::Next,
    };
    let frame = frame(&decoded);
    let probing = match probing(&decoded, &code[..decoded.len()]) {
        Probing::UseNext if flow != Flow::Next || frame.is_some() => Probing::Unsafe,
        probing => probing,
    };
    let reference = reference(&decoded);
    Some(Instruction { address, end: decoded.next_ip(), flow, frame, reference, probing })
}

fn probing(decoded: &Decoded, bytes: &[u8]) -> Probing {
    let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let (prefixes, opcode) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
    // The kernel refuses segment and lock prefixes.
    if prefixes.iter().any(|byte| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0xf0)) {
        return Probing::UseNext;
    }
    match opcode {
        // Many kernels look only at the opcode byte of an AVX instruction, and so emulate some of
        // them as jumps. They take `xchg %r8,%rax` for a nop, too.
        [0xc4 | 0xc5 | 0x62 | 0x8f, ..] => Probing::UseNext,
        [0x90] if !prefixes.is_empty() => Probing::UseNext,
        // Newer kernels turn a long nop into a call, which writes below the stack pointer.
        [0x0f, 0x1f, ..] => Probing::UseNext,
        // An emulated call can leave a shadow stack behind, and a stepped one exposes the copy.
        _ if decoded.mnemonic() == Mnemonic::Call => Probing::Unsafe,
        // These expose the single-step flag, trap, or repeat.
        [0x9c | 0x9d | 0xcc | 0xcd | 0xf4 | 0x8e, ..] | [0x0f, 0x05 | 0x0b] => Probing::Unsafe,
        [0xa4..=0xa7 | 0xaa..=0xaf] | [0xc7, 0xf8, ..] => Probing::Unsafe,
        // The `loop` family and `jrcxz`.
        [0xe0..=0xe3, ..] => Probing::Unsafe,
        [0x50..=0x57 | 0x70..=0x7f | 0x90 | 0xe9 | 0xeb, ..] | [0x0f, 0x80..=0x8f, ..] => {
            Probing::Emulated
        }
        _ => Probing::Stepped,
    }
}

fn frame(decoded: &Decoded) -> Option<Frame> {
    let writes_stack_pointer =
        decoded.op0_kind() == OpKind::Register && decoded.op0_register() == Register::RSP;
    let is_negative = decoded.try_immediate(1).is_ok_and(|value| (value as i64) < 0);
    match decoded.mnemonic() {
        Mnemonic::Push | Mnemonic::Call => Some(Frame::Present),
        Mnemonic::Pop | Mnemonic::Leave => Some(Frame::Absent),
        _ if !writes_stack_pointer => None,
        Mnemonic::Sub if is_negative => Some(Frame::Absent),
        Mnemonic::Add if is_negative => Some(Frame::Present),
        Mnemonic::Sub | Mnemonic::And => Some(Frame::Present),
        Mnemonic::Add | Mnemonic::Lea | Mnemonic::Mov => Some(Frame::Absent),
        _ => None,
    }
}

fn reference(decoded: &Decoded) -> Option<u64> {
    (0..decoded.op_count()).find_map(|operand| match decoded.op_kind(operand) {
        OpKind::Memory if decoded.memory_displacement64() != 0 => {
            Some(decoded.memory_displacement64())
        }
        OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64 => {
            Some(decoded.immediate(operand))
        }
        _ => None,
    })
}

fn jump_operand(decoded: &Decoded) -> Option<JumpOperand> {
    let is_thread_local = matches!(decoded.segment_prefix(), Register::FS | Register::GS);
    if decoded.code() != Code::Jmp_rm64 || is_thread_local {
        return None;
    }
    if decoded.op0_kind() == OpKind::Register {
        let base = saved_at(decoded.op0_register())?;
        return Some(JumpOperand { base, index: NO_REGISTER, ..JumpOperand::default() });
    }
    Some(JumpOperand {
        base: saved_at(decoded.memory_base())?,
        index: saved_at(decoded.memory_index())?,
        scale: decoded.memory_index_scale().into(),
        displacement: decoded.memory_displacement64(),
        is_in_memory: 1,
    })
}

/// A register's offset in `struct pt_regs`.
fn saved_at(register: Register) -> Option<u64> {
    use Register::*;
    const SAVED: [Register; 15] =
        [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI];
    match register {
        // The displacement already includes the instruction pointer.
        Register::None | RIP => Some(NO_REGISTER),
        RSP => Some(19 * 8),
        _ => SAVED.iter().position(|saved| *saved == register).map(|word| word as u64 * 8),
    }
}
