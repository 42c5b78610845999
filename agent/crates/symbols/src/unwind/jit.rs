//! Runtimes that keep frame pointers in the code that they generate.

use super::AddressSpace;
use super::rule::Rule;
use super::snapshot::{Arch, Registers, Snapshot};
use crate::mapping::Mapping;
use crate::runtime::Runtime;

const PRESERVE: &[u8] = b"PreserveFramePointer";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Jit {
    V8,
    /// Started with `-XX:+PreserveFramePointer`.
    HotSpot,
}

impl Jit {
    /// `options` gives the process's environment and then its command line.
    pub fn of<'a>(
        mappings: impl IntoIterator<Item = &'a Mapping>,
        options: impl Fn() -> Vec<u8>,
    ) -> Option<Self> {
        if mappings.into_iter().find_map(Runtime::in_file)? == Runtime::Node {
            return Some(Self::V8);
        }
        let options = options();
        let last =
            options.windows(1 + PRESERVE.len()).rfind(|option| option.ends_with(PRESERVE))?;
        (last[0] == b'+').then_some(Self::HotSpot)
    }

    /// Whether code there that nothing describes is the runtime's. V8 generates some when it is built.
    pub(super) fn owns(self, mapping: &Mapping) -> bool {
        mapping.is_generated()
            || self == Self::V8 && Runtime::in_file(mapping) == Some(Runtime::Node)
    }

    /// The innermost function may not have set the frame pointer yet, or have restored it already.
    pub(super) fn first_caller(
        self,
        snapshot: &Snapshot,
        space: &impl AddressSpace,
    ) -> Option<Registers> {
        let mut registers = snapshot.registers;
        let (arch, sp) = (registers.arch, registers.sp()?);
        let is_code = |at| snapshot.word(at).is_some_and(|word| space.mapping_at(word).is_some());
        if arch == Arch::X86_64 {
            // HotSpot's frames have unused words, in which earlier return addresses remain.
            if is_code(sp) && (self == Self::V8 || is_outside_frame(snapshot.code)) {
                return Rule::frameless(arch).caller(&registers, snapshot, true);
            }
            let has_just_pushed =
                snapshot.word(sp) == registers.fp() && is_code(sp.checked_add(8)?);
            if has_just_pushed && (self == Self::V8 || sets_frame_pointer(snapshot.code)) {
                registers.set(arch.frame_pointer(), Some(sp));
            }
        }
        Rule::Generated.caller(&registers, snapshot, true)
    }
}

/// `mov %rsp,%rbp`, in both of its encodings.
fn sets_frame_pointer(code: &[u8]) -> bool {
    matches!(code, [0x48, 0x89, 0xe5, ..] | [0x48, 0x8b, 0xec, ..])
}

/// Whether HotSpot's code is about to push the frame pointer, or to return.
fn is_outside_frame(code: &[u8]) -> bool {
    match code {
        [0x55, rest @ ..] => sets_frame_pointer(rest),
        [0xc3, ..] => true,
        // The probe of the stack, and the two halves of the check for a safepoint.
        [0x89, 0x84, 0x24, _, _, _, _, rest @ ..]
        | [0x49, 0x3b, 0xa7, _, _, _, _, rest @ ..]
        | [0x49, 0x3b, 0x67, _, rest @ ..]
        | [0x0f, 0x87, _, _, _, _, rest @ ..] => is_outside_frame(rest),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn java_keeps_frame_pointers_only_if_its_last_such_option_says_so() {
        let of = |path: &str, options: &str| {
            Jit::of([&Mapping { path: path.into(), ..Mapping::default() }], || options.into())
        };
        let (on, off) = ("-XX:+PreserveFramePointer\0", "-XX:-PreserveFramePointer\0");
        assert_eq!(of("/jdk/libjvm.so", on), Some(Jit::HotSpot));
        assert_eq!(of("/jdk/libjvm.so", &[on, off].concat()), None);
        assert_eq!(of("/jdk/libjvm.so", "java"), None);
        assert_eq!(of("/bin/luajit", on), None);
        assert_eq!(of("/bin/node (deleted)", ""), Some(Jit::V8));
    }
}
