//! A running agent on a port and a socket of its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::metrics::Metrics;

/// Generous, because emulated guests on a busy machine are slow.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `attempt` gives something.
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt()? {
            return Ok(outcome);
        }
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep((start.elapsed() / 20).max(Duration::from_millis(1)));
    }
}

/// A child process that is killed when dropped.
pub struct Running(pub Child);

impl Running {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.wait()
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        eventually("a process to end", || Ok(self.0.try_wait()?))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Agent {
    pub process: Running,
    pub address: String,
    pub folder: TempDir,
    runlag: PathBuf,
}

impl Agent {
    /// Returns once the agent is ready.
    pub fn start(runlag: &Path, flags: &[&str]) -> Result<Self> {
        Self::start_in(runlag, tempfile::tempdir()?, flags)
    }

    /// Starts in the folder that an earlier agent left.
    pub fn start_in(runlag: &Path, folder: TempDir, flags: &[&str]) -> Result<Self> {
        let mut agent = Command::new(runlag);
        agent.args([
            "agent",
            "--listen",
            "127.0.0.1:0",
            "--socket",
            "socket",
            "--state-dir",
            "state",
        ]);
        Self::launch(runlag, folder, agent.args(flags))
    }

    /// `command` starts an agent in `folder`, with its socket there.
    pub fn launch(runlag: &Path, folder: TempDir, command: &mut Command) -> Result<Self> {
        let child = command
            .current_dir(&folder)
            .stdout(std::process::Stdio::null())
            .stderr(File::create(folder.path().join("log"))?)
            .spawn()?;
        let mut agent =
            Self { process: Running(child), address: String::new(), folder, runlag: runlag.into() };
        let address = eventually("the agent to be ready", || {
            if let Some(status) = agent.process.0.try_wait()? {
                bail!("the agent ended with {status}");
            }
            let log = agent.log()?;
            let address = log
                .split_once("metrics on http")
                .and_then(|(_, rest)| rest.split_once("//"))
                .and_then(|(_, rest)| rest.split_once('/'));
            Ok(address.map(|(address, _)| address.to_owned()))
        });
        match address {
            Ok(address) => agent.address = address,
            Err(error) => bail!("{error}: {}{}", agent.log()?, agent.threads()),
        }
        Ok(agent)
    }

    /// An agent whose log cannot be read, once it answers on `address`.
    pub fn adopt(
        runlag: &Path,
        folder: TempDir,
        process: Running,
        address: String,
    ) -> Result<Self> {
        eventually("the agent to be ready", || Ok(http_get(&address, "/readyz").ok()))?;
        Ok(Self { process, address, folder, runlag: runlag.into() })
    }

    /// Each thread's name, its times on a CPU and waiting for one, and where it is in the kernel.
    fn threads(&self) -> String {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.0.id()));
        let mut text = String::new();
        for thread in threads.into_iter().flatten().flatten() {
            for file in ["comm", "schedstat", "stack"] {
                text += &fs::read_to_string(thread.path().join(file)).unwrap_or_default();
            }
        }
        text
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    /// Keeps each of its threads on the CPU that `cpu_of` gives for the thread's name.
    pub fn pin_threads(&self, cpu_of: impl Fn(&str) -> usize) -> Result<()> {
        for thread in fs::read_dir(format!("/proc/{}/task", self.process.0.id()))? {
            let thread = thread?;
            let tid = Pid::from_raw(thread.file_name().to_string_lossy().parse()?);
            let name = fs::read_to_string(thread.path().join("comm"))?;
            crate::workload::set_cpu(tid, cpu_of(name.trim_end()))?;
        }
        Ok(())
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.folder.path().join("log"))?)
    }

    /// Ends in a slash.
    pub fn api_url(&self) -> Result<String> {
        let log = self.log()?;
        let url = log.lines().find_map(|line| line.strip_prefix("runlag: API and page on "));
        Ok(url.context("the agent has no API")?.into())
    }

    /// `runlag SUBCOMMAND`, pointed at this agent.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.runlag);
        command.args([subcommand, "--socket"]).arg(self.socket());
        command
    }

    pub fn scrape(&self) -> Result<Metrics> {
        Metrics::parse(&http_get(&self.address, "/metrics")?.1)
    }

    /// The first scrape that satisfies `is_ready`.
    pub fn scrape_until(&self, what: &str, is_ready: impl Fn(&Metrics) -> bool) -> Result<Metrics> {
        eventually(what, || Ok(Some(self.scrape()?).filter(&is_ready)))
    }
}

/// A port on loopback that nothing listened on a moment ago.
pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// The status and the body.
pub fn http_get(address: &str, path: &str) -> Result<(u16, String)> {
    let mut server = TcpStream::connect(address)?;
    server.set_read_timeout(Some(PATIENCE))?;
    server.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    server.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("no HTTP response")?;
    Ok((head.split(' ').nth(1).context("no status")?.parse()?, body.to_owned()))
}
