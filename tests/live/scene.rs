//! What every live test starts from.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use runlag_testkit::agent::{Agent, Running, eventually};
use runlag_testkit::workload::monotonic_ns;
use rustix::process::Signal;
use serde::Deserialize;
use tempfile::NamedTempFile;

pub const RUNLAG: &str = env!("CARGO_BIN_EXE_runlag");

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Keeps other tests' workloads off the CPUs.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn start(flags: &[&str]) -> Result<Agent> {
    Agent::start(Path::new(RUNLAG), flags)
}

pub fn is_guest() -> bool {
    std::env::var_os("RUNLAG_GUEST").is_some()
}

/// Writes a kernel setting and returns what it was.
pub fn set_in_guest(path: &str, value: &str) -> Result<String> {
    ensure!(is_guest(), "this test changes the kernel's settings; run it with `cargo xtask vm`");
    let old = std::fs::read_to_string(path)?;
    std::fs::write(path, value)?;
    Ok(old)
}

pub fn assert_near(what: &str, measured: f64, reference: f64, tolerance: f64) {
    let error = (measured - reference).abs() / reference;
    assert!(error <= tolerance, "{what}: {measured} against {reference}");
}

#[derive(Debug, Deserialize)]
pub struct Row {
    pub time_ns: u64,
    pub cpu: u32,
    pub tid: u32,
    pub pid: u32,
    pub comm: Option<String>,
    pub wait_ns: Option<u64>,
    pub delay_ns: Option<u64>,
    pub run_ns: Option<u64>,
    pub state: char,
    pub cgroup: Option<String>,
}

impl Row {
    pub fn is_named(&self, name: &str) -> bool {
        self.comm.as_deref() == Some(name)
    }
}

#[derive(Default)]
pub struct Rows {
    pub all: Vec<Row>,
    pub lost: u64,
}

impl Rows {
    pub fn parse(json: &str) -> Result<Self> {
        let mut rows = Self::default();
        for line in json.lines() {
            match serde_json::from_str(line) {
                Ok(row) => rows.all.push(row),
                Err(error) => {
                    let loss: serde_json::Value = serde_json::from_str(line)?;
                    ensure!(loss["cpu"].is_u64() && loss["lost"].is_u64(), "{error}: {line}");
                    rows.lost += loss["lost"].as_u64().unwrap_or(0);
                }
            }
        }
        assert!(rows.all.is_sorted_by_key(|row| row.time_ns), "rows are out of order");
        Ok(rows)
    }

    pub fn of(&self, tid: u32) -> Vec<&Row> {
        let rows: Vec<_> = self.all.iter().filter(|row| row.tid == tid).collect();
        assert!(!rows.is_empty(), "task {tid} has no rows");
        rows
    }
}

/// The standard output of a command that must succeed.
pub fn stdout(command: &mut Command) -> Result<String> {
    let Output { status, stdout, stderr } = command.output()?;
    ensure!(status.success(), "{command:?}: {status}: {}", String::from_utf8_lossy(&stderr));
    Ok(String::from_utf8(stdout)?)
}

/// What `tail` shows with these flags in a third of a second.
pub fn glance(agent: &Agent, flags: &[&str]) -> Result<Rows> {
    Rows::parse(&stdout(agent.command("tail").args(["--json", "--duration", "300ms"]).args(flags))?)
}

/// An unfiltered `tail` that misses nothing between its start and its finish.
pub struct Watch {
    tail: Running,
    output: NamedTempFile,
}

impl Watch {
    pub fn start(agent: &Agent) -> Result<Self> {
        let output = NamedTempFile::new()?;
        let tail = Running(agent.command("tail").arg("--json").stdout(output.reopen()?).spawn()?);
        let watch = Self { tail, output };
        watch.catch_up()?;
        Ok(watch)
    }

    pub fn finish(mut self) -> Result<Rows> {
        self.catch_up()?;
        ensure!(self.tail.stop(Signal::INT)?.success(), "tail did not end cleanly on Ctrl-C");
        let rows = Rows::parse(&std::fs::read_to_string(&self.output)?)?;
        ensure!(rows.lost == 0, "tail lost {} records", rows.lost);
        Ok(rows)
    }

    fn catch_up(&self) -> Result<()> {
        let now = monotonic_ns();
        eventually("tail to catch up", || {
            let mut file = File::open(&self.output)?;
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(2000)))?;
            let mut end = Vec::new();
            file.read_to_end(&mut end)?;
            let mut rows = end.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Row>);
            Ok(rows.any(|row| row.time_ns > now).then_some(()))
        })
    }
}
