//! A miniature x86-64 kernel. QEMU's user mode runs no kernel, so this one stands in: it has
//! Linux's names and its shape of system call, interrupt, idle loop and context switch.

use std::fmt::Write;

use crate::run::{Arch, Block};

pub const BASE: u64 = 0xffff_ffff_8100_0000;
/// Each step is one block of this size: padding, and then its branch.
const STEP_SIZE: u64 = 16;
const NOP5: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];
/// The function that starts by writing CR3.
pub const LOADS_PAGE_TABLE: &str = "switch_mm";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Call(&'static str),
    Jump(&'static str),
    /// A conditional branch over the next step.
    OnlyIf(Condition),
    /// A no-op that text pokes turn into a call and back.
    Probe(&'static str),
    Return,
    Sysret,
    Iret,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Switching,
    /// Only one CPU patches and runs the probe, so none can meet it half patched.
    FirstCpu,
}

use Condition::{FirstCpu, Switching};
use Step::{Call, Iret, Jump, OnlyIf, Probe, Return, Sysret};

const FUNCTIONS: &[(&str, &[Step])] = &[
    ("entry_SYSCALL_64", &[Call("do_syscall_64"), Sysret]),
    (
        "do_syscall_64",
        &[
            Call("spin_lock"),
            OnlyIf(FirstCpu),
            Call("sys_probed"),
            OnlyIf(Switching),
            Call("schedule"),
            Call("spin_lock"),
            Return,
        ],
    ),
    ("sys_probed", &[Probe("probe_handler"), Return]),
    ("probe_handler", &[Return]),
    ("spin_lock", &[Return]),
    ("asm_sysvec_apic_timer_interrupt", &[Call("sysvec_apic_timer_interrupt"), Iret]),
    (
        "sysvec_apic_timer_interrupt",
        &[
            Call("spin_lock"),
            OnlyIf(FirstCpu),
            Call("text_poke"),
            OnlyIf(Switching),
            Call("schedule"),
            Return,
        ],
    ),
    ("text_poke", &[Return]),
    ("schedule", &[Call("__schedule"), Return]),
    (
        "__schedule",
        &[
            Call("spin_lock"),
            Call("__perf_event_task_sched_out"),
            Call(LOADS_PAGE_TABLE),
            Call("__switch_to_asm"),
            Call("finish_task_switch"),
            Return,
        ],
    ),
    ("__perf_event_task_sched_out", &[Return]),
    (LOADS_PAGE_TABLE, &[Return]),
    ("__switch_to_asm", &[Jump("__switch_to")]),
    ("__switch_to", &[Return]),
    ("finish_task_switch", &[Call("__perf_event_task_sched_in"), Call("spin_lock"), Return]),
    ("__perf_event_task_sched_in", &[Return]),
    ("ret_from_fork_asm", &[Call("finish_task_switch"), Iret]),
    ("do_idle", &[Call("default_idle"), Call("schedule"), Jump("do_idle")]),
    ("default_idle", &[Call("spin_lock"), Return]),
];

/// Every step in address order, with the name of the function that it begins.
pub fn steps() -> impl Iterator<Item = (Option<&'static str>, Step)> {
    FUNCTIONS.iter().flat_map(|(name, steps)| {
        steps.iter().enumerate().map(|(index, step)| ((index == 0).then_some(*name), *step))
    })
}

/// The index of a function's first step.
pub fn entry(function: &str) -> usize {
    steps().position(|(name, _)| name == Some(function)).expect("the kernel has this function")
}

/// The step before which an idle CPU waits.
pub fn idle() -> usize {
    entry("default_idle") + 1
}

pub fn address(step: usize) -> u64 {
    BASE + step as u64 * STEP_SIZE
}

/// The bytes of a call or jump at the end of step `index`.
fn relative(opcode: u8, index: usize, function: &str) -> [u8; 5] {
    let [a, b, c, d, ..] = address(entry(function)).wrapping_sub(address(index + 1)).to_le_bytes();
    [opcode, a, b, c, d]
}

fn instructions(index: usize, step: Step) -> Vec<Vec<u8>> {
    let branch = match step {
        Call(function) => relative(0xe8, index, function).to_vec(),
        Jump(function) => relative(0xe9, index, function).to_vec(),
        OnlyIf(_) => vec![0x74, STEP_SIZE as u8],
        Probe(_) => NOP5.to_vec(),
        Return => vec![0xc3],
        Sysret => vec![0x48, 0x0f, 0x07],
        Iret => vec![0x48, 0xcf],
    };
    let mut code = vec![NOP5.to_vec(); 2];
    if index == entry(LOADS_PAGE_TABLE) {
        code[0] = vec![0x0f, 0x22, 0xd8];
    }
    let padding = STEP_SIZE as usize - code.concat().len() - branch.len();
    code.resize(code.len() + padding, vec![0x90]);
    code.push(branch);
    code
}

pub fn block(index: usize, step: Step) -> Block {
    let code = instructions(index, step);
    let code: Vec<_> = code.iter().map(Vec::as_slice).collect();
    Block::new(Arch::X86_64, address(index), &code, None)
}

/// The probe's step, and its bytes when off and when on.
pub fn probe() -> (usize, [[u8; 5]; 2]) {
    let index = entry("sys_probed");
    (index, [NOP5, relative(0xe8, index, "probe_handler")])
}

/// The code, with the probe off.
pub fn text() -> Vec<u8> {
    steps().enumerate().flat_map(|(index, (_, step))| instructions(index, step).concat()).collect()
}

pub fn kallsyms() -> String {
    let mut text = format!("{BASE:x} T _text\n{BASE:x} T _stext\n");
    for (name, _) in FUNCTIONS {
        writeln!(text, "{:x} T {name}", address(entry(name))).expect("strings grow");
    }
    text + &format!("{:x} T _etext\n", address(steps().count()))
}

/// An ELF core file of the code, as /proc/kcore is.
pub fn kcore() -> Vec<u8> {
    let (text, text_offset) = (text(), 4096);
    let size = text.len().next_multiple_of(4096) as u64;
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x04\0\x3e\0\x01\0\0\0".to_vec();
    // No entry point, one program header, no sections.
    file.extend([0u64, 64, 0].map(u64::to_le_bytes).as_flattened());
    file.extend([0u16, 0, 64, 56, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened());
    // A loadable segment with every permission.
    let segment = [1 | 7 << 32, text_offset, BASE, 0, size, size, 4096];
    file.extend(segment.map(u64::to_le_bytes).as_flattened());
    file.resize(text_offset as usize, 0);
    file.extend(text);
    file.resize((text_offset + size) as usize, 0xcc);
    file
}
