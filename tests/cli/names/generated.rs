//! Which perf maps count as a running process's own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{chown, symlink};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use runlag_symbols::{CodeMapFiles, Process};
use xshell::{Shell, cmd};

#[test]
#[ignore = "needs root"]
fn a_map_is_the_process_s_own_regular_file_in_its_own_namespaces() -> Result<()> {
    let script = "mount -t tmpfs none /tmp && echo && exec cat";
    let mut container = Command::new("unshare")
        .args(["--mount", "--pid", "--fork", "sh", "-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    BufReader::new(container.stdout.as_mut().unwrap()).read_line(&mut String::new())?;
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", container.id()))?;
    let pid: u32 = children.trim().parse()?;
    // An echo shows that the exec is over.
    std::io::Write::write_all(container.stdin.as_mut().unwrap(), b"\n")?;
    BufReader::new(container.stdout.as_mut().unwrap()).read_line(&mut String::new())?;
    let has_names = || {
        CodeMapFiles::open(&Process::read(pid).unwrap()).read().any(|map| map.names().count() == 1)
    };
    let map = format!("/proc/{pid}/root/tmp/perf-1.map");

    fs::write(&map, "100 10 spin\n")?;
    assert!(has_names());
    let sh = Shell::new()?;
    let (runlag, id) = (env!("CARGO_BIN_EXE_runlag"), pid.to_string());
    let refusal = cmd!(sh, "{runlag} catch --pid {id} --function spin --slower-than 1ms")
        .ignore_status()
        .read_stderr()?;
    assert!(refusal.contains("spin is JIT code"), "{refusal}");

    chown(&map, Some(65534), None)?;
    assert!(!has_names(), "another user's");
    chown(&map, Some(0), None)?;
    File::open(&map)?.set_modified(SystemTime::now() - Duration::from_hours(1))?;
    assert!(!has_names(), "an earlier process's");

    let outside = tempfile::NamedTempFile::new()?;
    fs::write(&outside, "100 10 spin\n")?;
    fs::remove_file(&map)?;
    symlink(&outside, &map)?;
    assert!(!has_names(), "a link out of the container");
    fs::remove_file(&map)?;
    cmd!(sh, "mkfifo {map}").run()?;
    assert!(!has_names(), "a pipe");
    container.wait()?;
    Ok(())
}
