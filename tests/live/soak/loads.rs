//! What each round of the soak throws at the agent.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{ChildStdout, Stdio};
use std::thread::sleep;

use anyhow::{Context, Result};
use runlag_testkit::agent::{Agent, Running};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{monotonic_ns, named};
use rustix::process::Signal;

use crate::scene::ms;

pub const FORKS: usize = 5000;
pub const CGROUPS: usize = 10_000;
pub const STALLED_SCRAPERS: usize = 150;
pub const STALLED_TAILS: usize = 4;

pub fn fork_storm() -> Result<()> {
    let forks = || (0..FORKS / 4).for_each(|_| drop(named("child").spawn(|| ()).unwrap()));
    let parents = (0..4).map(|_| named("parent").spawn(forks)).collect::<Result<Vec<_>>>()?;
    parents.into_iter().try_for_each(|mut parent| parent.wait_for_work())
}

pub fn cgroup_churn(parent: &Cgroup, round: usize) -> Result<()> {
    let visit = || crate::scale::visit_new_cgroups(parent, round * CGROUPS..(round + 1) * CGROUPS);
    named("visitor").spawn(visit)?.wait_for_work()
}

/// Every tenth asks for more pages than the sockets hold, and the rest never finish asking.
pub fn stalled_scrapers(agent: &Agent) -> Result<Vec<TcpStream>> {
    let connect = |number: usize| {
        let mut connection = TcpStream::connect(&agent.address)?;
        let whole = "GET /metrics HTTP/1.1\r\n\r\n".repeat(200);
        let request = if number.is_multiple_of(10) { &whole } else { "GET /metrics HTTP/1.1\r\n" };
        connection.write_all(request.as_bytes())?;
        sleep(ms(1));
        Ok(connection)
    };
    (0..STALLED_SCRAPERS).map(connect).collect()
}

/// A `tail` whose output nobody reads.
pub struct StalledTail(Running, BufReader<ChildStdout>);

impl StalledTail {
    pub fn start(agent: &Agent) -> Result<Self> {
        let mut tail = Running(agent.command("tail").arg("--json").stdout(Stdio::piped()).spawn()?);
        let mut output = BufReader::new(tail.0.stdout.take().context("no pipe")?);
        output.fill_buf()?;
        Ok(Self(tail, output))
    }

    /// Reads up to now, and gives the rows that it was shown and the records that it was told it lost.
    pub fn drain(mut self) -> Result<(u64, u64)> {
        let (now, mut rows, mut lost) = (monotonic_ns(), 0, 0);
        let number = |line: &str, key: &str| {
            line.split_once(key)?.1.split([',', '}']).next()?.parse::<u64>().ok()
        };
        let mut is_stopped = false;
        for line in (&mut self.1).lines() {
            let line = line?;
            match number(&line, r#""lost":"#) {
                Some(count) => lost += count,
                None => rows += 1,
            }
            if !is_stopped && number(&line, r#""time_ns":"#) > Some(now) {
                self.0.signal(Signal::INT)?;
                is_stopped = true;
            }
        }
        Ok((rows, lost))
    }
}
