//! Every instruction, with its thread and time, however the decoder is run.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use runlag_tracegen::harness::{check_each, check_with_seed};
use runlag_tracegen::peers::parse_ranges;
use runlag_tracegen::recording::{Recording, Source};
use runlag_tracegen::scenarios::{Scenario, Tracer};
use runlag_tracegen::timeline::kernel;
use runlag_tracegen::truth::Instruction;
use serde::Deserialize;

use crate::{Location, decode, decode_json, runlag, scenarios};

#[derive(Deserialize)]
struct Stats {
    instructions: usize,
    errors: u64,
}

fn ranges_are_true(scenario: &Scenario, recording: &Recording, folder: &Path) -> Result<()> {
    let ranges = parse_ranges(&decode(folder, &["--ranges"])?)?;
    recording.truth().check(&ranges)?;
    // Counting takes another, faster way through the code than listing does.
    let listed: usize = ranges.values().flatten().map(|range| range.count).sum();
    let Stats { instructions, errors } = decode_json(folder, &["--stats"])?[0];
    ensure!(instructions == listed, "--stats counts {instructions} and --ranges lists {listed}");
    // What a PT snapshot's ring overwrote is a gap, but no error.
    let has_errors = scenario.loses_trace() && scenario.name != "pt-snapshot";
    ensure!((errors > 0) == has_errors, "--stats counts {errors} errors");
    Ok(())
}

#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn ranges_are_the_executed_instructions() -> Result<()> {
    check_each(Scenario::small(), ranges_are_true)
}

/// With `TRACEGEN_SECONDS`, it goes on for that long with seeds from the clock.
#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn other_seeds_decode_to_the_truth() -> Result<()> {
    let check = |seed| check_with_seed(seed, Scenario::small(), ranges_are_true);
    let Ok(seconds) = env::var("TRACEGEN_SECONDS") else { return (2..=3).try_for_each(check) };
    let seconds = seconds.parse().context("TRACEGEN_SECONDS must be a whole number")?;
    let (end, first) = (Instant::now() + Duration::from_secs(seconds), UNIX_EPOCH.elapsed()?);
    let seeds = (first.as_micros() as u64..).take_while(|_| Instant::now() < end);
    let outcomes = Vec::from_iter(seeds.map(check));
    let failures =
        Vec::from_iter(outcomes.iter().filter_map(|it| Some(it.as_ref().err()?.to_string())));
    println!("{} seeds, of which {} failed", outcomes.len(), failures.len());
    ensure!(failures.is_empty(), "{}", failures.concat());
    Ok(())
}

fn threads_change_nothing(folder: &Path, options: &[&str]) -> Result<()> {
    for option in options {
        let with = |threads| decode(folder, &[option, "--threads", threads]);
        let one = with("1")?;
        ensure!(!one.is_empty(), "{option} prints nothing");
        for threads in ["2", "5"] {
            ensure!(with(threads)? == one, "{option} differs on {threads} threads");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn any_number_of_threads_gives_the_same_output() -> Result<()> {
    let names = [
        "pt-cycles",
        "pt-lost",
        "pt-snapshot",
        "pt-kernel-overflow",
        "pt-kernel-pokes",
        "ete-fork-exec",
        "etm4-wrapped",
        "etm3-and-ptm",
    ];
    check_each(scenarios(&names)?, |_, _, folder| {
        threads_change_nothing(folder, &["--ranges", "--calls", "--functions", "--itrace=be"])
    })
}

/// Long enough to be cut into several pieces for the threads.
#[test]
#[ignore = "needs QEMU and real programs: cargo xtask test"]
fn slow_real_programs_decode_to_the_truth_on_any_number_of_threads() -> Result<()> {
    let names = ["pt-cc1", "pt-perl", "pt-lua", "etm4-sqlite", "ete-jq", "etm3-xz", "ptm-sort"];
    let starts = scenarios(&names)?.into_iter().map(|scenario| scenario.cut_to(1_000_000));
    check_each(starts, |scenario, recording, folder| {
        ranges_are_true(scenario, recording, folder)?;
        threads_change_nothing(folder, &["--calls", "--functions"])
    })
}

#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn a_bare_buffer_decodes_with_raw_images() -> Result<()> {
    check_each(scenarios(&["pt-simple", "pt-timeless"])?, |_, recording, folder| {
        let mut images = vec![];
        for (number, mapping) in recording.timeline.run.mappings.iter().enumerate() {
            let code = &fs::read(&mapping.path)?[mapping.offset as usize..][..mapping.len as usize];
            fs::write(folder.join(number.to_string()), code)?;
            images.push(format!("--image={number}@{:#x}", mapping.start));
        }
        let mut arguments = vec!["decode", "--raw=pt", "--input=trace.bin", "--ranges"];
        arguments.extend(images.iter().map(String::as_str));
        let source = recording.rings[0].source;
        let rename = |line: &str| format!("{source}{}\n", line.trim_start_matches(|c| c != ' '));
        let ranges: String = runlag(folder, &arguments)?.lines().map(rename).collect();
        recording.truth().check(&parse_ranges(&ranges)?)
    })
}

#[derive(Deserialize)]
struct Sample {
    source: String,
    tid: Option<u32>,
    time_ns: Option<u64>,
    ip: Location,
}

/// How far from the truth a time may be: one period of the coarsest clock, and the longest block.
fn resolution_ns(scenario: &Scenario) -> Option<u64> {
    match scenario.tracer {
        Tracer::Pt(settings) => settings.timed.then_some(if settings.cycles { 250 } else { 550 }),
        Tracer::CoreSight(settings) => settings.gives_kernel_time().then_some(200),
    }
}

#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn sampled_instructions_have_their_true_thread_and_time() -> Result<()> {
    const PERIOD: usize = 13;
    let whole = Scenario::small().into_iter().filter(|scenario| !scenario.loses_trace());
    check_each(whole, |scenario, recording, folder| {
        let mut samples = BTreeMap::<Source, Vec<Sample>>::new();
        for sample in decode_json::<Sample>(folder, &[&format!("--itrace=i{PERIOD}i")])? {
            samples.entry(sample.source.parse()?).or_default().push(sample);
        }
        for (source, truth) in recording.truth().0 {
            let samples = samples.get(&source).with_context(|| format!("nothing of {source}"))?;
            ensure!(samples.len() == truth.len() / PERIOD, "{source} has {}", samples.len());
            for (sample, truth) in samples.iter().zip(truth.iter().skip(PERIOD - 1).step_by(PERIOD))
            {
                let Instruction { address, task, time_ns, .. } = *truth;
                let is_on_time = match (sample.time_ns, resolution_ns(scenario)) {
                    // The generator's kernel waits for microseconds between some of its packets.
                    (Some(_), Some(_)) if address >= kernel::BASE => true,
                    (Some(time), Some(resolution)) => time.abs_diff(time_ns) <= resolution,
                    (time, resolution) => time.is_none() && resolution.is_none(),
                };
                let Sample { tid, time_ns: time, ip, .. } = sample;
                ensure!(
                    ip.address()? == address && *tid == Some(task.tid) && is_on_time,
                    "{source} has {:#x} in {tid:?} at {time:?}, for {address:#x} in {} at {time_ns}",
                    ip.address()?,
                    task.tid,
                );
            }
        }
        Ok(())
    })
}
