//! Instructions of Intel APX. The encodings are LLVM's.

use runlag_decode::{Instruction, Isa, scan};

use crate::harness::{Code, Fixture, packets};

/// Each with its bytes, and what the trace has to know of it.
const INSTRUCTIONS: &[(&str, &str, &str)] = &[
    ("movq %r16, %r17", "d55889c1", ""),
    ("movabsq $1234605616436508552, %r31", "d519bf8877665544332211", ""),
    ("addw $4660, 8(%r20,%r21,4)", "66d5308144ac083412", ""),
    ("movzbl 4096(%r18), %r19d", "d5d0b69a00100000", ""),
    ("btq $3, %r25", "d599bae103", ""),
    ("lock xaddq %r16, %fs:(%r17)", "64f0d5d8c101", ""),
    ("pushp %rbx", "d50853", ""),
    ("jmpq *%r16", "d510ffe0", "Jump"),
    ("callq *16(%r29)", "d511ff5510", "Call"),
    ("jmpabs $4660", "d500a13412000000000000", "Jump"),
    ("ptwriteq %r16", "f3d598aee0", "PtWrite"),
    ("movq %r16, %cr3", "d59022d8", "WriteCr3"),
    ("push2p %r16, %rbp", "62fcd418fff0", ""),
    ("addq %r16, 4096(%rip), %r17", "62e4f410010500100000", ""),
    ("{nf} subw $4660, %ax, %bx", "62f4651c81e83412", ""),
    ("{nf} imulq $74565, (%r20), %rax", "62fcfc0c69042445230100", ""),
    ("shldq $5, %rax, %rbx, %rcx", "62f4f41824c305", ""),
    ("ctestel {dfv=of} $74565, 256(,%r17,8)", "62f44004f704cd0001000045230100", ""),
    ("ctesteb {dfv=} $1, %al", "62f40404f6c001", ""),
    ("notq %rax, %rbx", "62f4e418f7d0", ""),
    ("ccmpeq {dfv=zf} $1, 8(%rsp)", "62f49404837c240801", ""),
    ("rorxq $7, %r16, %r17", "62ebff08f0c807", ""),
    ("vpshufd $1, (%r16,%r17), %zmm0", "62f9794870040801", ""),
    ("kmovq %r16, %k1", "62f9ff0892c8", ""),
    ("urdmsr $4660, %r16", "62ff7f08f8c034120000", ""),
];

fn bytes(hex: &str) -> Vec<u8> {
    packets(&format!("raw:{hex}"))
}

fn classify(code: &[u8]) -> Vec<(usize, String)> {
    let mut found = Vec::new();
    scan(Isa::X86_64.into(), 0x1000, code, |Instruction { len, branch, special }| {
        let kind = match (branch, special) {
            (Some(branch), _) if branch.target.is_none() => format!("{:?}", branch.kind),
            (Some(_), _) => "direct".into(),
            (None, Some(special)) => format!("{special:?}"),
            (None, None) => String::new(),
        };
        found.push((len.into(), kind));
        true
    });
    found
}

#[test]
fn each_has_its_length_and_kind_and_none_is_found_in_too_few_bytes() {
    for (text, hex, kind) in INSTRUCTIONS {
        let code = bytes(hex);
        let with_return = [(code.len(), kind.to_string()), (1, "Return".into())];
        assert_eq!(classify(&[&code[..], &[0xc3]].concat()), with_return, "{text}");
        assert_eq!(classify(&code), with_return[..1], "{text}");
        (0..code.len()).for_each(|len| assert_eq!(classify(&code[..len]), [], "{text}"));
    }
}

#[test]
fn rex2_before_a_direct_branch_or_another_prefix_is_no_instruction() {
    for hex in ["d5007400", "d500e800000000", "d5808400000000", "d5006690", "d5004890"] {
        assert_eq!(classify(&bytes(hex)), [], "{hex}");
    }
}

#[test]
fn a_direct_branch_behind_them_has_its_target() {
    let code = Code::new(0x1000).bytes(&bytes("d55889c1")).call(0x1100).syscall().at(0x1100).ret();
    assert_eq!(Fixture::new(&[&code]).flow("start:1000 T pgd"), "1000-1009 1100-1101 1009-100b");
}

proptest::proptest! {
    #[test]
    fn no_bytes_behind_these_prefixes_give_an_impossible_length(
        prefix in proptest::sample::select(&["d5", "62", "66f3d5", "646762"][..]),
        rest: Vec<u8>,
    ) {
        let code = [bytes(prefix), rest].concat();
        let lens = Vec::from_iter(classify(&code).into_iter().map(|(len, _)| len));
        assert!(lens.iter().all(|len| (1..=15).contains(len)));
        assert!(lens.iter().sum::<usize>() <= code.len());
    }
}
