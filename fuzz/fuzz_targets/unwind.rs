//! Any bytes as an ELF file, and as the registers and the stack of a thread that runs it.

#![no_main]

use std::sync::Arc;

use runlag_symbols::{
    AddressSpace, Arch, Binary, CodeFile, Jit, Mapping, Registers, Snapshot, Unwinder,
};

struct Space(Mapping, Arc<CodeFile>, Option<Jit>);

impl AddressSpace for Space {
    fn mapping_at(&self, _: u64) -> Option<&Mapping> {
        Some(&self.0)
    }

    fn file(&self, _: &Mapping) -> Option<Arc<CodeFile>> {
        Some(self.1.clone())
    }

    fn jit(&self) -> Option<Jit> {
        self.2
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((file, stack)) = bytes.split_last_chunk::<768>() else { return };
    let words = Vec::from_iter(stack.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
    let arch = if file.get(18) == Some(&183) { Arch::Arm64 } else { Arch::X86_64 };
    let jit = [None, Some(Jit::V8), Some(Jit::HotSpot)][usize::from(stack[767]) % 3];
    let code = CodeFile::of_binary(&Binary::from_bytes(file.to_vec()));
    let space = Space(Mapping { span: 0..u64::MAX, ..Mapping::default() }, code.into(), jit);
    let (mut unwinder, mut registers) = (Unwinder::default(), words[..33].to_vec());
    for pc in (1..file.len() as u64).step_by(61) {
        (registers[16], registers[32]) = (pc, pc);
        let registers = Registers::from_pt_regs(arch, &registers).unwrap();
        let (stack_start, chain) = (registers.sp().unwrap(), &words[90..]);
        unwinder.unwind(
            &Snapshot { registers, stack_start, stack, code: &stack[740..], chain },
            &space,
        );
    }
});
