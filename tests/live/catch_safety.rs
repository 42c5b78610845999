//! `catch` neither changes what a program does nor says anything false about its calls.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::MutexGuard;

use anyhow::{Context, Result};
use runlag_testkit::agent::Running;
use runlag_testkit::tools;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::catch::{Catch, refusal, standalone};
use crate::scene::{alone, ms};

const PLUGIN: &str = r#"extern "C" int throw_through(int (*forward)(int (*)())) {
    try { return forward([]() -> int { throw 7; }); } catch (int thrown) { return thrown; }
}"#;

/// One case of catch_safety.c, which waits to be started.
struct Program {
    process: Running,
    output: BufReader<ChildStdout>,
    folder: TempDir,
    _alone: MutexGuard<'static, ()>,
}

impl Program {
    fn launch(case: &str) -> Result<Self> {
        let _alone = alone();
        tools::apt_install(&["g++"])?;
        let (sh, folder) = (Shell::new()?, TempDir::new()?);
        sh.change_dir(&folder);
        let source = include_str!("catch_safety.c");
        cmd!(sh, "gcc -O2 -xc - -pthread -Wl,-z,lazy -o program").stdin(source).quiet().run()?;
        if case == "plugin" {
            cmd!(sh, "g++ -O2 -xc++ - -shared -fPIC -o plugin.so").stdin(PLUGIN).quiet().run()?;
        }
        let mut command = Command::new(folder.path().join("program"));
        command.arg(case).current_dir(&folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Running(command.spawn()?);
        let output = BufReader::new(process.0.stdout.take().context("no output")?);
        let mut program = Self { process, output, folder, _alone };
        assert_eq!(program.line()?, "ready");
        Ok(program)
    }

    fn pid(&self) -> u32 {
        self.process.0.id()
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        Ok(line.trim().into())
    }

    fn start(&mut self) -> Result<()> {
        Ok(self.process.0.stdin.as_mut().context("no input")?.write_all(b"!")?)
    }

    /// Sets the probes, and starts the case.
    fn start_under(&mut self, function: &str, limit: &str, flags: &[&str]) -> Result<Catch> {
        let mut command = standalone(&self.folder);
        let catch = Catch::start(command.args(flags), self.pid(), function, limit)?;
        self.start()?;
        Ok(catch)
    }

    /// The case's line of output, and what `catch` says when it is interrupted afterwards.
    fn run_under(&mut self, function: &str) -> Result<(String, String)> {
        let catch = self.start_under(function, "1h", &[])?;
        Ok((self.line()?, catch.interrupt()?))
    }

    fn refusal(&self, function: &str) -> Result<String> {
        refusal(standalone(&self.folder), self.pid(), function)
    }

    /// Whether its code in memory is as in its files.
    fn is_unprobed(&self) -> Result<bool> {
        let memory = fs::File::open(format!("/proc/{}/mem", self.pid()))?;
        for mapping in runlag_symbols::Process::read(self.pid())?.files() {
            let file = fs::read(Path::new(str::from_utf8(&mapping.path)?))?;
            let mut code = vec![0; (mapping.span.end - mapping.span.start) as usize];
            memory.read_exact_at(&mut code, mapping.span.start)?;
            if code.iter().zip(&file[mapping.offset as usize..]).any(|(found, own)| found != own) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[track_caller]
fn assert_says(message: &str, expected: &str) {
    assert!(message.contains(expected), "no {expected:?} in: {message}");
}

/// The incident of a case whose one slow call sleeps for 300 ms.
fn slow_call(case: &str, function: &str, flags: &[&str]) -> Result<Value> {
    let mut program = Program::launch(case)?;
    let incident = program.start_under(function, "250ms", flags)?.incident()?;
    assert!(incident["delay_ns"].as_u64() >= Some(300_000_000), "{incident}");
    Ok(incident)
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_coroutines_resume_in_their_own_code() -> Result<()> {
    let (output, message) = Program::launch("two_coroutines")?.run_under("yield")?;
    assert_eq!(output, "a0 b1 a0 b1");
    assert_says(&message, "the slowest of 4 calls of yield");
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_call_that_changes_threads_has_a_duration_but_no_parts() -> Result<()> {
    let incident = slow_call("migration", "yield", &[])?;
    assert_eq!(incident["call"]["unknown_ns"], incident["delay_ns"]);
    Ok(())
}

#[test]
#[ignore = "needs root and g++: cargo xtask test"]
fn host_only_a_late_plugin_throws_through_a_tail_call() -> Result<()> {
    let (output, message) = Program::launch("plugin")?.run_under("forward")?;
    assert_eq!(output, "caught 7");
    assert_says(&message, "1 of 1 calls of forward could not be timed");
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_return_address_is_replaced_only_on_request() -> Result<()> {
    for (flags, expected) in [(&[][..], "in the program"), (&["--return-probe"], "elsewhere")] {
        let mut program = Program::launch("return_address")?;
        let catch = program.start_under("caller_address", "1h", flags)?;
        assert_eq!(program.line()?, expected);
        assert_says(&catch.interrupt()?, "the only timed call of caller_address");
    }
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_tail_calls_are_timed_through_chains_unbound_plt_entries_and_pointers() -> Result<()> {
    slow_call("chained", "chain", &[])?;
    slow_call("unbound", "lazy_nap", &[])?;
    slow_call("through_pointer", "apply", &[])?;
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_call_left_by_longjmp_is_neither_timed_nor_running() -> Result<()> {
    let (output, message) = Program::launch("abandoned")?.run_under("wrapper")?;
    assert_eq!(output, "2");
    assert_says(&message, "the only timed call of wrapper");
    assert_says(&message, "1 of 2 calls of wrapper could not be timed");

    let (_, message) = Program::launch("abandoned_deep")?.run_under("wrapper")?;
    assert_says(&message, "no timed call was slower than 1h");
    assert_says(&message, "1 of 1 calls of wrapper could not be timed");
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_call_that_has_not_returned_is_reported() -> Result<()> {
    for (case, function, flags) in [
        ("blocked", "block", &[][..]),
        ("blocked", "block", &["--return-probe"]),
        ("spinning", "spin", &[]),
    ] {
        let mut program = Program::launch(case)?;
        let catch = program.start_under(function, "100ms", flags)?;
        assert_eq!(program.line()?, case);
        std::thread::sleep(ms(110));
        let message = catch.interrupt()?;
        assert_says(&message, "a call slower than 100ms has not returned yet");
        assert_says(&message, &format!("in thread {} is still running after", program.pid()));
    }
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_hot_function_is_released_unless_more_overhead_is_allowed() -> Result<()> {
    let mut program = Program::launch("hot")?;
    let message = program.start_under("tiny", "1h", &["--duration", "10s"])?.failure()?;
    assert_says(&message, "removed the probes, which cost the process about");
    assert_eq!(program.line()?, "released");
    assert!(program.is_unprobed()?);
    drop(program);

    let flags = ["--duration", "500ms", "--max-overhead", "1000"];
    let message = Program::launch("hot")?.start_under("tiny", "1h", &flags)?.failure()?;
    assert_says(&message, "no call was slower than 1h");
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_an_ifunc_is_timed_in_its_implementation() -> Result<()> {
    let (_, message) = Program::launch("copies")?.run_under("memcpy")?;
    let calls = message.split_once("the slowest of ").and_then(|(_, rest)| rest.split(' ').next());
    // The C library copies a few things of its own.
    assert!((100..110).contains(&calls.unwrap_or("0").parse::<u32>()?), "{message}");
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_the_main_thread_may_exit_before_or_after_the_probes_are_set() -> Result<()> {
    for case in ["main_exited", "exit_main"] {
        let incident = slow_call(case, "nap", &[])?;
        assert_ne!(incident["tid"], incident["pid"]);
    }
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_code_that_loses_or_cannot_take_probes_is_not_said_to_be_uncalled() -> Result<()> {
    let flags = ["--duration", "10s"];
    let message = Program::launch("run_again")?.start_under("tiny", "1h", &flags)?.failure()?;
    assert_says(&message, "the process has called exec");
    assert_says(&Program::launch("make_writable")?.refusal("tiny")?, "the kernel set no probe");
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_no_probe_outlasts_a_killed_or_suspended_catch() -> Result<()> {
    for signal in [Signal::KILL, Signal::TSTP] {
        let mut program = Program::launch("idle")?;
        let mut catch = program.start_under("lazy_nap", "1h", &[])?;
        assert!(!program.is_unprobed()?);
        catch.process.stop(signal)?;
        assert!(program.is_unprobed()?);
    }
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_data_among_code_is_left_as_it_is() -> Result<()> {
    let mut program = Program::launch("data_in_code")?;
    assert_says(&program.refusal("table")?, "may be data");
    let (output, message) = program.run_under("lookup")?;
    assert_eq!(output, "c3c3c3c3");
    assert_says(&message, "the only timed call of lookup");
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_function_that_starts_with_an_avx_instruction_gives_its_result() -> Result<()> {
    let (output, message) = Program::launch("vector")?.run_under("either")?;
    assert_eq!(output, "3");
    assert_says(&message, "the only timed call of either");
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_patched_code_is_refused() -> Result<()> {
    assert_says(&Program::launch("patch")?.refusal("tiny")?, "differs from its file");
    Ok(())
}
