//! The functions of Python, Node and Java, in the real runtimes.

mod jit;
mod python;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use runlag_testkit::agent::{Agent, Running};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, spin_on};

use crate::scene::{start, stdout};

/// Many samples fall into the second for which each program is busy.
fn start_agent() -> Result<Agent> {
    start(&["--sample-rate", "199"])
}

/// A program that prints a line once it is ready, works for a second when it reads a line, and then
/// prints another. It exits when its input ends.
struct Hog(Running);

impl Hog {
    fn start(command: &[&dyn AsRef<OsStr>]) -> Result<Self> {
        let mut taskset = Command::new("taskset");
        taskset.args(["-c", "1"]).args(command).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut hog = Self(Running(taskset.spawn()?));
        hog.read_line()?;
        Ok(hog)
    }

    fn pid(&self) -> u32 {
        self.0.0.id()
    }

    fn read_line(&mut self) -> Result<()> {
        let output = self.0.0.stdout.as_mut().unwrap();
        ensure!(BufReader::new(output).read_line(&mut String::new())? > 0, "the program has ended");
        Ok(())
    }

    /// Has it work in a victim's way. Gives the victim's stacks, outermost first, and `blame`'s text.
    fn delay_a_victim(&mut self, agent: &Agent) -> Result<(Vec<(String, u64)>, String)> {
        let home = Cgroup::scratch()?;
        let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
        std::io::Write::write_all(self.0.0.stdin.as_mut().unwrap(), b"\n")?;
        self.read_line()?;
        drop(victim);
        let blame = |flags: &[&str]| {
            stdout(agent.command("blame").args(["--cgroup", &home.path]).args(flags))
        };
        let folded = blame(&["--folded"])?;
        let stacks = folded.lines().filter_map(|line| line.rsplit_once(' '));
        let stacks = stacks.map(|(stack, time)| (stack.into(), time.parse().unwrap()));
        Ok((stacks.collect(), blame(&[])?))
    }
}

/// The delay of the stacks that have `part`.
fn time_in(stacks: &[(String, u64)], part: &str) -> u64 {
    stacks.iter().filter(|(stack, _)| stack.contains(part)).map(|(_, time)| time).sum()
}
