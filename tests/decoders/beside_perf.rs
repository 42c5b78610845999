//! `--itrace` means what it does in perf, down to each sample's time.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use runlag_tracegen::harness::check_each;
use runlag_tracegen::peers::{self, hex};
use runlag_tracegen::recording::{Recording, Scope, Source};
use runlag_tracegen::scenarios::{Scenario, Tracer};
use serde::Deserialize;

use crate::{Location, decode_json, scenarios};

struct Sample {
    tid: Option<u32>,
    time: Option<u64>,
    kind: String,
    from: u64,
    to: Option<u64>,
}

impl Sample {
    fn is_like(&self, other: &Self, tolerance_ns: u64) -> bool {
        (self.tid, &self.kind, self.from, self.to) == (other.tid, &other.kind, other.from, other.to)
            && self.time.unwrap_or(0).abs_diff(other.time.unwrap_or(0)) <= tolerance_ns
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { tid, time, kind, from, to } = self;
        write!(f, "{kind} {from:x} => {to:x?} in {tid:?} at {time:?}")
    }
}

/// By CPU, or else by thread.
type Samples = BTreeMap<u32, Vec<Sample>>;

#[derive(Deserialize)]
struct Line {
    cpu: Option<u32>,
    tid: Option<u32>,
    time_ns: Option<u64>,
    #[serde(default)]
    kind: String,
    #[serde(alias = "ip")]
    from: Location,
    to: Option<Location>,
}

fn ours(folder: &Path, itrace: &str) -> Result<Samples> {
    let mut samples = Samples::new();
    for Line { cpu, tid, time_ns: time, kind, from, to } in decode_json(folder, &[itrace])? {
        let (from, to) = (from.address()?, to.map(|to| to.address()).transpose()?);
        let stream = cpu.or(tid).context("a sample of no CPU or thread")?;
        samples.entry(stream).or_default().push(Sample { tid, time, kind, from, to });
    }
    Ok(samples)
}

/// Reads `TID [CPU] TIME: KIND FROM => TO`, of which only TID and FROM are always there.
fn perfs(recording: &Recording, folder: &Path, itrace: &str) -> Result<Samples> {
    let (has_cpu, has_time) = (recording.event.scope != Scope::PerThread, recording.event.is_timed);
    let is_branch = !itrace["--itrace=".len()..].contains('i');
    let optional = [(has_cpu, ",cpu"), (has_time, ",time"), (is_branch, ",flags,addr")];
    let fields: String = optional.iter().filter(|(has, _)| *has).map(|(_, name)| *name).collect();
    let command = peers::perf(folder, &["script", "--ns", itrace, &format!("-Ftid,ip{fields}")])?;
    let mut samples = Samples::new();
    for line in peers::stdout(command)?.lines() {
        let mut words = line.split_whitespace().filter(|word| *word != "=>");
        let mut number = || -> Result<u64> {
            let word = words.next().context(line.to_owned())?;
            word.replace(['[', ']', '.', ':'], "").parse().context(line.to_owned())
        };
        let tid = number()? as u32;
        let stream = if has_cpu { number()? as u32 } else { tid };
        let time = has_time.then(number).transpose()?;
        let mut address = || hex(words.next_back().context(line.to_owned())?);
        let (to, from) = (is_branch.then(&mut address).transpose()?, address()?);
        let kind = Vec::from_iter(words).join(" ");
        samples.entry(stream).or_default().push(Sample { tid: Some(tid), time, kind, from, to });
    }
    Ok(samples)
}

/// perf's time steps back after an estimate that was too late. runlag's waits.
fn never_go_back(samples: &mut [Sample]) {
    let mut latest = None;
    for sample in samples {
        latest = latest.max(sample.time);
        sample.time = latest;
    }
}

/// Compares the samples, after `adjust` has had those of each stream of both sides.
fn same_samples(
    (recording, folder): (&Recording, &Path),
    letters: &str,
    tolerance_ns: u64,
    adjust: impl Fn(&mut Vec<Sample>),
) -> Result<()> {
    let itrace = format!("--itrace={letters}");
    let (mut ours, mut perfs) = (ours(folder, &itrace)?, perfs(recording, folder, &itrace)?);
    perfs.values_mut().for_each(|samples| never_go_back(samples));
    ours.values_mut().chain(perfs.values_mut()).for_each(adjust);
    ensure!(!perfs.is_empty() && ours.keys().eq(perfs.keys()), "{itrace}: the streams differ");
    for ((stream, ours), perfs) in ours.iter().zip(perfs.values()) {
        let same = ours.iter().zip(perfs).take_while(|(a, b)| a.is_like(b, tolerance_ns)).count();
        let [ours, perfs] = [ours, perfs].map(|all| all.get(same).map(Sample::to_string));
        ensure!(
            ours.is_none() && perfs.is_none(),
            "{itrace}: sample {same} of {stream} is {ours:?}, and in perf {perfs:?}"
        );
    }
    Ok(())
}

/// Times that come from cycles are rounded in another way.
fn rounding_ns(scenario: &Scenario) -> u64 {
    if matches!(scenario.tracer, Tracer::Pt(it) if it.cycles) { 10 } else { 0 }
}

#[test]
#[ignore = "needs QEMU and perf: cargo xtask test"]
fn pt_branches_are_perfs() -> Result<()> {
    // After an overflow perf changes thread too early, and after sleep it misses the first cycles.
    let beyond_perf = ["pt-kernel-overflow", "pt-kernel-i386"];
    let mut pt = Scenario::small();
    pt.retain(|it| it.name.starts_with("pt-") && !beyond_perf.contains(&&*it.name));
    check_each(pt, |scenario, recording, folder| {
        same_samples((recording, folder), "b", rounding_ns(scenario), |samples| {
            match &*scenario.name {
                // perf does not mark where a snapshot starts,
                "pt-snapshot" => samples.retain(|sample| sample.kind != "tr strt"),
                // or say which kind of branch left the filter.
                "pt-filter" => (samples.iter_mut().filter(|it| it.kind.starts_with("tr end")))
                    .for_each(|sample| sample.kind = "tr end".into()),
                _ => {}
            }
        })
    })
}

#[test]
#[ignore = "needs QEMU and perf: cargo xtask test"]
fn pt_letters_and_periods_are_perfs() -> Result<()> {
    /// Between two branches, perf sometimes has the next packet's time already: an MTC period on.
    const AHEAD_NS: u64 = 334;
    check_each(scenarios(&["pt-threads", "pt-cycles"])?, |scenario, recording, folder| {
        // perf's search for a sync point goes astray where a CYC and a TNT look like its start.
        let quick = (scenario.name == "pt-threads").then_some("qqi");
        for letters in ["c", "r", "cr"].into_iter().chain(quick) {
            same_samples((recording, folder), letters, rounding_ns(scenario), |_| {})?;
        }
        for letters in ["i7i", "i1000i", "qi", "qb"] {
            same_samples((recording, folder), letters, AHEAD_NS, |_| {})?;
        }
        // perf places these by an estimate of each instruction's time.
        for itrace in ["--itrace=i2us", "--itrace=i2000t"] {
            let both = [ours(folder, itrace)?, perfs(recording, folder, itrace)?];
            let [ours, perfs] = both.map(|samples| samples.values().flatten().count());
            ensure!(ours.abs_diff(perfs) * 4 < perfs, "{itrace}: {ours} samples, in perf {perfs}");
        }
        Ok(())
    })
}

/// For CoreSight, perf only estimates times, guesses kinds, and drops the branch before an
/// exception. So its branches must be among runlag's, and runlag's must be the true ones.
#[test]
#[ignore = "needs QEMU and perf: cargo xtask test"]
fn coresight_branches_are_true_and_include_perfs() -> Result<()> {
    let jumps = |samples: &Vec<Sample>| -> Vec<_> {
        let inner = samples.iter().filter(|it| it.from != 0 && it.to != Some(0));
        inner.map(|it| (it.tid, it.from, it.to)).collect()
    };
    check_each(scenarios(&["ete-threads", "etm4-per-thread"])?, |_, recording, folder| {
        let (ours, perfs) = (ours(folder, "--itrace=b")?, perfs(recording, folder, "--itrace=b")?);
        for (source, truth) in recording.truth().0 {
            let (Source::Cpu(stream) | Source::Thread(stream)) = source;
            let (ours, perfs) = (jumps(&ours[&stream]), jumps(&perfs[&stream]));
            let taken = truth
                .iter()
                .filter_map(|it| Some((Some(it.task.tid), it.address, Some(it.taken_to?))));
            ensure!(taken.eq(ours.iter().copied()), "{source} has other branches than the truth");
            let mut rest = ours.iter();
            let missing = perfs.iter().find(|perfs| !rest.any(|ours| ours == *perfs));
            ensure!(missing.is_none(), "{source} lacks perf's {missing:x?}");
        }
        Ok(())
    })
}
