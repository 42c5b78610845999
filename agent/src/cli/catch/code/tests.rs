use runlag_capture::calls::{OpenCall, ProbeSite};

use super::{Arch, Function, Plan, Program, Unprobeable};

const ENTRY: u64 = ProbeSite::ENTRY;
const TAIL_ENTRY: u64 = ProbeSite::TAIL_ENTRY;
const JUMP: u64 = ProbeSite::JUMP;
const INDIRECT_JUMP: u64 = ProbeSite::INDIRECT_JUMP;
const NOT_TAKEN: u64 = ProbeSite::NOT_TAKEN;
const RETURN: u64 = ProbeSite::RETURN;

const FIRST: u64 = 0x1000;
const SECOND: u64 = 0x1040;
const PLT: u64 = 0x1080;
const SLOT: u64 = 0x2010;

/// Up to three functions, at the addresses above. The slot leads to the second.
struct Sample(Arch, Vec<Vec<u8>>);

impl Program for Sample {
    fn function_at(&self, address: u64) -> Result<Function<'_>, Unprobeable> {
        let mut functions = [FIRST, SECOND, PLT].into_iter().zip(&self.1).map(|(start, code)| {
            Function { arch: self.0, start, code, is_cold_part: false, is_plt: start == PLT }
        });
        functions.find(|function| function.contains(address)).ok_or(Unprobeable::NoBounds)
    }

    fn pointer_at(&self, address: u64) -> Option<u64> {
        (address == SLOT).then_some(SECOND)
    }

    fn linked_functions(&self, slot: u64) -> Vec<u64> {
        self.pointer_at(slot).into_iter().collect()
    }
}

impl Sample {
    fn x86(functions: &[&[u8]]) -> Self {
        Self(Arch::X86_64, functions.iter().map(|code| code.to_vec()).collect())
    }

    fn arm64(functions: &[&[u32]]) -> Self {
        let bytes = |code: &&[u32]| code.iter().flat_map(|word| word.to_le_bytes()).collect();
        Self(Arch::Arm64, functions.iter().map(bytes).collect())
    }

    fn plan(&self) -> Result<Plan, Unprobeable> {
        let mut plan = Plan::new(false);
        plan.add_entry(self, FIRST)?;
        plan.follow_tail_calls(self);
        Ok(plan)
    }

    /// Each probe's distance from the first function, and its roles.
    fn probes(&self) -> Vec<(u64, u64)> {
        let sites = self.plan().unwrap().sites;
        assert!(sites.values().all(|site| !site.has_return_probe));
        sites.iter().map(|(address, site)| (address - FIRST, site.probe.roles)).collect()
    }
}

#[test]
fn a_tail_call_is_followed_through_the_plt() {
    // jmp PLT; nop, ret; jmp *SLOT(%rip)
    let x86 = Sample::x86(&[b"\xeb\x7e", b"\x90\xc3", b"\xff\x25\x8a\x0f\0\0"]);
    assert_eq!(x86.probes(), [(0, ENTRY | JUMP), (0x40, TAIL_ENTRY), (0x41, RETURN)]);
    // b PLT; ret; adrp x16, ldr x17, add x16, br x17
    let plt = [0xb000_0010, 0xf940_0a11, 0x9100_4210, 0xd61f_0220];
    let arm64 = Sample::arm64(&[&[0x1400_0020], &[0xd65f_03c0], &plt]);
    assert_eq!(arm64.probes(), [(0, ENTRY | JUMP), (0x40, TAIL_ENTRY | RETURN)]);
    for sample in [x86, arm64] {
        assert_eq!(sample.plan().unwrap().sites[&FIRST].probe.next, SECOND);
    }
}

#[test]
fn a_jump_to_unknown_code_marks_the_call() {
    let plan = Sample::x86(&[b"\xeb\x7e"]).plan().unwrap();
    assert_eq!(plan.sites[&FIRST].probe.next, OpenCall::UNPROBED);
}

#[test]
fn a_loop_to_the_start_is_probed_on_both_of_its_paths() {
    // dec %edi; jne FIRST; ret
    let probes = Sample::x86(&[b"\xff\xcf\x75\xfc\xc3"]).probes();
    assert_eq!(probes, [(0, ENTRY), (2, JUMP), (4, NOT_TAKEN | RETURN)]);
}

#[test]
fn data_within_a_function_gets_no_probe() {
    // nop; ret; data
    assert_eq!(Sample::x86(&[b"\x90\xc3\xc3\xc3"]).probes(), [(0, ENTRY), (1, RETURN)]);
    // lea data(%rip),%rax; jmp *%rsi; data
    let probes = Sample::x86(&[b"\x48\x8d\x05\x02\0\0\0\xff\xe6\xc3"]).probes();
    assert_eq!(probes, [(0, ENTRY), (7, INDIRECT_JUMP)]);
    // ldr w0, data; br x1; data
    let probes = Sample::arm64(&[&[0x1800_0040, 0xd61f_0020, 0xd65f_03c0]]).probes();
    assert_eq!(probes, [(4, ENTRY | INDIRECT_JUMP)]);
}

#[test]
fn a_return_inside_another_instruction_gets_no_probe() {
    // jne into the next; mov $0xc3,%al; ret
    assert_eq!(Sample::x86(&[b"\x75\x01\xb0\xc3\xc3"]).probes(), [(0, ENTRY), (4, RETURN)]);
}

#[test]
fn a_switch_within_a_frame_is_searched_but_not_probed() {
    // push %rbx; jmp *%rax; pop %rbx; ret
    assert_eq!(Sample::x86(&[b"\x53\xff\xe0\x5b\xc3"]).probes(), [(0, ENTRY), (4, RETURN)]);
    // stp x29, x30, [sp, #-16]!; br x1; ldp x29, x30, [sp], #16; ret
    let arm64 = Sample::arm64(&[&[0xa9bf_7bfd, 0xd61f_0020, 0xa8c1_7bfd, 0xd65f_03c0]]);
    assert_eq!(arm64.probes(), [(0, ENTRY), (12, RETURN)]);
}

#[test]
fn instructions_that_the_kernel_mishandles_get_no_probe() {
    // vpor %xmm1,%xmm0,%xmm0; ret
    assert_eq!(Sample::x86(&[b"\xc5\xf9\xeb\xc1\xc3"]).probes(), [(4, ENTRY | RETURN)]);
    // pushf; pop %rax; ret
    assert_eq!(Sample::x86(&[b"\x9c\x58\xc3"]).plan().err(), Some(Unprobeable::FirstInstruction));
    // mov x0, x1; retaa
    let authenticated = Sample::arm64(&[&[0xaa01_03e0, 0xd65f_0bff]]);
    assert_eq!(authenticated.plan().err(), Some(Unprobeable::NoReturn));
    // mov x0, x1; ldxr w2, [x0]; cbz w2, SECOND; stxr w3, w2, [x0]; ret
    let atomic = [0xaa01_03e0, 0x885f_7c02, 0x3400_01c2, 0x8803_7c02, 0xd65f_03c0];
    assert_eq!(Sample::arm64(&[&atomic, &[0xd65f_03c0]]).probes(), [(0, ENTRY), (16, RETURN)]);
}
