//! The encodings that Intel APX adds, which iced-x86 does not know: the REX2 prefix, JMPABS, and
//! EVEX with its new maps and register bits.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction};

const MAX_LEN: usize = 15;
const REX2: u8 = 0xd5;
const EVEX: u8 = 0x62;

/// The length of the 64-bit instruction that starts `code`, and an older instruction that affects
/// the trace in the same way. `None` if it has none of these encodings, or is cut short.
#[cold]
pub fn decode(code: &[u8]) -> Option<(usize, Instruction)> {
    let code = &code[..code.len().min(MAX_LEN)];
    let (prefixes, rest) = code.split_at(code.iter().position(|byte| !is_legacy_prefix(*byte))?);
    let (len, equivalent) = match *rest {
        // JMPABS holds its target, but the trace has a TIP for it as for an indirect jump.
        [REX2, payload, 0xa1, ..] if payload & 0x88 == 0 => {
            (prefixes.len() + 11, with_code(Code::Jmp_rm64))
        }
        [REX2, payload, ref body @ ..] => decode_rex2(prefixes, payload, body)?,
        [EVEX, p0, p1, _, opcode, ref operands @ ..] => {
            let len = 5 + modrm_len(operands)? + evex_immediate_len(p0, p1, opcode, operands[0])?;
            (prefixes.len() + len, with_code(Code::Nopd))
        }
        _ => return None,
    };
    (len <= code.len()).then_some((len, equivalent))
}

fn is_legacy_prefix(byte: u8) -> bool {
    matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
}

fn with_code(code: Code) -> Instruction {
    let mut instruction = Instruction::default();
    instruction.set_code(code);
    instruction
}

/// REX2 stands for a REX prefix and, with its top bit, the 0F escape. Its other bits only choose
/// registers, so the same instruction in the older encoding has the same operand bytes.
fn decode_rex2(prefixes: &[u8], payload: u8, body: &[u8]) -> Option<(usize, Instruction)> {
    let (is_map_1, opcode) = (payload & 0x80 != 0, *body.first()?);
    // The rows of opcodes that REX2 may not precede hold all the direct branches.
    let is_reserved = if is_map_1 {
        matches!(opcode >> 4, 0x3 | 0x8)
    } else {
        matches!(opcode >> 4, 0x4 | 0x7 | 0xa | 0xe)
            || matches!(opcode, 0x0f | 0xc4 | 0xc5 | EVEX)
            || is_legacy_prefix(opcode)
    };
    if is_reserved {
        return None;
    }
    let rex = [0x40 | payload & 0x0f, 0x0f];
    let rex = if is_map_1 { &rex[..] } else { &rex[..1] };
    let older = [prefixes, rex, body].concat();
    let decoded = Decoder::new(64, &older, DecoderOptions::NO_INVALID_CHECK).decode();
    if decoded.is_invalid() {
        return None;
    }
    Some((decoded.len() - rex.len() + 2, decoded))
}

/// The length of a ModRM byte with its SIB byte and displacement.
fn modrm_len(bytes: &[u8]) -> Option<usize> {
    let modrm = *bytes.first()?;
    let has_sib = modrm >> 6 != 3 && modrm & 7 == 4;
    let (len, base) = if has_sib { (2, bytes.get(1)? & 7) } else { (1, modrm & 7) };
    Some(match (modrm >> 6, base) {
        (1, _) => len + 1,
        (2, _) | (0, 5) => len + 4,
        _ => len,
    })
}

/// `p0` and `p1` are the first two bytes of the EVEX payload. `None` for the reserved map.
fn evex_immediate_len(p0: u8, p1: u8, opcode: u8, modrm: u8) -> Option<usize> {
    // The implied 66 prefix, without W.
    let is_16_bit = p1 & 0x83 == 0x01;
    let operand_size = if is_16_bit { 2 } else { 4 };
    // Of the group at F6 and F7, only CTEST has an immediate.
    let is_test = modrm >> 3 & 7 < 2;
    Some(match (p0 & 7, opcode) {
        (0, _) => return None,
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) | (3, _) => 1,
        (4, 0x24 | 0x2c | 0x6b | 0x80 | 0x83 | 0xc0 | 0xc1) => 1,
        (4, 0x69 | 0x81) => operand_size,
        (4, 0xf6) if is_test => 1,
        (4, 0xf7) if is_test => operand_size,
        (7, _) => 4,
        _ => 0,
    })
}
