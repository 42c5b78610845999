//! The API and the page.

mod access;
mod alert;
mod answers;
mod browser;
mod page;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::time::SystemTime;

use anyhow::Result;
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{ENDLESS, Process, named, spin_on};
use runlag_text::escape;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::scene::{RUNLAG, hog_the_cpu, json_lines, ms};

const TOKEN: &str = "a-token-for-tests-only";
const HOSTILE_COMM: &[u8] = b"<script>\"'\n\xff&=";
const HOSTILE_CGROUP: &[u8] = b"<img src=x onerror=alert(1)>\"'\xfe&a=%41+#";

/// `folder` may hold an earlier agent's state, or certificates.
fn start_in(folder: TempDir, flags: &[&str]) -> Result<Agent> {
    fs::write(folder.path().join("token"), format!("{TOKEN}\n"))?;
    let own = ["--api-listen=127.0.0.1:0", "--api-token-file=token", "--incident-threshold=10ms"];
    Agent::start_in(RUNLAG.path(), folder, &[&own, flags].concat())
}

/// `runlag SUBCOMMAND`, pointed at the agent's API.
fn remote(agent: &Agent, subcommand: &str) -> Result<Command> {
    let mut command = Command::new(RUNLAG);
    command.args([subcommand, "--url", &agent.api_url()?]).env("RUNLAG_TOKEN", TOKEN);
    command.current_dir(&agent.folder);
    Ok(command)
}

/// A cgroup with a hostile name, and its path as runlag shows it.
fn hostile_child(parent: &Cgroup) -> Result<(Cgroup, String)> {
    let child = parent.child(OsStr::from_bytes(HOSTILE_CGROUP))?;
    Ok((child, format!("{}/{}", parent.path, escape(HOSTILE_CGROUP))))
}

/// A task that outweighs whatever else wants CPU 1. Its name and its cgroup's are hostile.
struct Neighbour {
    process: Process,
    path: String,
    _cgroups: [Cgroup; 2],
}

impl Neighbour {
    fn start() -> Result<Self> {
        let parent = Cgroup::favoured()?;
        let (home, path) = hostile_child(&parent)?;
        let process = named(HOSTILE_COMM).on(1).within(&home).spawn(|| hog_the_cpu(ENDLESS))?;
        Ok(Self { process, path, _cgroups: [home, parent] })
    }
}

/// An agent whose store tells how a neighbour delayed a victim, both of them gone.
struct Past {
    agent: Agent,
    victim: String,
    neighbour: String,
    /// A time before this agent started, up to which the store no longer changes.
    until: String,
}

impl Past {
    fn stage() -> Result<Self> {
        let mut agent = start_in(tempfile::tempdir()?, &["--sample-rate=499"])?;
        let (parent, neighbour) = (Cgroup::scratch()?, Neighbour::start()?);
        let (home, victim) = hostile_child(&parent)?;
        let task = named("victim").on(1).within(&home).spawn(spin_on)?;
        neighbour.process.run_for(ms(1000))?;
        eventually("an incident", || {
            let flags = ["--cgroup", &victim, "--blocker", &neighbour.path];
            Ok(json_lines(agent.command("incidents").args(flags))?.pop())
        })?;
        // Its last delay ends, and its blocker's functions are named while that lives.
        neighbour.process.signal(Signal::STOP)?;
        task.run_for(ms(10))?;
        drop(task);
        json_lines(&mut agent.command("blame"))?;
        // After a restart, nothing more can be added about them.
        agent.process.stop(Signal::TERM)?;
        let until = humantime::format_rfc3339(SystemTime::now()).to_string();
        let agent = start_in(agent.folder, &[])?;
        Ok(Self { agent, victim, neighbour: neighbour.path.clone(), until })
    }
}

fn encoded(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}
