//! Starting, failing to start, and stopping.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use runlag_testkit::agent::Agent;
use rustix::process::Signal;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};

use crate::scene::{RUNLAG, alone, glance, start, stdout};

/// The command must exit 1 with one line that has each of `phrases`.
fn assert_fails(command: &mut Command, phrases: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}

fn agent_at(address: &str, socket: &Path) -> Command {
    let mut command = Command::new(RUNLAG);
    command.args(["agent", "--listen", address, "--socket"]).arg(socket);
    command
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_port_or_socket_in_use_is_named_and_left_working() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let file = agent.folder.path().join("file");
    assert_fails(&mut agent_at(&agent.address, &file), &[&agent.address, "in use", "--listen"]);
    assert_fails(&mut agent_at("127.0.0.1:0", &agent.socket()), &["in use", "--socket"]);
    fs::write(&file, "precious")?;
    assert_fails(&mut agent_at("127.0.0.1:0", &file), &["not a socket"]);
    assert_eq!(fs::read_to_string(&file)?, "precious");
    assert!(!glance(&agent, &[])?.all.is_empty());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_crash_is_no_obstacle_and_sigterm_cleans_up() -> Result<()> {
    let (_alone, mut crashed) = (alone(), start(&[])?);
    crashed.process.stop(Signal::KILL)?;
    assert!(crashed.socket().exists());
    let mut agent = Agent::start_in(RUNLAG.path(), crashed.folder, &[])?;
    assert_eq!(fs::metadata(agent.socket())?.permissions().mode() & 0o777, 0o660);

    let mut tail = agent.command("tail");
    let client = std::thread::spawn(move || assert_fails(&mut tail, &["the agent stopped"]));
    agent.scrape_until("the client", |metrics| metrics.value("runlag_clients") == 1.0)?;
    std::thread::sleep(crate::scene::ms(300));
    assert!(agent.process.stop(Signal::TERM)?.success());
    assert!(!agent.socket().exists());
    client.join().unwrap();
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn missing_privileges_are_named_with_the_cure() {
    let unprivileged = std::thread::spawn(|| {
        // Programs that this thread starts are root in name only.
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT).unwrap();
        let phrases = ["CAP_BPF", "CAP_PERFMON", "as root"];
        assert_fails(&mut agent_at("127.0.0.1:0", Path::new("/nonexistent/socket")), &phrases);
        assert_fails(Command::new(RUNLAG).args(["tail", "--socket", "/nonexistent"]), &phrases);
        assert_fails(
            Command::new(RUNLAG).args(["doctor", "--socket", "/nonexistent"]),
            &["privileges"],
        );
    });
    unprivileged.join().unwrap();
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn missing_btf_is_named_with_the_cure() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let script = format!(
        "mount -t tmpfs none /sys/kernel/btf && exec {RUNLAG} agent --listen 127.0.0.1:0 --socket s"
    );
    let mut hidden = Command::new("unshare");
    assert_fails(
        hidden.args(["-m", "sh", "-c", &script]).current_dir(&folder),
        &["CONFIG_DEBUG_INFO_BTF"],
    );
    assert!(!folder.path().join("s").exists());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn doctor_finds_a_working_host_and_its_agent() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let report = stdout(agent.command("doctor").arg("--json"))?;
    let checks: Vec<serde_json::Value> =
        report.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    for name in ["privileges", "btf", "ebpf", "agent"] {
        assert!(
            checks.iter().any(|check| check["check"] == name && check["status"] == "ok"),
            "{report}"
        );
    }
    Ok(())
}
