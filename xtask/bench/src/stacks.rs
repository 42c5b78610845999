//! What sampling, unwinding and naming cost on contended CPUs, beside `perf record --call-graph dwarf`.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runlag_testkit::agent::{Agent, Running};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::programs::{self, Program};
use runlag_testkit::tools;
use runlag_testkit::workload::{keep_on, named, spin_on};

use crate::agent::memory;
use crate::measure::once;

const WARM_UP: Duration = Duration::from_secs(3);
const SECONDS: u64 = 10;
const HERTZ: f64 = 49.0;

pub fn run(runlag: &Path) -> Result<()> {
    let cpus = std::thread::available_parallelism()?.get();
    let kinds = [programs::XZ, programs::CC1, programs::PYTHON, programs::GO];
    let folders = kinds.iter().map(Program::prepare).collect::<Result<Vec<_>>>()?;
    let start = |index: usize| Program::start(folders[index % kinds.len()].path(), index / 2);
    let load = (0..2 * cpus).map(start).collect::<Result<Vec<_>>>()?;
    let (without, ..) = agent_cost(runlag, "0")?;
    let (with, mib, whole) = agent_cost(runlag, "49")?;
    let scratch = tempfile::tempdir()?;
    let perf = perf_cost(scratch.path())?;
    drop(load);

    let idle = interruptions()?;
    let agent = Agent::start(runlag, &["--sample-rate", "997"])?;
    agent.pin_threads(|_| 0)?;
    let ours = (interruptions()? - idle) / 997.0;
    drop(agent);
    let mut record = perf_record(scratch.path(), "997", 6)?;
    let recorder = Running(record.stderr(Stdio::null()).spawn()?);
    sleep(Duration::from_secs(1));
    let theirs = (interruptions()? - idle) / 997.0;
    drop(recorder);

    println!(
        "| Of each CPU, at 49 Hz | In the kernel | In user space | In all |\n|---|--:|--:|--:|"
    );
    let mut totals = Vec::new();
    for (name, per_sample, cores) in [("runlag", ours, with - without), ("perf", theirs, perf)] {
        let (kernel, user) = (100.0 * per_sample * HERTZ, 100.0 * cores / cpus as f64);
        println!("| {name} | {kernel:.3}% | {user:.3}% | {:.3}% |", kernel + user);
        totals.push(kernel + user);
    }
    println!("\n| Measure | Result |\n|---|---|");
    println!("| perf's cost against runlag's | {:.1} times |", totals[1] / totals[0]);
    println!("| The agent without its maps | {mib:.1} MiB |");
    println!("| Whole stacks | {:.1}% |", 100.0 * whole);
    Ok(())
}

/// The cores that the agent uses, its MiB, and the share of stacks that were whole.
fn agent_cost(runlag: &Path, hertz: &str) -> Result<(f64, f64, f64)> {
    let agent = Agent::start(runlag, &["--sample-rate", hertz])?;
    sleep(WARM_UP);
    let (before, start) = (agent.scrape()?, Instant::now());
    sleep(Duration::from_secs(SECONDS));
    let (after, seconds) = (agent.scrape()?, start.elapsed().as_secs_f64());
    let used = after.value("process_cpu_seconds_total") - before.value("process_cpu_seconds_total");
    let whole = after.value(r#"runlag_stack_samples_total{stack="whole"}"#);
    Ok((used / seconds, memory(&agent)?.0, whole / after.total("runlag_stack_samples_total")))
}

/// With perf's default of 8 KiB for each stack.
fn perf_record(folder: &Path, hertz: &str, seconds: u64) -> Result<Command> {
    let mut record = Command::new("taskset");
    record
        .args(["-c", "0"])
        .arg(tools::perf()?)
        .current_dir(folder)
        .env("PERF_BUILDID_DIR", folder);
    record.args("record -q -a -N -e cpu-clock --call-graph dwarf -o perf.data -F".split(' '));
    record.args([hertz, "sleep", &seconds.to_string()]);
    Ok(record)
}

/// The cores that recording and reporting take.
fn perf_cost(folder: &Path) -> Result<f64> {
    let recording = once(&mut perf_record(folder, "49", SECONDS)?)?;
    let mut report = Command::new(tools::perf()?);
    report.args(["report", "--stdio", "--no-inline", "-i", "perf.data"]).current_dir(folder);
    Ok((recording.cpu + once(report.env("PERF_BUILDID_DIR", folder))?.cpu) / SECONDS as f64)
}

/// The share of its time that a task on a contended CPU loses to short interrupts, with 12 KiB of
/// stack in use.
fn interruptions() -> Result<f64> {
    let _rival = named("rival").on(1).spawn(spin_on)?;
    named("meter").on(1).measure(|| {
        let stack = std::hint::black_box([1_u8; 12 << 10]);
        let (mut last, mut lost, mut ran) = (Instant::now(), Duration::ZERO, Duration::ZERO);
        keep_on(Duration::from_secs(2), || {
            let gap = std::mem::replace(&mut last, Instant::now()).elapsed();
            if gap < Duration::from_micros(150) {
                ran += gap;
                if gap > Duration::from_micros(1) {
                    lost += gap;
                }
            }
        });
        std::hint::black_box(&stack);
        lost.div_duration_f64(ran)
    })
}

/// A program of 200 MB: 600,000 functions with long names, each in `.eh_frame`.
fn build_large(folder: &Path) -> Result<()> {
    let mut assembly = String::from(".section .note.GNU-stack,\"\"\n.text\n");
    for number in 0..600_000 {
        let name = format!("{}{number}", "one_of_the_many_functions_of_a_large_service_".repeat(2));
        writeln!(assembly, ".type {name},%function; {name}: .cfi_startproc; .skip 180; ret")?;
        writeln!(assembly, ".cfi_endproc; .size {name},.-{name}")?;
    }
    fs::write(folder.join("many.s"), assembly)?;
    let source = "__attribute__((noinline)) void busy(void) { for (volatile int n;;) n++; }
        int main(void) { busy(); }";
    fs::write(folder.join("main.c"), source)?;
    tools::apt_install(&["gcc", "libc6-dev"])?;
    once(Command::new("cc").args(["-O2", "many.s", "main.c", "-o", "large"]).current_dir(folder))
        .map(drop)
}

/// The agent shares CPU 0 with a task that wakes every millisecond, while the program delays another.
pub fn first_sight(runlag: &Path) -> Result<()> {
    let (folder, home) = (tempfile::tempdir()?, Cgroup::scratch()?);
    build_large(folder.path())?;
    let large = folder.path().join("large");
    let agent = Agent::start(runlag, &[])?;
    agent.pin_threads(|_| 0)?;
    let process = format!("/proc/{}", agent.process.0.id());
    let _victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    fs::write(format!("{process}/clear_refs"), "5")?;
    let peak_mib = || -> Result<f64> {
        let status = fs::read_to_string(format!("{process}/status"))?;
        let peak = status.lines().find_map(|it| it.strip_prefix("VmHWM:")).context("no peak")?;
        Ok(peak.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
    };
    let (before, cpu_before) = (peak_mib()?, agent.scrape()?.value("process_cpu_seconds_total"));
    let _large = Running(Command::new("taskset").args(["-c", "1"]).arg(&large).spawn()?);
    let longest = named("napper").on(0).measure(|| {
        // The kernel's own total of its time in the run queue, which steal time does not enter.
        let waited = || {
            let figures = fs::read_to_string("/proc/self/schedstat").expect("no schedstat");
            figures.split(' ').nth(1).and_then(|it| it.parse::<f64>().ok()).expect("no delay")
        };
        let (mut last, mut longest) = (waited(), 0.0_f64);
        keep_on(Duration::from_secs(4), || {
            sleep(Duration::from_millis(1));
            let now = waited();
            longest = longest.max(now - std::mem::replace(&mut last, now));
        });
        longest
    })?;
    let cpu = agent.scrape()?.value("process_cpu_seconds_total") - cpu_before;
    let folded = agent.command("blame").args(["--folded", "--cgroup", &home.path]).output()?.stdout;
    ensure!(String::from_utf8(folded)?.contains(";main;busy "), "its stack was not found");
    println!(
        "| The first sight of a program of {} MB | Result |\n|---|---|",
        large.metadata()?.len() / 1_000_000
    );
    println!("| The agent's CPU time in those 4 s | {:.0} ms |", cpu * 1e3);
    println!("| The growth of its peak memory | {:.1} MiB |", peak_mib()? - before);
    println!("| The longest delay of a task on its CPU | {:.2} ms |", longest / 1e6);
    Ok(())
}
