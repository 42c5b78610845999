//! Each tier of privilege works with its capabilities, and needs every one of them.
//!
//! The agent is not root, and the guests' kernels are Debian's, which ban perf events by default.

mod stranger;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::credentials::as_user;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CapabilitySet as Caps;
use serde_json::Value;

use crate::scene::{RUNLAG, alone, glance, set_in_guest, start, stdout};
use stranger::Stranger;

pub const USER: u32 = 900;
const METRICS: Caps = Caps::BPF.union(Caps::PERFMON);
pub const STACKS: Caps = METRICS
    .union(Caps::SYS_PTRACE)
    .union(Caps::DAC_READ_SEARCH)
    .union(Caps::CHECKPOINT_RESTORE)
    .union(Caps::SYSLOG);

/// A kernel setting, until this is dropped.
pub struct Sysctl(String, String);

impl Sysctl {
    pub fn set(name: &str, value: &str) -> Result<Self> {
        let path = format!("/proc/sys/kernel/{name}");
        set_in_guest(&path, value).map(|old| Self(path, old))
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        set_in_guest(&self.0, &self.1).expect("the setting cannot be restored");
    }
}

/// Linux 5.10 counts maps as locked memory.
fn memory_allowance() -> Caps {
    let is_counted = rustix::system::uname().release().to_bytes().starts_with(b"5.10.");
    if is_counted { Caps::SYS_RESOURCE } else { Caps::empty() }
}

pub fn start_as(user: u32, held: Caps, flags: &[&str]) -> Result<Agent> {
    as_user(user, held | memory_allowance(), || start(flags))
}

/// Every thread has these capabilities, and none can have more again.
pub fn assert_holds(agent: &Agent, expected: Caps) -> Result<()> {
    for thread in fs::read_dir(format!("/proc/{}/task", agent.process.0.id()))? {
        // A client's thread may have just ended.
        let Ok(status) = fs::read_to_string(thread?.path().join("status")) else { continue };
        let sets = format!("CapPrm:\t{0:016x}\nCapEff:\t{0:016x}", expected.bits());
        assert!(status.contains(&sets) && status.contains("NoNewPrivs:\t1"), "{status}");
    }
    Ok(())
}

/// What `doctor` says of a check, when a user with no privileges but the socket's runs it.
fn finding(agent: &Agent, user: u32, name: &str) -> Result<String> {
    let report = as_user(user, Caps::empty(), || stdout(&mut agent.command("doctor")))?;
    let line = report.lines().find(|line| line.split_whitespace().nth(1) == Some(name));
    Ok(Vec::from_iter(line.context(report.clone())?.split_whitespace()).join(" "))
}

fn names(blocker: &Value, function: &str) -> bool {
    blocker.to_string().contains(&format!("{function}\""))
}

/// The agent has one warning, which has `lack`.
pub fn assert_lacks(agent: &Agent, lack: &str) -> Result<()> {
    let log = agent.log()?;
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("warning")));
    assert!(matches!(warnings[..], [only] if only.contains(lack)), "{log}");
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_metrics_counts_and_blames_and_says_what_it_lacks() -> Result<()> {
    let (_alone, _ban) = (alone(), Sysctl::set("perf_event_paranoid", "3")?);
    let (mut stranger, agent) = (Stranger::start()?, start_as(USER, METRICS, &[])?);
    assert_eq!(stranger.block(&agent)?["functions"], Value::Array(Vec::new()));
    assert!(agent.scrape()?.value("runlag_sched_delay_seconds_sum") > 0.5);
    assert!(!glance(&agent, &[])?.all.is_empty());
    assert_lacks(&agent, "tier metrics; stacks needs CAP_SYS_PTRACE")?;
    assert_lacks(&agent, "perf_event_paranoid")?;
    let told = finding(&agent, USER, "agent_tier")?;
    assert!(told.starts_with("warn agent_tier metrics; stacks needs CAP_SYS_PTRACE"), "{told}");
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_stacks_names_a_strangers_functions_and_gives_up_the_rest() -> Result<()> {
    stranger::play_if_cast()?;
    let (_alone, _ban) = (alone(), Sysctl::set("perf_event_paranoid", "3")?);
    let (_hidden, mut stranger) = (Sysctl::set("kptr_restrict", "1")?, Stranger::start()?);
    let agent = start_as(USER, STACKS | Caps::SYS_ADMIN, &["--tier", "stacks"])?;
    assert_holds(&agent, STACKS)?;
    let blocker = stranger.block(&agent)?;
    assert!(names(&blocker, stranger::OWN) && names(&blocker, stranger::KERNEL), "{blocker}");
    assert!(!agent.log()?.contains("warning"), "{}", agent.log()?);
    let refusal = agent.command("tail").arg("--calls").output()?;
    assert!(String::from_utf8(refusal.stderr)?.contains("needs --tier trace"));
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_metrics_needs_each_of_its_capabilities() -> Result<()> {
    let _alone = alone();
    let needed = METRICS | memory_allowance();
    for (name, capability) in needed.iter_names() {
        // A test that has attached in this process has lifted the limit, which the agent inherits.
        let (before, usual) = (getrlimit(Resource::Memlock), Some(64 << 10));
        setrlimit(Resource::Memlock, Rlimit { current: usual, maximum: usual })?;
        let started = as_user(USER, needed - capability, || start(&[]));
        setrlimit(Resource::Memlock, before)?;
        let failure = started.err().with_context(|| format!("it started without {name}"))?;
        assert!(failure.to_string().contains(name), "{failure}");
    }
    let doctor = || stdout(Command::new(RUNLAG).args(["doctor", "--socket", "/none"]));
    let report = as_user(USER, needed, doctor)?;
    assert!(
        report.contains("warn  tier           metrics; stacks needs CAP_SYS_PTRACE"),
        "{report}"
    );
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_stacks_needs_each_of_its_capabilities() -> Result<()> {
    let (_alone, _allowed) = (alone(), Sysctl::set("perf_event_paranoid", "2")?);
    let mut stranger = Stranger::start()?;
    let mut attempt = |held| {
        let agent = start_as(USER, held, &["--tier", "stacks"])?;
        let blocker = stranger.block(&agent)?;
        anyhow::Ok((agent, [stranger::OWN, stranger::KERNEL].map(|it| names(&blocker, it))))
    };
    assert_eq!(attempt(STACKS)?.1, [true, true]);
    for (name, capability) in (STACKS - METRICS).iter_names() {
        let (agent, named) = attempt(STACKS - capability)?;
        assert_eq!(named, [capability == Caps::SYSLOG, capability != Caps::SYSLOG], "{name}");
        assert_lacks(&agent, &format!("tier metrics; stacks needs CAP_{name} ("))?;
    }
    let _ban = Sysctl::set("perf_event_paranoid", "3")?;
    let (agent, named) = attempt(STACKS)?;
    assert_eq!(named, [false, false]);
    assert_lacks(&agent, "stacks needs kernel.perf_event_paranoid of 2 or less, or CAP_SYS_ADMIN")
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_root_with_the_same_capabilities_works_though_the_kernel_hides_its_names() -> Result<()>
{
    let (_alone, _allowed) = (alone(), Sysctl::set("perf_event_paranoid", "2")?);
    let (_hidden, mut stranger) = (Sysctl::set("kptr_restrict", "2")?, Stranger::start()?);
    let agent = start_as(0, STACKS, &["--tier", "stacks"])?;
    let blocker = stranger.block(&agent)?;
    assert!(names(&blocker, stranger::OWN) && names(&blocker, "[kernel]"), "{blocker}");
    assert!(finding(&agent, 0, "kernel_names")?.contains("kptr_restrict is 2"));
    assert!(finding(&agent, 0, "agent_tier")?.starts_with("ok agent_tier stacks; trace needs"));
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_root_that_asks_for_metrics_keeps_no_more_and_takes_no_stacks() -> Result<()> {
    let (_alone, _allowed) = (alone(), Sysctl::set("perf_event_paranoid", "2")?);
    let (mut stranger, agent) = (Stranger::start()?, start(&["--tier", "metrics"])?);
    assert_holds(&agent, METRICS)?;
    assert_eq!(stranger.block(&agent)?["functions"], Value::Array(Vec::new()));
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_only_metrics_does_without_the_hosts_pid_namespace() -> Result<()> {
    let (_alone, mut stranger) = (alone(), Stranger::start()?);
    let folder = tempfile::tempdir()?;
    let contained = folder.path().join("runlag");
    // The shell is the container's first process, and ends it once the test has no more use for it.
    let script = format!(
        "#!/bin/sh\n[ $1 = agent ] || exec {RUNLAG} \"$@\"\n\
         exec unshare -pf --mount-proc sh -c '\"$@\" & while [ -e {} ]; do sleep 0.2; done' - {RUNLAG} \"$@\"",
        contained.display()
    );
    fs::write(&contained, script)?;
    stdout(Command::new("chmod").arg("+x").arg(&contained))?;
    let agent = Agent::start(&contained, &["--tier", "stacks"])?;
    assert!(!names(&stranger.block(&agent)?, stranger::OWN));
    assert_lacks(&agent, "tier metrics; stacks needs the host's pid namespace")
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_late_cpu_that_cannot_be_sampled_costs_the_others_nothing() -> Result<()> {
    const ONLINE: &str = "/sys/devices/system/cpu/cpu1/online";
    let (_alone, _ban) = (alone(), Sysctl::set("perf_event_paranoid", "3")?);
    set_in_guest(ONLINE, "0")?;
    let agent = start_as(USER, STACKS | Caps::SYS_ADMIN, &["--tier", "stacks"]);
    set_in_guest(ONLINE, "1")?;
    let agent = agent?;
    eventually("the warning", || Ok(agent.log()?.contains("stacks on CPU 1").then_some(())))?;
    assert!(names(&Stranger::start_on(0)?.block(&agent)?, stranger::OWN));
    Ok(())
}
