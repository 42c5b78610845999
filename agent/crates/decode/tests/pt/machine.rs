//! Makes up a program, runs it, and writes down the trace that a CPU would.

use std::collections::BTreeMap;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::harness::Code;

const FUNCTIONS: u64 = 12;

#[derive(Clone, Copy)]
enum Op {
    Nop,
    Jcc(u64),
    Jmp(u64),
    Call(u64),
    /// To any later function.
    CallAny,
    JmpAny,
    Ret,
    Syscall,
}

pub struct Run {
    pub code: Code,
    pub trace: String,
    pub instructions: u64,
    /// How often each function was entered.
    pub entries: BTreeMap<String, u64>,
}

fn entry(function: u64) -> u64 {
    0x1000 + function * 0x100
}

/// Function 0 loops for ever. The others only call later ones, so that all of them return.
fn program(random: &mut TestRng) -> (Code, BTreeMap<u64, (Op, u64)>) {
    let (mut code, mut ops) = (Code::new(entry(0)), BTreeMap::new());
    for function in 0..FUNCTIONS {
        code = code.function(entry(function), &format!("f{function}"));
        let (len, is_leaf) = (
            random.random_range(if function == 0 { 8..12 } else { 1..7 }),
            function + 1 == FUNCTIONS,
        );
        let mut starts = Vec::new();
        for index in 0..len {
            starts.push(code.here);
            let later = entry(random.random_range(function + u64::from(!is_leaf)..FUNCTIONS));
            let op = match (index + 1 == len, random.random_range(0..8)) {
                _ if function == 0 && index == 0 => Op::CallAny,
                (true, _) if function == 0 => Op::Jmp(entry(0)),
                (true, 0) if !is_leaf => Op::Jmp(later),
                (true, 1) if !is_leaf => Op::JmpAny,
                (true, _) => Op::Ret,
                (_, 0 | 1) if !is_leaf => Op::Call(later),
                (_, 2) if !is_leaf => Op::CallAny,
                (_, 3..=5) => Op::Jcc(starts[random.random_range(0..starts.len())]),
                (_, 6) if random.random_ratio(1, 4) => Op::Syscall,
                _ => Op::Nop,
            };
            code = match op {
                Op::Nop => code.nop(),
                Op::Jcc(target) => code.jcc(target),
                Op::Jmp(target) => code.jmp(target),
                Op::Call(target) => code.call(target),
                Op::CallAny => code.call_rax(),
                Op::JmpAny => code.jmp_rax(),
                Op::Ret => code.ret(),
                Op::Syscall => code.syscall(),
            };
            ops.insert(starts[index], (op, code.here));
        }
    }
    (code, ops)
}

#[derive(Default)]
struct Encoder {
    text: String,
    bits: String,
    deferred: String,
}

impl Encoder {
    fn bit(&mut self, is_taken: bool) {
        self.bits.push(if is_taken { 'T' } else { 'N' });
        if self.bits.len() == 6 {
            self.packet(String::new());
        }
    }

    fn packet(&mut self, packet: String) {
        let [bits, deferred] = [&mut self.bits, &mut self.deferred].map(std::mem::take);
        self.text += &format!(" {bits} {deferred} {packet}");
    }
}

pub fn run(seed: u64, instructions: u64) -> Run {
    let random = &mut TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let (code, ops) = program(random);
    let (compresses, defers) = (random.random_ratio(3, 4), random.random_bool(0.5));
    let (mut out, mut entries) = (Encoder::default(), BTreeMap::from([("f0".to_owned(), 1)]));
    let (mut ip, mut stack, mut known, mut periods) = (entry(0), Vec::new(), 0, 1_u64);
    out.packet("psb tsc:100 tma:1 psbend pge:1000".into());
    for _ in 0..instructions {
        match random.random_range(0..200) {
            0 => {
                out.packet(format!(
                    "psb tsc:{:x} tma:{:x} mode:1 fup:{ip:x} psbend",
                    periods << 8,
                    periods & 0xffff
                ));
                known = 0;
            }
            1 => out.packet(format!("fup:{ip:x} pgd pge:{ip:x}")),
            2 => out.packet("raw:000000".into()),
            3..12 => {
                periods += 1;
                out.packet(format!("mtc:{:x}", periods & 0xff));
            }
            _ => {}
        }
        let ((op, next), function) = (ops[&ip], (ip - entry(0)) / 0x100);
        ip = match op {
            Op::Nop => next,
            Op::Jmp(target) | Op::Call(target) => target,
            Op::Jcc(target) => {
                let is_taken = random.random_ratio(1, 3);
                out.bit(is_taken);
                if is_taken { target } else { next }
            }
            Op::CallAny | Op::JmpAny => {
                let target = entry(random.random_range(function + 1..FUNCTIONS));
                out.deferred += &format!(" tip:{target:x}");
                if !defers || out.bits.is_empty() {
                    out.packet(String::new());
                }
                target
            }
            Op::Ret => {
                let target = stack.pop().unwrap();
                if compresses && known > 0 {
                    out.bit(true)
                } else {
                    out.packet(format!("tip:{target:x}"))
                }
                known = 0.max(known - 1);
                target
            }
            Op::Syscall => {
                out.packet(format!("pgd pge:{next:x}"));
                next
            }
        };
        if matches!(op, Op::Call(_) | Op::CallAny) {
            stack.push(next);
            known += 1;
        }
        if ip % 0x100 == 0 && (ip - entry(0)) / 0x100 != function {
            *entries.entry(format!("f{}", (ip - entry(0)) / 0x100)).or_default() += 1;
        }
    }
    out.packet(format!("fup:{ip:x} pgd"));
    Run { code, trace: out.text, instructions, entries }
}
