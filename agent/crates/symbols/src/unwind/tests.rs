//! Unwinds this program's own stack.

use std::cell::Cell;
use std::hint::black_box;
use std::io::Write;
use std::os::unix::fs::FileExt;

use super::*;
use crate::{Process, VersionedFile};

struct Ours {
    process: Process,
    /// Stands in for every file.
    substitute: Option<Arc<CodeFile>>,
}

impl AddressSpace for Ours {
    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        self.process.mapping_at(address)
    }

    fn file(&self, mapping: &Mapping) -> Option<Arc<CodeFile>> {
        let own = || Some(CodeFile::open(self.process.open_versioned(mapping)?.into()).into());
        self.substitute.clone().or_else(own)
    }

    fn jit(&self) -> Option<Jit> {
        None
    }
}

fn ours() -> Ours {
    Ours { process: Process::read(std::process::id()).unwrap(), substitute: None }
}

/// The registers that unwinding starts from, and the stack from there on.
#[inline(never)]
#[expect(unsafe_code)]
fn capture() -> (Registers, Vec<u8>) {
    let (pc, sp, fp): (u64, u64, u64);
    // SAFETY: it only reads registers.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("lea {}, [rip]", "mov {}, rsp", "mov {}, rbp", out(reg) pc, out(reg) sp, out(reg) fp);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("adr {}, .", "mov {}, sp", "mov {}, x29", out(reg) pc, out(reg) sp, out(reg) fp);
    }
    let mut stack = vec![0; 64 << 10];
    let read = std::fs::File::open("/proc/self/mem").unwrap().read_at(&mut stack, sp).unwrap();
    stack.truncate(read);
    let mut registers = Registers::unknown(Arch::NATIVE, pc);
    registers.set(Arch::NATIVE.stack_pointer(), Some(sp));
    registers.set(Arch::NATIVE.frame_pointer(), Some(fp));
    (registers, stack)
}

#[inline(never)]
fn nested(depth: &Cell<u32>) -> (Registers, Vec<u8>) {
    let captured =
        if depth.replace(depth.get().wrapping_sub(1)) == 0 { capture() } else { nested(depth) };
    black_box(depth);
    black_box(captured)
}

fn unwind(registers: Registers, stack: &[u8], space: &Ours) -> UserStack {
    let stack_start = registers.sp().unwrap();
    Unwinder::default()
        .unwind(&Snapshot { registers, stack_start, stack, code: &[], chain: &[] }, space)
}

#[test]
fn a_whole_copy_reaches_the_entry_point_and_a_part_gives_the_same_frames_and_is_cut() {
    let ((registers, stack), space) = (nested(&Cell::new(5)), ours());
    let whole = unwind(registers, &stack, &space);
    assert!(!whole.is_cut, "{whole:x?}");
    assert_eq!(whole.addresses[2..7], [whole.addresses[2]; 5]);
    assert_ne!(whole.addresses[7], whole.addresses[2]);
    for len in (0..1024).step_by(40) {
        let part = unwind(registers, &stack[..len], &space);
        assert!(part.is_cut && whole.addresses.starts_with(&part.addresses), "{part:x?}");
    }
}

#[test]
fn a_file_that_is_truncated_after_it_was_opened_cuts_the_stack() {
    let (registers, stack) = nested(&Cell::new(0));
    let mut copy = tempfile::tempfile().unwrap();
    copy.write_all(&std::fs::read("/proc/self/exe").unwrap()).unwrap();
    let file = CodeFile::open(VersionedFile::new(copy.try_clone().unwrap()).unwrap().into());
    let space = Ours { substitute: Some(file.into()), ..ours() };
    assert!(unwind(registers, &stack, &space).addresses.len() > 2);
    copy.set_len(100).unwrap();
    let cut = UserStack { addresses: vec![registers.pc], is_cut: true };
    assert_eq!(unwind(registers, &stack, &space), cut);
}

#[test]
fn frame_pointers_are_not_followed_from_a_function_that_has_not_set_one() {
    let entry = capture as *const () as u64;
    let stack = Unwinder::default().check_chain(&[entry, entry + 1, entry + 1], &ours());
    assert_eq!(stack, UserStack { addresses: vec![entry], is_cut: true });
}
