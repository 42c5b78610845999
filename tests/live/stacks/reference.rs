//! Others' programs: each recorded sample against perf's unwinder, and the agent's own samples.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use runlag_perfdata::{Reader, kind};
use runlag_schedfile::SharedStacks;
use runlag_symbols::Address;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::programs::{self, Program};
use runlag_testkit::tools;
use runlag_testkit::workload::{named, spin_on};

use super::{Stacks, has, has_calls, is_whole};
use crate::scene::{RUNLAG, alone, ms, start, stdout};

fn perf(folder: &Path) -> Result<Command> {
    let mut perf = Command::new(tools::perf()?);
    perf.current_dir(folder).env("PERF_BUILDID_DIR", folder.join("builds"));
    Ok(perf)
}

/// By time, the offsets in their files of each sample's user frames, as perf finds them.
fn unwound_by_perf(folder: &Path, comm: &str) -> Result<HashMap<u64, Vec<u64>>> {
    let flags = "script -i perf.data --no-inline --ns --max-stack 300 -F comm,time,ip".split(' ');
    let mut samples = HashMap::new();
    for sample in stdout(perf(folder)?.args(flags))?.split_terminator("\n\n") {
        let mut lines = sample.trim().lines();
        let (name, time) =
            lines.next().and_then(|it| it.trim().rsplit_once(' ')).context("no time")?;
        let frames = lines.filter_map(|line| u64::from_str_radix(line.trim(), 16).ok());
        if name.starts_with(comm) {
            let user = frames.filter(|&frame| frame < 1 << 56);
            samples.insert(time.replace(['.', ':'], "").parse()?, user.collect());
        }
    }
    Ok(samples)
}

/// perf must agree on every frame that both find.
fn compare_with_perf(program: &Program, folder: &Path, seconds: &str) -> Result<()> {
    let record = "record -q -o perf.data -e cpu-clock -F 499 --call-graph dwarf,65528 -m 8M -- \
                  env UNSTRIPPED=unstripped timeout";
    perf(folder)?.args(record.split(' ')).args([seconds, "sh", "work"]).output()?;
    let reference = unwound_by_perf(folder, program.comm)?;

    let mut reader = Reader::open(&folder.join("perf.data"))?;
    let attr = reader.header().attrs()[0].clone();
    let shared = SharedStacks::new(reader.header(), &attr, 1000, None);
    let (mut stacks, mut numbers) = (shared.lock(), Vec::new());
    while let Some(record) = reader.next_record()? {
        let time = record.sample_id()?.time.unwrap_or(0);
        if record.kind != kind::SAMPLE {
            stacks.observe(time, &record.parse()?);
        } else if let Some(frames) = reference.get(&time) {
            numbers.push((stacks.number(&record.sample(&attr)?, record.header.endian), frames));
        }
    }
    let (mut whole, mut whole_by_perf, mut compared) = (0, 0, 0);
    for &(number, theirs) in &numbers {
        let (frames, is_cut) = stacks.frames(number);
        let ours = Vec::from_iter(frames.iter().filter_map(|frame| match *frame {
            Address::Mapped { address, mapping, .. } => Some([mapping.offset_of(address), address]),
            _ => None,
        }));
        // Versions of perf differ in whether a caller's address is in its call or after it.
        let is_same =
            |(ours, theirs): (&[u64; 2], &u64)| ours.iter().any(|it| it.abs_diff(*theirs) <= 1);
        assert!(
            ours.iter().zip(theirs).all(is_same),
            "{}: {ours:x?} against {theirs:x?}",
            program.comm
        );
        compared += ours.len().min(theirs.len());
        whole += usize::from(!is_cut);
        whole_by_perf += usize::from(theirs.len() >= ours.len() && !is_cut);
    }
    let (comm, samples) = (program.comm, numbers.len());
    println!(
        "{comm}: of {samples} recorded, {whole} whole, {whole_by_perf} by perf too; {compared} frames agree"
    );
    assert!(samples >= 20 && whole * 100 >= samples * 95 && compared > 2 * samples);
    Ok(())
}

fn sample_live(program: &Program, folder: &Path, milliseconds: u64) -> Result<Stacks> {
    let (agent, home) = (start(&["--sample-rate", "199"])?, Cgroup::scratch()?);
    let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    let _started = Program::start(folder, 1)?;
    victim.run_for(ms(milliseconds))?;
    let stacks = Stacks::read(&agent, &home.path, |comm| comm.starts_with(program.comm))?;
    let whole = stacks.share(is_whole);
    let named = stacks.share(|frames| !frames[frames.len() - 1].starts_with('['));
    println!(
        "{}: live, {:.1}% whole, {:.1}% with a named innermost frame",
        program.comm,
        100.0 * whole,
        100.0 * named
    );
    assert!(whole >= 0.95, "{:#?}", stacks.only(|it| !is_whole(it)));
    Ok(stacks)
}

fn check(program: &Program) -> Result<Stacks> {
    let (_alone, folder) = (alone(), program.prepare()?);
    compare_with_perf(program, folder.path(), "3")?;
    sample_live(program, folder.path(), 2000)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_each_frame_of_xz_is_the_one_that_perf_finds() -> Result<()> {
    let (_alone, folder) = (alone(), programs::XZ.prepare()?);
    compare_with_perf(&programs::XZ, folder.path(), "1")
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_timehist_unwinds_what_perf_copied() -> Result<()> {
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    let record = "mount -t tracefs none /sys/kernel/tracing; \
                  exec $0 record -q -o perf.data -a -e sched:sched_switch --call-graph dwarf -m 8M -- sleep 0.1";
    let mut unshare = Command::new("unshare");
    stdout(unshare.args(["-m", "sh", "-c", record]).arg(tools::perf()?).current_dir(&folder))?;
    let mut timehist = Command::new(RUNLAG.path());
    timehist
        .args(["timehist", "-g", "--max-stack", "99", "-i"])
        .arg(folder.path().join("perf.data"));
    let text = stdout(&mut timehist)?;
    let sleep = text.lines().find(|line| line.contains("sleep[") && line.contains("do_nanosleep"));
    let sleep = sleep.with_context(|| text.clone())?;
    assert!(sleep.contains("__libc_start_main") && !sleep.contains("[callers"), "{sleep}");
    Ok(())
}

macro_rules! native {
    ($($test:ident: $program:ident,)*) => {$(
        #[test]
        #[ignore = "needs root: cargo xtask test --full"]
        fn $test() -> Result<()> {
            check(&programs::$program).map(drop)
        }
    )*};
}

native! {
    slow_host_only_xz: XZ,
    slow_host_only_gzip: GZIP,
    slow_host_only_python: PYTHON,
    slow_host_only_redis: REDIS,
    slow_host_only_postgres: POSTGRES,
    slow_host_only_go: GO,
}

#[test]
#[ignore = "needs root: cargo xtask test --full"]
fn slow_host_only_cc1_under_make() -> Result<()> {
    let folder = programs::CC1.prepare()?;
    let _alone = alone();
    compare_with_perf(&programs::CC1, folder.path(), "3")?;
    let stacks = sample_live(&programs::CC1, folder.path(), 1000)?;
    assert!(stacks.share(|it| has_calls(it, &["main", "toplev::main"])) > 0.9, "{stacks:#?}");
    Ok(())
}

/// perf cannot unwind generated code from a copy, so this checks only that stacks lead through it to
/// where the runtime enters it.
#[test]
#[ignore = "needs root: cargo xtask test --full"]
fn slow_host_only_node_and_java() -> Result<()> {
    if Command::new("node").arg("--version").output().is_err() {
        tools::apt_install(&["nodejs"])?;
    }
    for (program, entry) in
        [(programs::NODE, "Builtins_JSEntry"), (programs::JAVA, "JavaCalls::call_helper")]
    {
        let (_alone, folder) = (alone(), program.prepare()?);
        let stacks = sample_live(&program, folder.path(), 4000)?;
        let is_entered = |frames: &[String]| has(frames, entry);
        assert!(stacks.share(is_entered) > 0.8, "{stacks:#?}");
    }
    Ok(())
}
