//! The report log and `incidents --follow`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::agent::{Agent, Running, eventually, free_port, http_get};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, nap_on};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Signal;
use serde_json::Value;

use crate::explain::{Hog, incident_at};
use crate::scene::{RUNLAG, alone, json_lines, ms, start, stdout};

const AGENT: [&str; 5] = ["agent", "--socket", "socket", "--state-dir", "state"];

/// Whatever else the host is running has incidents too.
const NO_LIMIT: &str = "--report-rate=64MiB";

/// An agent that a shell starts with `script`, in which it is `"$@"`.
fn start_with(script: &str, flags: &[&str]) -> Result<Agent> {
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh", "-c", script, "sh"]).arg(RUNLAG).args(AGENT);
    Agent::launch(
        RUNLAG.path(),
        tempfile::tempdir()?,
        shell.arg("--listen=127.0.0.1:0").args(flags),
    )
}

/// Keeps a task in `home` waiting for 300 ms, and gives that incident.
fn stall_in(home: &Cgroup, agent: &Agent, victim: &[u8], hog: &[u8]) -> Result<Value> {
    let victim = named(victim).on(1).within(home).real_time(1).spawn(nap_on)?;
    let hog = Hog::run_as(hog, ms(300))?;
    let incident = incident_at(agent, &victim, hog.middle_ns)?;
    // Brings the accounts up to date while the hog lives, so that its functions have names.
    stdout(&mut agent.command("blame"))?;
    Ok(incident)
}

/// The same in a new cgroup, whose first incident is always kept.
fn stall(agent: &Agent, victim: &str) -> Result<Value> {
    stall_in(&Cgroup::for_real_time()?, agent, victim.as_bytes(), b"hog")
}

/// The complete lines.
fn lines_of(path: &Path) -> Result<Vec<Value>> {
    let text = fs::read_to_string(path)?;
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).context(line.to_owned())).collect()
}

fn is_end_of(line: &Value, incident: &Value) -> bool {
    line["id"] == incident["id"] && line["is_ongoing"] == false
}

fn line_for(incident: &Value, path: &Path) -> Result<Value> {
    eventually("the incident's line", || {
        let lines = if path.exists() { lines_of(path)? } else { Vec::new() };
        Ok(lines.into_iter().find(|line| is_end_of(line, incident)))
    })
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_incidents_and_blame_are_reported_with_any_names_across_a_rotation() -> Result<()> {
    let flags = ["--report-log=reports", "--report-threshold=1ms", NO_LIMIT];
    let (_alone, mut agent, parent) = (alone(), start(&flags)?, Cgroup::for_real_time()?);
    let [log, rotated] = ["reports", "reports.1"].map(|name| agent.folder.path().join(name));
    let home = parent.child(OsStr::from_bytes(b"<script>\"\xff.service"))?;
    let cgroup = format!("{}/<script>\"\\xff.service", parent.path);
    home.allow_real_time()?;

    let incident = stall_in(&home, &agent, b"'\"}\n{\xff", b"<script>\n\xfe")?;
    let line = line_for(&incident, &log)?;
    let explained = json_lines(agent.command("explain").arg(incident["id"].as_str().unwrap()))?;
    for (name, value) in explained[0].as_object().unwrap() {
        assert!(line[name] == *value || line["left_out"].is_object(), "{name}: {line}");
    }
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let host = stdout(Command::new("uname").arg("-n"))?;
    let fields = ["kind", "host", "boot_id", "comm", "cgroup"].map(|name| &line[name]);
    assert_eq!(fields, ["incident", host.trim(), boot_id.trim(), "'\"}\\x0a{\\xff", &cgroup]);
    assert_eq!(line["blockers"][0]["comm"], "<script>\\x0a\\xfe");

    fs::rename(&log, &rotated)?;
    line_for(&stall(&agent, "second")?, &log)?;
    let exact = agent.scrape()?.of_cgroup("runlag_cgroup_sched_delay_seconds_sum", &cgroup);
    assert!(agent.process.stop(Signal::TERM)?.success());

    // The clock may have begun a new minute at any point.
    let mut minutes = [lines_of(&rotated)?, lines_of(&log)?].concat();
    minutes.retain(|line| line["kind"] == "blame" && line["cgroup"] == cgroup);
    let reported: f64 = minutes.iter().map(|line| line["delay_ns"].as_f64().unwrap() / 1e9).sum();
    assert!((exact.unwrap() - reported).abs() <= 0.002, "{exact:?}: {minutes:?}");
    let mut blockers = minutes.iter().flat_map(|line| line["blockers"].as_array().unwrap());
    let is_the_hog = |it: &Value| {
        it["blocker_comm"] == "<script>\\x0a\\xfe"
            && it["functions"].to_string().contains("hog_the_cpu")
    };
    assert!(blockers.any(is_the_hog), "{minutes:?}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_by_default_no_task_name_stack_or_address_leaves_by_http_or_the_log() -> Result<()> {
    let (_alone, mut agent) = (alone(), start_with("exec \"$@\" >&2", &[])?);
    let home = Cgroup::for_real_time()?;
    let incident = stall_in(&home, &agent, b"secret-victim", b"secret-hog")?.to_string();
    let secrets = ["secret-victim", "secret-hog", "hog_the_cpu"];
    assert!(secrets.iter().all(|secret| incident.contains(secret)), "{incident}");

    let (_, mut told) = http_get(&agent.address, "/metrics")?;
    assert!(told.contains(&home.path) && !told.contains("runlag_reports_total"));
    for path in ["/", "/api/v1/incidents", "/api/v1/blame", "/debug/pprof/delay?seconds=1"] {
        told += &http_get(&agent.address, path)?.1;
    }
    let sockets =
        stdout(Command::new("ls").arg("-l").arg(format!("/proc/{}/fd", agent.process.0.id())))?;
    let tables = fs::read_to_string("/proc/net/tcp")?
        + &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let is_its_port = |row: &&str| {
        let columns = Vec::from_iter(row.split_whitespace());
        columns[3] == "0A" && sockets.contains(&format!("socket:[{}]", columns[9]))
    };
    assert_eq!(tables.lines().filter(is_its_port).count(), 1, "it listens on another port");

    assert!(agent.process.stop(Signal::TERM)?.success());
    told += &agent.log()?;
    for secret in secrets.into_iter().chain(["0x", "ffffffff"]) {
        assert_eq!(told.lines().find(|line| line.contains(secret)), None);
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_blocked_output_stalls_neither_the_agent_nor_its_shutdown() -> Result<()> {
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    let (_unread, mut pipe) = std::io::pipe()?;
    fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
    while pipe.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&pipe, OFlags::empty())?;

    // Its messages share the pipe, as they share the journal's socket under systemd.
    let address = format!("127.0.0.1:{}", free_port()?);
    let mut command = Command::new(RUNLAG);
    command
        .args(AGENT)
        .args(["--report-log=-", NO_LIMIT, "--listen", &address])
        .current_dir(&folder);
    let process = Running(command.stdout(pipe.try_clone()?).stderr(pipe).spawn()?);
    let mut agent = Agent::adopt(RUNLAG.path(), folder, process, address)?;

    // The first line is being written, and the second waits for it.
    stall(&agent, "first")?;
    stall(&agent, "second")?;
    let metrics = agent.scrape_until("a report to be dropped", |it| it.lost("report") > 0.0)?;
    assert_eq!(metrics.value("runlag_reports_total"), 0.0);
    assert!(agent.process.stop(Signal::TERM)?.success());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_full_disk_is_counted_and_leaves_no_part_of_a_line() -> Result<()> {
    let script = "mkdir disk && mount -t tmpfs -o size=4m none disk && exec \"$@\"";
    let (_alone, agent) = (alone(), start_with(script, &["--report-log=disk/reports", NO_LIMIT])?);
    let disk = Path::new("/proc").join(agent.process.0.id().to_string()).join("cwd/disk");
    let (log, filler) = (disk.join("reports"), disk.join("filler"));
    // The next line finds room for its start only.
    let mut file = File::options().append(true).open(&log)?;
    let padding = 4096 - (file.metadata()?.len() as usize + 100) % 4096;
    file.write_all(format!("{}{{}}\n", " ".repeat(padding)).as_bytes())?;
    assert!(fs::write(&filler, vec![0; 4 << 20]).is_err());

    stall(&agent, "first")?;
    agent.scrape_until("a report to be dropped", |it| it.lost("report") > 0.0)?;
    fs::remove_file(filler)?;
    let incident = stall(&agent, "second")?;
    assert!(line_for(&incident, &log)?["lost_reports"].as_u64() > Some(0));
    assert_eq!(agent.log()?.matches("disk/reports: No space left on device").count(), 1);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_follow_prints_the_kept_and_the_new_incidents_of_its_selection_once() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let (kept, output) = (stall(&agent, "chosen")?, agent.folder.path().join("followed"));
    let mut follow = agent.command("incidents");
    follow.args(["--follow", "--json", "--comm", "chosen"]).stdout(File::create(&output)?);
    let mut follow = Running(follow.spawn()?);
    line_for(&kept, &output)?;
    stall(&agent, "other")?;
    let new = stall(&agent, "chosen")?;
    assert_eq!(line_for(&new, &output)?, new);
    assert!(follow.stop(Signal::INT)?.success());

    let lines = lines_of(&output)?;
    assert!(lines.iter().all(|line| line["comm"] == "chosen"), "{lines:?}");
    let count = |incident| lines.iter().filter(|line| is_end_of(line, incident)).count();
    assert_eq!([count(&kept), count(&new)], [1, 1]);
    Ok(())
}
