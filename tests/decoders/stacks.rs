//! Call stacks and function statistics. The workload's unwinder tells the true stacks.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use runlag_tracegen::harness::check_each;
use runlag_tracegen::peers::hex;
use runlag_tracegen::recording::Recording;
use runlag_tracegen::run::{Exit, Mapping};
use serde::Deserialize;

use crate::{decode_json, scenarios};

/// Those of whole trace, from the program's start.
const WHOLE: &[&str] = &[
    "pt-threads",
    "pt-system-wide",
    "pt-per-thread",
    "pt-timeless",
    "pt-noretcomp",
    "pt-retpolines",
    "pt-frantic",
    "pt-transactions",
    "pt-i386",
    "pt-fork-exec",
    "pt-kernel",
    "pt-kernel-pokes",
    "ete-threads",
    "ete-return-stack",
    "ete-frantic",
    "ete-pointer-auth",
    "ete-fork-exec",
    "etm4-shared",
    "etm4-per-thread",
    "etm3-threads",
    "ptm-frantic",
    "ptm-a32-return-stack",
];

#[derive(Deserialize)]
struct Line {
    event: String,
    tid: Option<u32>,
    function: Option<String>,
    dso: Option<String>,
    depth: Option<usize>,
    duration_ns: Option<u64>,
    entered: Option<bool>,
}

/// Function names from the inside out, up to `main` or the thread's own. Those of libraries, whose
/// symbols are mostly stripped, are blank.
type Stack = Vec<String>;

fn trimmed(mut stack: Stack) -> Stack {
    stack.truncate(
        stack.iter().position(|name| name.ends_with("main")).map_or(usize::MAX, |at| at + 1),
    );
    while stack.pop_if(|name| name.is_empty()).is_some() {}
    // It tail-calls `tail_start` in some of the stacks, and the unwinder cannot tell in which.
    stack.retain(|name| name != "dispatch");
    stack
}

fn program<'a>(recording: &'a Recording, name: &str) -> Option<&'a Mapping> {
    recording.timeline.run.mappings.iter().find(|mapping| mapping.path.ends_with(name))
}

fn true_stacks(recording: &Recording) -> Result<Vec<Stack>> {
    let mut stacks = vec![];
    for line in str::from_utf8(&recording.timeline.run.output)?.lines() {
        let mut words = line.split(' ');
        let program =
            words.next().and_then(|name| program(recording, name)).context("a program")?;
        let mut stack = vec!["checkpoint".to_owned()];
        for word in words {
            // A call can be its function's last instruction.
            let call = hex(word)? - 2;
            let caller = program.functions.iter().find(|(_, code)| code.contains(&call));
            stack.push(caller.map_or_else(String::new, |(name, _)| name.clone()));
        }
        // runlag nests a tail call under its caller, whose frame the unwinder finds gone.
        if stack[1] == "tail_end" {
            stack.splice(2..2, ["tail_middle".into(), "tail_start".into()]);
        }
        stacks.push(trimmed(stack));
    }
    ensure!(stacks.len() > 5, "the workload printed {} stacks", stacks.len());
    stacks.sort();
    Ok(stacks)
}

/// The stack at each call of `checkpoint`. A call is printed when it ends, after those it made.
fn decoded_stacks(folder: &Path) -> Result<Vec<Stack>> {
    let (mut stacks, mut open) = (vec![], HashMap::<_, Vec<(usize, String)>>::new());
    for line in decode_json::<Line>(folder, &["--calls"])?.into_iter().rev() {
        let (true, Some(depth)) = (line.event == "call", line.depth) else { continue };
        let is_own = line.dso.is_some_and(|path| path.contains("/tricks"));
        let stack = open.entry(line.tid).or_default();
        while stack.pop_if(|(outer, _)| *outer >= depth).is_some() {}
        stack.push((depth, line.function.filter(|_| is_own).unwrap_or_default()));
        if stack[stack.len() - 1].1 == "checkpoint" && line.entered == Some(true) {
            stacks.push(trimmed(stack.iter().rev().map(|(_, name)| name.clone()).collect()));
        }
    }
    stacks.sort();
    Ok(stacks)
}

#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn stacks_are_those_that_the_unwinder_finds() -> Result<()> {
    check_each(scenarios(WHOLE)?, |_, recording, folder| {
        let (mut missing, mut wrong) = (true_stacks(recording)?, vec![]);
        for stack in decoded_stacks(folder)? {
            match missing.iter().position(|truth| *truth == stack) {
                Some(index) => _ = missing.remove(index),
                None => wrong.push(stack),
            }
        }
        ensure!(missing.is_empty() && wrong.is_empty(), "\nmissing {missing:?}\nwrong {wrong:?}");
        Ok(())
    })
}

/// Frames that began during a gap cannot be known, and those that ended during it stay until a
/// return shows them to be gone. That must not take long.
#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn stacks_recover_after_gaps() -> Result<()> {
    let names = ["pt-overflow", "pt-lost", "pt-kernel-overflow", "ete-overflow", "etm4-wrapped"];
    let counts = Mutex::new([0, 0]);
    check_each(scenarios(&names)?, |_, recording, folder| {
        let (truth, stacks) = (true_stacks(recording)?, decoded_stacks(folder)?);
        ensure!(!stacks.is_empty(), "no checkpoint is found");
        let is_true = |stack: &&Stack| {
            truth.iter().any(|whole| {
                let mut frames = whole.iter();
                stack.iter().all(|name| frames.any(|frame| frame == name))
            })
        };
        let (right, stale): (Vec<_>, Vec<_>) = stacks.iter().partition(is_true);
        ensure!(right.len() >= 3 * stale.len(), "only {} are right, not {stale:?}", right.len());
        let [all_right, all_stale] = &mut *counts.lock().unwrap();
        (*all_right, *all_stale) = (*all_right + right.len(), *all_stale + stale.len());
        for stack in stale {
            let has_caller = truth.iter().any(|whole| whole.get(..2) == stack.get(..2));
            ensure!(has_caller, "no true stack starts as {stack:?} does");
        }
        Ok(())
    })?;
    let [right, stale] = counts.into_inner()?;
    ensure!(right >= 8 * stale, "{right} stacks are right, and {stale} have stale frames");
    Ok(())
}

#[derive(Deserialize)]
struct Row {
    function: String,
    count: usize,
}

/// Functions that are called directly, through pointers, by tail calls and as signal handlers.
const COUNTED: [&str; 8] = [
    "next_random",
    "add",
    "dispatch",
    "compare",
    "tail_middle",
    "tail_end",
    "on_signal_return",
    "on_signal_alarm",
];

fn code_of(recording: &Recording, function: &str) -> Result<Range<u64>> {
    let mappings = recording.timeline.run.mappings.iter();
    let mut functions = mappings.flat_map(|mapping| &mapping.functions);
    Ok(functions.find(|(name, _)| name == function).context(function.to_owned())?.1.clone())
}

#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn functions_have_their_true_counts() -> Result<()> {
    let names =
        WHOLE.iter().copied().filter(|name| !name.contains("exec") && !name.contains("pokes"));
    check_each(scenarios(&Vec::from_iter(names))?, |_, recording, folder| {
        let (truth, rows) = (recording.truth(), decode_json::<Row>(folder, &["--functions"])?);
        for function in COUNTED {
            let entry = code_of(recording, function)?.start;
            let calls = truth.0.values().flatten().filter(|it| it.address == entry).count();
            let count = rows.iter().find(|row| row.function == function).map(|row| row.count);
            ensure!(count == Some(calls), "{function} is called {calls} times, not {count:?}");
        }
        Ok(())
    })
}

/// `library_calls` is long enough to be interrupted, switched out and migrated several times.
#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn a_call_has_its_true_duration() -> Result<()> {
    const TOLERANCE_NS: u64 = 400;
    let names =
        ["pt-threads", "pt-cycles", "pt-per-thread", "pt-kernel", "ete-threads", "etm4-shared"];
    check_each(scenarios(&names)?, |_, recording, folder| {
        let code = code_of(recording, "library_calls")?;
        let mut ends = BTreeMap::<_, [u64; 2]>::new();
        for instruction in recording.truth().0.values().flatten() {
            let is_return = code.contains(&instruction.address) && instruction.exit == Exit::Return;
            if is_return || instruction.address == code.start {
                ends.entry(instruction.task.tid).or_default()[usize::from(is_return)] =
                    instruction.time_ns;
            }
        }
        ensure!(ends.len() == 3, "each of three threads makes the call");
        let lines = decode_json::<Line>(folder, &["--calls"])?;
        for (tid, [start, end]) in ends {
            let is_it = |line: &&Line| {
                line.tid == Some(tid) && line.function.as_deref() == Some("library_calls")
            };
            let (found, truth) =
                (lines.iter().find(is_it).and_then(|line| line.duration_ns), end - start);
            let is_near = found.is_some_and(|found| found.abs_diff(truth) <= TOLERANCE_NS);
            ensure!(is_near, "in {tid} it takes {truth} ns, not {found:?}");
        }
        Ok(())
    })
}
