//! The reference decoders, run on a saved recording.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use runlag_testkit::tools;

use crate::recording::{Scope, Source};
use crate::run::Arch;
use crate::timeline::kernel;
use crate::truth::{Decoded, Output};
use crate::workloads::compile;

const MANIFEST_READER: (&str, &str) = ("manifest.h", include_str!("../peers/manifest.h"));

/// peers/libipt.c, ready to run in `folder`.
pub fn libipt(folder: &Path, mode: &str) -> Result<Command> {
    tools::apt_install(&["libipt-dev"])?;
    let sources = [("libipt.c", include_str!("../peers/libipt.c")), MANIFEST_READER];
    Ok(in_folder(compile(Arch::X86_64, "libipt", &sources, &["-lipt"])?, folder, &[mode]))
}

/// peers/opencsd.c, ready to run in `folder`.
pub fn opencsd(folder: &Path, mode: &str) -> Result<Command> {
    tools::apt_install(&["libopencsd-dev"])?;
    let sources = [("opencsd.c", include_str!("../peers/opencsd.c")), MANIFEST_READER];
    let harness = compile(Arch::X86_64, "opencsd", &sources, &["-lopencsd_c_api"])?;
    Ok(in_folder(harness, folder, &[mode]))
}

/// A perf command on the recording in `folder`, with none of the user's settings or caches.
pub fn perf(folder: &Path, arguments: &[&str]) -> Result<Command> {
    let mut command = runlag_testkit::perf::command()?;
    command.args(arguments).args(["--force", "--input=perf.data"]);
    command.current_dir(folder).env("HOME", folder);
    Ok(command)
}

pub fn in_folder(program: impl Into<PathBuf>, folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(program.into());
    command.args(arguments).current_dir(folder);
    command
}

/// What a command that must succeed prints.
pub fn stdout(mut command: Command) -> Result<String> {
    let output = command.output().with_context(|| format!("starting {command:?}"))?;
    let messages = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?}: {}: {messages}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

pub fn hex(text: &str) -> Result<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .with_context(|| format!("{text:?} is not hex"))
}

/// Reads lines of `SOURCE ADDRESS`, or of `SOURCE START END INSTRUCTIONS`.
pub fn parse_ranges(text: &str) -> Result<Output> {
    let mut output = Output::new();
    for line in text.lines() {
        let (source, start, end, count) = match Vec::from_iter(line.split(' '))[..] {
            [source, address] => (source, address, None, 1),
            [source, start, end, count] => (source, start, Some(hex(end)?), count.parse()?),
            _ => bail!("{line:?} is not a range"),
        };
        let source = source.parse()?;
        output.entry(source).or_default().push(Decoded {
            start: hex(start)?,
            count,
            end,
            tid: None,
        });
    }
    Ok(output)
}

/// Every instruction as perf decodes it, with its thread.
pub fn perf_instructions(folder: &Path, scope: Scope) -> Result<Output> {
    let fields = if scope == Scope::PerThread { "-Ftid,ip" } else { "-Ftid,cpu,ip" };
    let (mut output, mut has_left_kernel) = (Output::new(), HashSet::new());
    for line in stdout(perf(folder, &["script", "--itrace=i1i", fields])?)?.lines() {
        let (tid, cpu, address) = match Vec::from_iter(line.split_whitespace())[..] {
            [tid, address] => (tid, None, address),
            [tid, cpu, address] => (tid, Some(cpu.trim_matches(['[', ']']).parse()?), address),
            _ => bail!("perf printed {line:?}"),
        };
        let tid = tid.parse().with_context(|| format!("perf printed {line:?}"))?;
        let start = hex(address)?;
        // Until perf has met `__switch_to` on a CPU, it changes thread by the records' times.
        if start < kernel::BASE {
            has_left_kernel.insert(cpu);
        }
        let is_exact = has_left_kernel.contains(&cpu);
        let decoded = Decoded { start, count: 1, end: None, tid: is_exact.then_some(tid) };
        output.entry(cpu.map_or(Source::Thread(tid), Source::Cpu)).or_default().push(decoded);
    }
    Ok(output)
}
