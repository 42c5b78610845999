//! A blocker's function has its own name or none, and finding it takes little memory.

use std::fmt::Write;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use runlag_testkit::agent::{Agent, Running};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::tools;
use runlag_testkit::workload::{keep_on, named, nap_on};
use serde_json::Value;

use crate::scene::{alone, ended_incident, ms, start, stdout};

/// Of a blocker's 400 ms. Victims are real-time, or the kernel might let them run in between.
const LEAST_DELAY: Duration = Duration::from_millis(350);

/// Builds blocker.c, with `function` as the name of its busy function. It is not position-independent,
/// so every build has that function at the same address.
fn build(folder: &Path, function: &str, more: &[&Path]) -> Result<PathBuf> {
    tools::apt_install(&["gcc", "libc6-dev"])?;
    let (source, program) = (folder.join("blocker.c"), folder.join(function));
    fs::write(&source, include_str!("blocker.c"))?;
    let mut cc = Command::new("cc");
    cc.args(["-O0", "-no-pie", "-pthread", &format!("-DSPIN={function}"), "-o"]);
    stdout(cc.arg(&program).arg(source).args(more))?;
    Ok(program)
}

fn start_agent() -> Result<Agent> {
    let agent = start(&[])?;
    agent.pin_threads(|_| 0)?;
    Ok(agent)
}

/// Runs `command` in a victim's way, and gives the agent's account of it.
fn blocker(agent: &Agent, command: &[&dyn AsRef<std::ffi::OsStr>]) -> Result<Value> {
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let mut hog = Command::new("taskset");
    hog.args(["-c", "1", "chrt", "-f", "5"]).args(command).stdin(Stdio::piped());
    let hog = Running(hog.spawn()?);
    let blocker = ended_incident(agent, &victim, LEAST_DELAY)?["blockers"][0].take();
    assert_eq!(blocker["pid"], hog.0.id(), "{blocker}");
    Ok(blocker)
}

#[track_caller]
fn assert_runs(blocker: &Value, function: &str) {
    assert_eq!(blocker["functions"][0], function, "{blocker}");
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_file_that_takes_another_s_inode_has_its_own_names() -> Result<()> {
    let (_alone, folder, agent) = (alone(), tempfile::tempdir()?, start_agent()?);
    let (old, new) = (build(folder.path(), "old", &[])?, build(folder.path(), "new", &[])?);
    assert_runs(&blocker(&agent, &[&old])?, "old");
    // As `cp` does. To the agent, a deleted file's inode that is used again looks the same.
    fs::write(&old, fs::read(new)?)?;
    assert_runs(&blocker(&agent, &[&old])?, "new");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_program_that_calls_exec_keeps_its_own_names() -> Result<()> {
    let (_alone, folder, agent) = (alone(), tempfile::tempdir()?, start_agent()?);
    let (old, new) = (build(folder.path(), "old", &[])?, build(folder.path(), "new", &[])?);
    assert_runs(&blocker(&agent, &[&old, &"exec", &new])?, "old");
    assert_runs(&blocker(&agent, &[&"setarch", &"-R", &old, &"exec", &new])?, "old");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_process_keeps_its_names_when_its_main_thread_has_exited() -> Result<()> {
    let (_alone, folder, agent) = (alone(), tempfile::tempdir()?, start_agent()?);
    assert_runs(&blocker(&agent, &[&build(folder.path(), "spin", &[])?, &"orphan"])?, "spin");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_blocker_with_600_000_symbols_is_named_in_a_few_megabytes() -> Result<()> {
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    let mut assembly = String::from(".section .note.GNU-stack,\"\"\n.text\n");
    for number in 0..600_000 {
        let name = format!("one_of_the_many_functions_of_a_large_service_{number}");
        writeln!(assembly, ".type {name},%function; {name}: ret; .size {name},.-{name}")?;
    }
    let many = folder.path().join("many.s");
    fs::write(&many, assembly)?;
    let (program, agent) = (build(folder.path(), "spin", &[&many])?, start_agent()?);

    let process = PathBuf::from(format!("/proc/{}", agent.process.0.id()));
    let peak_kib = || -> Result<u64> {
        let status = fs::read_to_string(process.join("status"))?;
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak")?;
        Ok(peak.trim().trim_end_matches(" kB").parse()?)
    };
    // The first incident touches the flight recorder's pages, and reads the kernel's symbols.
    assert_runs(&blocker(&agent, &[&build(folder.path(), "small", &[])?])?, "small");
    fs::write(process.join("clear_refs"), "5")?;
    let before = peak_kib()?;
    assert_runs(&blocker(&agent, &[&program])?, "spin");
    let growth = peak_kib()?.saturating_sub(before);
    assert!(growth < 12 << 10, "the agent grew by {growth} KiB");
    Ok(())
}

/// The account of a forked blocker that does `work`.
fn forked_blocker(agent: &Agent, work: impl FnOnce()) -> Result<Value> {
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let _hog = named("hog").on(1).real_time(5).spawn(work)?;
    Ok(ended_incident(agent, &victim, LEAST_DELAY)?["blockers"][0].take())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm 6.12"]
fn guest_only_a_module_that_loads_later_has_its_functions_named() -> Result<()> {
    let (_alone, agent) = (alone(), start_agent()?);
    let (mut zeros, mut buffer) = (File::open("/dev/zero")?, vec![0; 1 << 20]);
    let read = || keep_on(ms(400), || zeros.read_exact(&mut buffer).expect("no zeros"));
    let in_kernel = forked_blocker(&agent, read)?.to_string();
    assert!(in_kernel.contains("vfs_read"), "{in_kernel}");

    stdout(Command::new("insmod").arg("/opt/bin/replay_pmu.ko"))?;
    let in_module = forked_blocker(&agent, || {
        // REPLAY_STEP of tests/replay/step.h, with only `spin_ns` set.
        let mut step = [0, 0, 0, 0, 0, 400_000_000_u64, 0];
        let device = File::open("/dev/replay_pmu").expect("no device");
        #[expect(unsafe_code)]
        // SAFETY: `step` is as large as the module's structure.
        unsafe {
            libc::ioctl(device.as_raw_fd(), 0x5250, step.as_mut_ptr());
        }
    });
    stdout(Command::new("rmmod").arg("replay_pmu"))?;
    let in_module = in_module?.to_string();
    assert!(in_module.contains("take_step"), "{in_module}");
    Ok(())
}
