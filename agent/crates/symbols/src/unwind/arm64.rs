//! The vDSO of arm64 has no `.eh_frame`. What a function has on the stack shows in what it takes
//! off again, on any way from an instruction to a return.

use super::rule::{Rule, Saved};
use super::snapshot::Arch;

const MAX_INSTRUCTIONS: usize = 1024;
const SP: u32 = 31;

#[derive(Clone, Default)]
struct Path {
    offset: u64,
    /// How far the stack pointer has moved.
    popped: i32,
    /// The registers that were loaded from the stack, and from where.
    loaded: Vec<(u32, i32)>,
    /// The places that were written on the way, and so say nothing of the frame as it is now.
    stored: Vec<i32>,
}

enum Flow {
    Next,
    Return,
    Jump(i64),
    Either(i64),
    Unknown,
}

/// `offset` is within an instruction, and `read` gives the one at an offset.
pub(super) fn rule_from_epilogue(
    offset: u64,
    mut read: impl FnMut(u64) -> Option<u32>,
) -> Option<Rule> {
    let mut paths = vec![Path { offset: offset & !3, ..Path::default() }];
    let mut seen = rustc_hash::FxHashSet::default();
    while let Some(mut path) = paths.pop() {
        if seen.len() == MAX_INSTRUCTIONS || !seen.insert(path.offset) {
            continue;
        }
        let Some(instruction) = read(path.offset) else { continue };
        let at = |distance| path.offset.wrapping_add_signed(distance);
        let (flow, next) = (flow_of(instruction), at(4));
        match flow {
            Flow::Return => return Some(path.rule()),
            Flow::Jump(distance) => paths.push(Path { offset: at(distance), ..path }),
            Flow::Either(distance) => {
                paths.push(Path { offset: at(distance), ..path.clone() });
                paths.push(Path { offset: next, ..path });
            }
            Flow::Next if path.follow(instruction) => paths.push(Path { offset: next, ..path }),
            Flow::Next | Flow::Unknown => {}
        }
    }
    None
}

/// The signed field of `bits` bits from bit `low` on.
fn signed(instruction: u32, low: u32, bits: u32) -> i32 {
    (instruction << (32 - low - bits)) as i32 >> (32 - bits)
}

fn flow_of(instruction: u32) -> Flow {
    let distance = |low, bits| i64::from(signed(instruction, low, bits)) * 4;
    let is = |mask: u32, value: u32| instruction & mask == value;
    if instruction == 0xd65f_03c0 || is(0xffff_fbff, 0xd65f_0bff) {
        Flow::Return
    } else if is(0xfc00_0000, 0x1400_0000) {
        Flow::Jump(distance(0, 26))
    } else if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) {
        Flow::Either(distance(5, 19))
    } else if is(0x7e00_0000, 0x3600_0000) {
        Flow::Either(distance(5, 14))
    } else if is(0xfe00_0000, 0xd600_0000) || is(0xffe0_0000, 0xd420_0000) {
        // A jump through a register, or a trap.
        Flow::Unknown
    } else {
        Flow::Next
    }
}

impl Path {
    /// False if the instruction sets the stack pointer to what cannot be known.
    fn follow(&mut self, instruction: u32) -> bool {
        let is = |mask: u32, value: u32| instruction & mask == value;
        let (first, base, second) =
            (instruction & 31, instruction >> 5 & 31, instruction >> 10 & 31);
        let is_load = instruction >> 22 & 1 != 0;
        if is(0xbf80_0000, 0x9100_0000) && first == SP {
            let amount = ((instruction >> 10 & 0xfff) << (12 * (instruction >> 22 & 1))) as i32;
            let is_subtraction = instruction >> 30 & 1 != 0;
            self.popped = self.popped.wrapping_add(if is_subtraction { -amount } else { amount });
            return base == SP;
        }
        if is(0xfe00_0000, 0xa800_0000) && base == SP {
            self.access(
                &[first, second],
                signed(instruction, 15, 7) * 8,
                instruction >> 23,
                is_load,
            );
        } else if is(0xffa0_0000, 0xf800_0000) && base == SP {
            self.access(&[first], signed(instruction, 12, 9), instruction >> 10, is_load);
        } else if is(0xff80_0000, 0xf900_0000) && base == SP {
            self.access(&[first], (instruction >> 10 & 0xfff) as i32 * 8, 0, is_load);
        }
        !(is(0xbfe0_0000, 0x8b20_0000) && first == SP)
    }

    /// The lowest two bits of `mode` are 1 if the stack pointer moves afterwards, and 3 if before.
    fn access(&mut self, registers: &[u32], distance: i32, mode: u32, is_load: bool) {
        let first = self.popped.wrapping_add(if mode & 3 == 1 { 0 } else { distance });
        for (&register, place) in registers.iter().zip([first, first.wrapping_add(8)]) {
            if !is_load {
                self.stored.push(place);
            } else if !self.stored.contains(&place) && (19..=30).contains(&register) {
                self.loaded.retain(|&(earlier, _)| earlier != register);
                self.loaded.push((register, place));
            }
        }
        if mode & 1 != 0 {
            self.popped = self.popped.wrapping_add(distance);
        }
    }

    fn rule(&self) -> Rule {
        let saved = |&(register, place): &(u32, i32)| {
            (register as u16, Saved::At(place.wrapping_sub(self.popped)))
        };
        Rule::fixed(Arch::Arm64, self.popped.into(), self.loaded.iter().map(saved).collect(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::super::rule::Cfa;
    use super::*;

    #[test]
    fn the_frame_is_found_at_every_instruction() {
        let code = [
            0xa9be_7bfd, // stp x29, x30, [sp, #-32]!
            0x9100_03fd, // mov x29, sp
            0xd100_43ff, // sub sp, sp, #16
            0x9400_0040, // bl
            0xb400_0040, // cbz x0, +8
            0x17ff_fffe, // b -8
            0x9100_43ff, // add sp, sp, #16
            0xa8c2_7bfd, // ldp x29, x30, [sp], #32
            0xd65f_03c0, // ret
        ];
        let frames = std::array::from_fn(|index| {
            let rule =
                rule_from_epilogue(4 * index as u64, |at| code.get(at as usize / 4).copied());
            let Some(Rule::Frame(frame)) = rule else { panic!("no rule at {index}") };
            let Cfa::Offset(31, size) = frame.cfa else { panic!("not from sp at {index}") };
            (size, frame.distance_of(30))
        });
        let (none, record, whole) = ((0, None), (32, Some(-24)), (48, Some(-24)));
        assert_eq!(frames, [none, record, record, whole, whole, whole, whole, record, none]);
    }
}
