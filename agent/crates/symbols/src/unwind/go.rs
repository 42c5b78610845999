//! Go writes no `.eh_frame`. Its own table has the size of the frame at each instruction, which
//! unlike the frame pointer is also right in prologues and in functions without a frame.

use super::pages::Reader;
use super::rule::{Rule, Saved};
use super::snapshot::Arch;
use crate::go::GoTable;

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
const IS_OUTERMOST: u8 = 1;
const WRITES_STACK_POINTER: u8 = 2;
/// Of the changes of the frame's size within a function.
const MAX_CHANGES: usize = 4096;

pub(super) fn rule_at(table: &GoTable, arch: Arch, address: u64, reader: &Reader) -> Option<Rule> {
    let function = table.function_at(reader, address)?;
    let flags_at = match reader.u32(table.header)? {
        GO_1_18 => 37,
        GO_1_20 => 41,
        _ => return None,
    };
    let (header, record): ([u8; 64], [u8; 42]) =
        (reader.array(table.header)?, reader.array(function.record)?);
    let tables = table.header.checked_add(u64::from_le_bytes(header.as_chunks().0[7]))?;
    let sizes = u32::from_le_bytes(record.as_chunks().0[4]);
    let start = tables.checked_add(sizes.into()).filter(|_| sizes != 0)?;
    let bytes = (start..u64::MAX).map_while(|offset| reader.array(offset).map(|[byte]| byte));
    let size = frame_size(bytes, header[6].into(), address - function.addresses.start)?;
    Some(rule(arch, size, record[flags_at]))
}

/// The table has pairs of varints: a change of the size, and for how many `unit`s of code it holds.
fn frame_size(mut bytes: impl Iterator<Item = u8>, unit: u64, sought: u64) -> Option<i32> {
    let mut varint = || {
        let mut value = 0_u32;
        for shift in (0..32).step_by(7) {
            let byte = bytes.next()?;
            value |= u32::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    };
    let (mut size, mut end) = (-1_i32, 0);
    for _ in 0..MAX_CHANGES {
        let change = varint().filter(|&change| change != 0)?;
        size = size.checked_add((change >> 1) as i32 ^ -((change & 1) as i32))?;
        end += u64::from(varint()?) * unit;
        if sought < end {
            return (0..1 << 30).contains(&size).then_some(size);
        }
    }
    None
}

fn rule(arch: Arch, size: i32, flags: u8) -> Rule {
    if flags & IS_OUTERMOST != 0 {
        return Rule::Outermost;
    }
    if flags & WRITES_STACK_POINTER != 0 {
        return if size == 0 { Rule::Unknown } else { Rule::SwitchesStacks };
    }
    if size == 0 {
        return Rule::frameless(arch);
    }
    let (size, pointer, link) = arch.either((size + 8, -16, -8), (size, -size - 8, -size));
    let saved =
        vec![(arch.frame_pointer(), Saved::At(pointer)), (arch.return_address(), Saved::At(link))];
    Rule::fixed(arch, size.into(), saved, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_has_no_size_before_its_prologue_and_after_its_epilogue() {
        let table = [2, 4, 0x90, 0x03, 10, 0x8f, 0x03, 1, 0];
        let sizes = [0, 3, 4, 13, 14, 15].map(|at| frame_size(table.into_iter(), 1, at));
        assert_eq!(sizes, [Some(0), Some(0), Some(200), Some(200), Some(0), None]);
    }
}
