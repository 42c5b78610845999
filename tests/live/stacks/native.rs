//! Code without frame pointers, on every kernel and architecture.

#![allow(unsafe_code)]

use std::fs::File;
use std::hint::black_box;
use std::io::Read;

use anyhow::{Context, Result};
use runlag_testkit::agent::Agent;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{Process, monotonic_ns, named, nap_on};
use rustix::process::Signal;

use super::{Stacks, has, has_calls, is_whole};
use crate::scene::{alone, ended_incident, ms, start};

unsafe extern "C" {
    /// Each calls `work` with nonsense in the frame pointer. Only the first is in `.eh_frame`.
    safe fn described_caller(work: extern "C" fn());
    safe fn undescribed_caller(work: extern "C" fn());
}

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".globl described_caller, undescribed_caller",
    ".type described_caller, @function; .type undescribed_caller, @function",
    "described_caller: .cfi_startproc",
    "push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
    "mov ebp, 1; call rdi; pop rbp; .cfi_def_cfa_offset 8; ret",
    ".cfi_endproc; .size described_caller, . - described_caller",
    "undescribed_caller: push rbp; call rdi; pop rbp; ret",
    ".size undescribed_caller, . - undescribed_caller",
);

#[cfg(target_arch = "aarch64")]
std::arch::global_asm!(
    ".globl described_caller, undescribed_caller",
    ".type described_caller, @function; .type undescribed_caller, @function",
    "described_caller: .cfi_startproc",
    "stp x30, x29, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset x30, -16; .cfi_offset x29, -8",
    "mov x29, 1; blr x0; ldp x30, x29, [sp], 16",
    ".cfi_def_cfa_offset 0; .cfi_restore x30; .cfi_restore x29; ret",
    ".cfi_endproc; .size described_caller, . - described_caller",
    "undescribed_caller: stp x30, x29, [sp, -16]!; blr x0; ldp x30, x29, [sp], 16; ret",
    ".size undescribed_caller, . - undescribed_caller",
);

#[inline(never)]
extern "C" fn compute() {
    loop {
        black_box(0);
    }
}

#[inline(never)]
extern "C" fn read_the_clock() {
    loop {
        black_box(monotonic_ns());
    }
}

#[inline(never)]
extern "C" fn read_zeros() {
    let (mut zeros, mut buffer) = (File::open("/dev/zero").unwrap(), vec![0; 1 << 20]);
    loop {
        zeros.read_exact(&mut buffer).unwrap();
    }
}

#[inline(never)]
extern "C" fn raise_a_signal() {
    extern "C" fn handle_a_signal() {
        described_caller(compute);
        black_box(1);
    }
    // SAFETY: the handler only computes.
    unsafe {
        libc::signal(libc::SIGUSR1, handle_a_signal as *const () as usize);
        black_box(libc::raise(libc::SIGUSR1));
    }
}

#[inline(never)]
fn outer_work(caller: extern "C" fn(extern "C" fn()), work: extern "C" fn()) {
    caller(work);
    black_box(2);
}

/// Has a blocker that does `work` keep a victim from its CPU, and gives both once that is over.
fn stage(work: impl FnOnce()) -> Result<(Process, Process, Cgroup)> {
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let blocker = named("blocker").on(1).real_time(5).spawn(|| {
        // On Armv8.0, eBPF cannot read a page that the process has not touched since its fork.
        drop(black_box(std::backtrace::Backtrace::force_capture()));
        work();
    })?;
    blocker.run_for(ms(400))?;
    blocker.signal(Signal::STOP)?;
    victim.run_for(ms(1) / 100)?;
    Ok((victim, blocker, home))
}

/// The main stacks of the victim's blocker, from when it had begun with the function `name`.
fn stacks_of(agent: &Agent, victim: &Process, name: &str) -> Result<Stacks> {
    let incident = ended_incident(agent, victim, ms(300))?;
    let mut stacks = Vec::new();
    for stack in incident["blockers"][0]["stacks"].as_array().context("no stacks")? {
        let mut frames: Vec<String> = serde_json::from_value(stack["frames"].clone())?;
        frames.reverse();
        stacks.push((frames, stack["share"].as_f64().context("no share")?));
    }
    Ok(Stacks(stacks).only(|frames| has(frames, name)))
}

fn start_agent(flags: &[&str]) -> Result<Agent> {
    let agent = start(flags)?;
    agent.pin_threads(|_| 0)?;
    Ok(agent)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn stacks_are_whole_without_frame_pointers_and_through_the_vdso_the_kernel_and_signals()
-> Result<()> {
    let (_alone, agent) = (alone(), start_agent(&[])?);
    let is_in_clock = |frames: &[String]| {
        frames.iter().any(|it| it.contains("vdso") || it.contains("__kernel_clock"))
    };
    type Check<'a> = &'a dyn Fn(&[String]) -> bool;
    let scenes: [(&str, extern "C" fn(), Check); 4] = [
        ("compute", compute, &|_| true),
        ("read_the_clock", read_the_clock, &is_in_clock),
        ("read_zeros", read_zeros, &|frames| has(frames, "vfs_read")),
        ("raise_a_signal", raise_a_signal, &|frames| {
            has_calls(frames, &["handle_a_signal", "described_caller", "compute"])
        }),
    ];
    let staged = scenes.iter().map(|&(_, work, _)| stage(|| outer_work(described_caller, work)));
    let staged = staged.collect::<Result<Vec<_>>>()?;
    let undescribed = stage(|| outer_work(undescribed_caller, compute))?;
    for ((name, _, is_there), (victim, ..)) in scenes.into_iter().zip(&staged) {
        let stacks = stacks_of(&agent, victim, name)?;
        let is_true = |it: &[String]| {
            is_whole(it) && has_calls(it, &["outer_work", "described_caller", name])
        };
        assert!(
            stacks.share(is_true) == 1.0 && stacks.share(is_there) > 0.0,
            "{name}: {stacks:#?}"
        );
    }
    assert!(agent.scrape()?.value(r#"runlag_stack_samples_total{stack="whole"}"#) >= 4.0);

    // Its frame pointer leads to a true frame, but not to its caller.
    let stacks = stacks_of(&agent, &undescribed.0, "compute")?;
    let is_cut_there =
        |it: &[String]| !is_whole(it) && has_calls(&it[1..3], &["undescribed_caller", "compute"]);
    assert_eq!(stacks.share(is_cut_there), 1.0, "{stacks:#?}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_without_copies_a_stack_ends_where_frame_pointers_do() -> Result<()> {
    let (_alone, agent) = (alone(), start_agent(&["--copy-stacks", "off"])?);
    let staged = stage(|| outer_work(described_caller, compute))?;
    let stacks = stacks_of(&agent, &staged.0, "compute")?;
    assert_eq!(stacks.share(|it| !is_whole(it) && !has(it, "outer_work")), 1.0, "{stacks:#?}");
    Ok(())
}
