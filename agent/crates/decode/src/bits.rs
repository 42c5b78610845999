//! Bit fields of registers, packets and instructions.

/// The `width` bits of a register that start at bit `low`.
pub const fn field(register: u32, low: u32, width: u32) -> u32 {
    register >> low & ((1 << width) - 1)
}

pub const fn bit(register: u32, number: u32) -> bool {
    register >> number & 1 == 1
}
