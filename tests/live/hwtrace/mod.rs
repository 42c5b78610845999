//! Live hardware trace, against the replay PMU of tests/replay: PT on x86-64, ETE on arm64.

mod absent;
mod calls;
mod drivers;
mod faults;
mod files;
mod modes;
mod per_thread;
mod self_test;
mod threads;
mod tier;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::MutexGuard;

use anyhow::{Context, Result, ensure};
use runlag_testkit::agent::{Agent, Running, eventually};
use runlag_testkit::metrics::Metrics;
use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::scene::{RUNLAG, alone, is_guest, stdout};

const MODULE: &str = "/opt/bin/replay_pmu.ko";
const IS_X86: bool = cfg!(target_arch = "x86_64");
/// The model whose trace can be decoded on this architecture.
const NATIVE: &str = if IS_X86 { "model=pt" } else { "model=ete" };

/// The loaded module. Whatever uses it must be dropped first.
struct Pmu {
    _alone: MutexGuard<'static, ()>,
}

impl Pmu {
    fn load(parameters: &str) -> Result<Self> {
        let has_module = is_guest() && Path::new(MODULE).exists();
        ensure!(has_module, "this test needs the replay PMU; run it with `cargo xtask vm 6.12`");
        let _alone = alone();
        stdout(Command::new("insmod").arg(MODULE).args(parameters.split(' ')))?;
        Ok(Self { _alone })
    }

    #[cfg(target_arch = "x86_64")]
    fn set(&self, parameter: &str, value: impl ToString) -> Result<()> {
        let path = format!("/sys/module/replay_pmu/parameters/{parameter}");
        crate::scene::set_in_guest(&path, &value.to_string()).map(drop)
    }

    /// The attributes of the last trace event. They can be taken only once.
    fn opened(&self) -> Result<String> {
        let opened = crate::scene::set_in_guest("/sys/module/replay_pmu/parameters/opened", "-")?;
        ensure!(opened.starts_with("config="), "no event has been opened");
        Ok(opened)
    }
}

impl Drop for Pmu {
    fn drop(&mut self) {
        let unload = || Ok(stdout(Command::new("rmmod").arg("replay_pmu")).ok());
        eventually("the replay PMU to be unused", unload).expect("something still holds it");
    }
}

/// Runs a shell command in `folder`, in which `runlag` is the binary under test.
fn shell(folder: impl AsRef<Path>, command: &str) -> Result<String> {
    let script = format!("runlag() {{ {RUNLAG} \"$@\"; }}; {command}");
    stdout(Command::new("sh").args(["-ec", &script]).current_dir(folder))
}

/// tests/replay/workload.c.
struct Workload {
    process: Running,
    pid: u32,
    tid: u32,
}

impl Workload {
    /// `command` is for the shell, which must exec the workload.
    fn start(command: &str) -> Result<Self> {
        let mut child = Command::new("sh").args(["-c", command]).stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut line)?;
        let (pid, tid) = line.trim().split_once(' ').context("the workload did not start")?;
        Ok(Self { process: Running(child), pid: pid.parse()?, tid: tid.parse()? })
    }

    /// Runs a copy of the program on CPU 1, so that its calls have another `dso`. Arguments follow.
    #[cfg(target_arch = "x86_64")]
    fn copy_command(name: &str) -> String {
        format!("cp /opt/bin/workload /tmp/{name}; exec taskset 2 /tmp/{name}")
    }

    /// On CPU 1, `compute` takes 2.1 ms and `doze` 5 ms, and `churn` calls `leaf` 3 times.
    fn usual() -> Result<Self> {
        Self::start("exec taskset 2 workload 2100 5000 3")
    }

    fn run_ns(&self) -> Result<u64> {
        let fields = fs::read_to_string(format!("/proc/{}/schedstat", self.tid))?;
        Ok(fields.split(' ').next().context("empty schedstat")?.parse()?)
    }

    /// Returns once it has had this much more CPU time.
    fn run_for(&self, more_ns: u64) -> Result<()> {
        let wanted = self.run_ns()? + more_ns;
        eventually("the workload to run", || Ok((self.run_ns()? >= wanted).then_some(())))
    }
}

#[derive(Debug, Deserialize)]
struct Call {
    time_ns: u64,
    cpu: u32,
    tid: u32,
    pid: u32,
    comm: String,
    cgroup: Option<String>,
    function: String,
    duration_ns: u64,
    on_cpu_ns: u64,
    waiting_ns: Option<u64>,
    asleep_ns: Option<u64>,
}

/// A running `tail --calls`.
struct Tail {
    process: Running,
    output: NamedTempFile,
}

impl Tail {
    fn start(mut tail: Command, flags: &[&str]) -> Result<Self> {
        let output = NamedTempFile::new()?;
        tail.args(["--calls", "--json"]).args(flags).stdout(File::create(&output)?);
        Ok(Self { process: Running(tail.spawn()?), output })
    }

    fn calls(&self) -> Result<Vec<Call>> {
        let text = fs::read_to_string(&self.output)?;
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        Ok(lines.map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    /// All calls so far, once `count` of them are wanted ones.
    fn wait_for(&self, count: usize, is_wanted: impl Fn(&Call) -> bool) -> Result<Vec<Call>> {
        eventually("calls", || {
            Ok(Some(self.calls()?)
                .filter(|all| all.iter().filter(|it| is_wanted(it)).count() >= count))
        })
    }
}

fn of(metrics: &Metrics, name: &str, function: &str, more: &str) -> f64 {
    let series = format!(r#"runlag_function_{name}{{dso="workload",function="{function}"{more}}}"#);
    metrics.0.get(&series).copied().unwrap_or(0.0)
}

fn timed(metrics: &Metrics, function: &str) -> f64 {
    of(metrics, "duration_seconds_count", function, "")
}

fn errors(metrics: &Metrics, kind: &str) -> f64 {
    metrics.value(&format!(r#"runlag_hwtrace_errors_total{{kind="{kind}"}}"#))
}

/// A scrape in which `function` has been timed `more` times since now.
fn wait_for_more(agent: &Agent, function: &str, more: f64) -> Result<Metrics> {
    let wanted = timed(&agent.scrape()?, function) + more;
    agent.scrape_until("timed calls", |metrics| timed(metrics, function) >= wanted)
}

/// No call of the usual workload's `compute` is shorter than it was, and trace and code agree.
fn assert_sound(metrics: &Metrics) {
    assert_eq!(of(metrics, "duration_seconds_bucket", "compute", r#",le="0.002""#), 0.0);
    assert_eq!([errors(metrics, "mismatch"), errors(metrics, "bad_packet")], [0.0; 2]);
}
