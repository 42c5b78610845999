//! The hardest blocker to name: another user's, in a container, from a private program that has been
//! deleted, and half of the time in the kernel.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, hint};

use anyhow::{Context, Result};
use runlag_testkit::agent::{Agent, Running};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{keep_on, named, nap_on};
use serde_json::Value;

use crate::scene::{ended_incident, ms};

/// Functions in which it spends its time.
pub const OWN: &str = "grind";
pub const KERNEL: &str = "vfs_read";

const USER: u32 = 1001;
const PROGRAM: &str = "/run/stranger";
/// Gives the CPU to be busy on.
const CAST: &str = "RUNLAG_TEST_AS_STRANGER";
/// Picks the test that calls [`play_if_cast`].
const ARGUMENTS: &str = "--ignored --nocapture names_a_strangers_functions";

pub struct Stranger {
    container: Running,
    cpu: usize,
}

impl Stranger {
    pub fn start() -> Result<Self> {
        Self::start_on(1)
    }

    pub fn start_on(cpu: usize) -> Result<Self> {
        let script = format!(
            "mount -t tmpfs none /run; cp {} {PROGRAM}; chown {USER} {PROGRAM}; chmod 700 {PROGRAM}
             exec {PROGRAM} {ARGUMENTS}",
            env::current_exe()?.display()
        );
        let mut container = Command::new("unshare");
        container.args(["-mpf", "sh", "-ec", &script]).env(CAST, cpu.to_string());
        container.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut container = Running(container.spawn()?);
        let mut line = String::new();
        BufReader::new(container.0.stderr.take().context("no pipe")?).read_line(&mut line)?;
        assert_eq!(line, "ready\n");
        Ok(Self { container, cpu })
    }

    /// Keeps a task waiting, and gives the agent's account of this blocker.
    pub fn block(&mut self, agent: &Agent) -> Result<Value> {
        // Only a cgroup's worst delay is kept, and PREEMPT_RT's own threads wait just as long.
        let home = Cgroup::scratch()?;
        let victim = named("victim").on(self.cpu).within(&home).real_time(1).spawn(nap_on)?;
        self.container.0.stdin.as_mut().context("no pipe")?.write_all(b"\n")?;
        let incident = ended_incident(agent, &victim, ms(700))?;
        assert_eq!(incident["blockers"][0]["comm"], "stranger", "{incident}");
        Ok(incident["blockers"][0].clone())
    }
}

/// In the container, becomes the stranger, who is busy for a while at each byte of input.
pub fn play_if_cast() -> Result<()> {
    let Ok(cpu) = env::var(CAST) else { return Ok(()) };
    if rustix::process::getuid().is_root() {
        named("stranger").on(cpu.parse()?).real_time(5).take()?;
        let mut again = Command::new(PROGRAM);
        return Err(again.args(ARGUMENTS.split(' ')).uid(USER).gid(USER).exec().into());
    }
    named("stranger").take()?;
    fs::remove_file(PROGRAM)?;
    let (mut zeros, mut buffer) = (File::open("/dev/zero")?, vec![0; 1 << 20]);
    io::stderr().write_all(b"ready\n")?;
    while io::stdin().read(&mut [0])? > 0 {
        keep_on(ms(400), grind);
        keep_on(ms(400), || zeros.read_exact(&mut buffer).expect("no zeros"));
    }
    std::process::exit(0)
}

#[inline(never)]
fn grind() {
    for round in 0..200_000 {
        hint::black_box(round);
    }
}
