//! What every live test starts from.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use runlag_testkit::agent::{Agent, Running, eventually};
use runlag_testkit::binary::Binary;
use runlag_testkit::workload::{Process, monotonic_ns};
use rustix::process::Signal;
use serde::Deserialize;
use serde_json::Value;
use tempfile::NamedTempFile;

pub const RUNLAG: Binary = Binary(env!("CARGO_BIN_EXE_runlag"));

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Keeps other tests' workloads off the CPUs.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn start(flags: &[&str]) -> Result<Agent> {
    Agent::start(RUNLAG.path(), flags)
}

/// An agent with the default settings. In a guest, where starting one takes seconds, tests share it.
pub fn usual() -> Result<Arc<Agent>> {
    static SHARED: Mutex<Option<Arc<Agent>>> = Mutex::new(None);
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let agent = shared.take().map_or_else(|| start(&[]).map(Arc::new), Ok)?;
    *shared = is_guest().then(|| agent.clone());
    Ok(agent)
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
    /// Some hosts' kernels keep certain tasks from eBPF. The agent must then count what it missed.
    skipped_hooks: usize,
}

impl Rows {
    pub fn parse(json: &str) -> Result<Self> {
        let mut rows = Self::default();
        for line in json.lines() {
            match serde_json::from_str(line) {
                Ok(row) => rows.all.push(row),
                Err(error) => {
                    let loss: Value = serde_json::from_str(line)?;
                    ensure!(loss["cpu"].is_u64() && loss["lost"].is_u64(), "{error}: {line}");
                    rows.lost += loss["lost"].as_u64().unwrap_or(0);
                }
            }
        }
        assert!(rows.all.is_sorted_by_key(|row| row.time_ns), "rows are out of order");
        Ok(rows)
    }

    /// Every row that is chosen has its delay, but for those that the agent reported missing.
    pub fn assert_measured(&self, is_chosen: impl Fn(&Row) -> bool) {
        let unknown: Vec<_> =
            self.all.iter().filter(|row| is_chosen(row) && row.delay_ns.is_none()).collect();
        assert!(
            unknown.len() <= self.skipped_hooks,
            "{} rows like {:?}",
            unknown.len(),
            unknown[0]
        );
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

/// The standard output and standard error of a command, whether or not it succeeds.
pub fn output(command: &mut Command) -> Result<(String, String)> {
    let Output { stdout, stderr, .. } = command.output()?;
    Ok((String::from_utf8(stdout)?, String::from_utf8(stderr)?))
}

/// Busy in code of its own, so that samples name it.
#[inline(never)]
pub fn hog_the_cpu(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {
        for round in 0..200_000 {
            std::hint::black_box(round);
        }
    }
}

pub fn json_lines(command: &mut Command) -> Result<Vec<Value>> {
    Ok(stdout(command.arg("--json"))?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?)
}

/// The incident of the victim's first delay of at least `least`, once that has ended.
pub fn ended_incident(agent: &Agent, victim: &Process, least: Duration) -> Result<Value> {
    eventually("an incident", || {
        let listed =
            json_lines(agent.command("incidents").args(["--pid", &victim.pid().to_string()]))?;
        Ok(listed.into_iter().find(|incident| {
            incident["is_ongoing"] == false
                && incident["delay_ns"].as_u64() >= Some(least.as_nanos() as u64)
        }))
    })
}

/// An incident's main cause, leaving out the time that a hypervisor took, which no scene controls.
pub fn staged_cause(incident: &Value) -> Value {
    if incident["cause"] != "steal" {
        return incident["cause"].clone();
    }
    let causes = incident["causes_ns"].as_object().into_iter().flatten();
    let largest =
        causes.filter(|(cause, _)| *cause != "steal").max_by_key(|(_, time)| time.as_u64());
    largest.map_or(Value::Null, |(cause, _)| cause.as_str().into())
}

/// What `tail` shows with these flags in a third of a second.
pub fn glance(agent: &Agent, flags: &[&str]) -> Result<Rows> {
    Rows::parse(&stdout(agent.command("tail").args(["--json", "--duration", "300ms"]).args(flags))?)
}

/// Tracepoints are silent while a CPU goes offline, so a shared agent may have counted some before.
fn skipped_hooks(agent: &Agent) -> Result<usize> {
    let metrics = agent.scrape()?;
    Ok((metrics.lost("switch") + metrics.lost("wakeup")) as usize)
}

/// An unfiltered `tail` that misses nothing between its start and its finish.
pub struct Watch<'a> {
    agent: &'a Agent,
    skipped_before: usize,
    tail: Running,
    output: NamedTempFile,
}

impl<'a> Watch<'a> {
    pub fn start(agent: &'a Agent) -> Result<Self> {
        let output = NamedTempFile::new()?;
        let tail = Running(agent.command("tail").arg("--json").stdout(output.reopen()?).spawn()?);
        let watch = Self { agent, skipped_before: skipped_hooks(agent)?, tail, output };
        watch.catch_up()?;
        Ok(watch)
    }

    pub fn finish(mut self) -> Result<Rows> {
        self.catch_up()?;
        ensure!(self.tail.stop(Signal::INT)?.success(), "tail did not end cleanly on Ctrl-C");
        let mut rows = Rows::parse(&std::fs::read_to_string(&self.output)?)?;
        rows.skipped_hooks = skipped_hooks(self.agent)? - self.skipped_before;
        if rows.skipped_hooks != 0 && is_guest() {
            let metrics = self.agent.scrape()?;
            let (switches, wakeups) = (metrics.lost("switch"), metrics.lost("wakeup"));
            bail!("a stock kernel skipped hooks: {switches} switches and {wakeups} wakeups in all");
        }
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
