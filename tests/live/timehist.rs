//! `timehist --last`, `latency --last` and `record`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::{Agent, Running, eventually};
use runlag_testkit::perf;
use runlag_testkit::workload::{Process, keep_on, named, spin};
use rustix::process::Signal;
use serde_json::Value;

use crate::scene::{RUNLAG, Row, Rows, Watch, alone, ms, start, stdout};

/// A task that sleeps 20 times beside one that spins. Both are done when this returns.
fn spike() -> Result<[Process; 2]> {
    let mut hog = named("hog").on(0).spawn(|| spin(ms(150)))?;
    let mut napper = named("napper").on(0).spawn(|| (0..20).for_each(|_| sleep(ms(3))))?;
    hog.finish()?;
    napper.finish()?;
    Ok([hog, napper])
}

fn values(row: &Row) -> (u64, u32, &Option<String>, [Option<u64>; 3]) {
    (row.time_ns, row.cpu, &row.comm, [row.wait_ns, row.delay_ns, row.run_ns])
}

fn last(agent: &Agent, subcommand: &str, flags: &[&str]) -> Result<String> {
    stdout(agent.command(subcommand).args(["--last", "10min"]).args(flags))
}

fn rows_of(file: &Path) -> Result<Rows> {
    Rows::parse(&stdout(Command::new(RUNLAG).args(["timehist", "--json", "-i"]).arg(file))?)
}

fn files_in(folder: &Path) -> Result<usize> {
    Ok(fs::read_dir(folder)?.count())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_past_has_the_rows_that_tail_showed() -> Result<()> {
    let _alone = alone();
    let agent = start(&[])?;
    let watch = Watch::start(&agent)?;
    let [_hog, napper] = spike()?;
    let (live, pid) = (watch.finish()?, napper.pid().to_string());
    let live = live.of(napper.pid());

    let past = Rows::parse(&last(&agent, "timehist", &["--json", "--pid", &pid])?)?;
    assert!(
        past.all.len() >= 20 && past.all.iter().map(values).eq(live.iter().copied().map(values))
    );
    assert!(past.all.iter().map(|row| &row.cgroup).eq(live.iter().map(|row| &row.cgroup)));
    assert!(last(&agent, "timehist", &["--cgroup", "/no/such"])?.lines().count() == 3);
    let wakeups = last(&agent, "timehist", &["-w", "--comm", "napper"])?;
    assert!(wakeups.contains(&format!("awakened: napper[{pid}]")), "{wakeups}");

    let table = last(&agent, "latency", &["--json", "--tid", &pid])?;
    let entry: Value = serde_json::from_str(table.lines().next().unwrap_or_default())?;
    assert_eq!(entry["max_delay_ns"].as_u64(), live.iter().filter_map(|row| row.delay_ns).max());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn asking_for_more_than_is_held_says_so() -> Result<()> {
    let _alone = alone();
    let agent = start(&[])?;
    let _napper = named("napper").spawn(|| keep_on(ms(60_000), || sleep(ms(2))))?;
    sleep(ms(300));
    let messages = |span| -> Result<String> {
        let output = agent.command("timehist").args(["--last", span]).output()?;
        assert!(output.status.success());
        Ok(String::from_utf8(output.stderr)?)
    };
    assert!(messages("1h")?.contains("holds only the last"));
    assert_eq!(messages("250ms")?, "");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_saved_past_has_the_same_rows_and_is_private() -> Result<()> {
    let _alone = alone();
    let agent = start(&[])?;
    let tasks = spike()?;
    let file = agent.folder.path().join("past.data");
    stdout(agent.command("record").args(["--last", "10min", "-o"]).arg(&file))?;
    assert_eq!(file.metadata()?.permissions().mode() & 0o777, 0o600);

    let (past, saved) = (Rows::parse(&last(&agent, "timehist", &["--json"])?)?, rows_of(&file)?);
    for tid in tasks.iter().map(Process::pid) {
        assert_eq!(past.of(tid).len(), saved.of(tid).len());
        let pairs = past.of(tid).into_iter().zip(saved.of(tid));
        let measured = Vec::from_iter(pairs.filter(|(past, _)| past.delay_ns.is_some()));
        assert!(!measured.is_empty());
        for (past, saved) in measured {
            assert_eq!(values(past), values(saved));
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs root and perf: cargo xtask test"]
fn host_only_perf_opens_a_standalone_recording_of_a_command() -> Result<()> {
    perf::command()?;
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    let run = |mut command: Command, words: &str| -> Result<String> {
        let output = command.args(words.split(' ')).current_dir(&folder).output()?;
        let messages = String::from_utf8(output.stderr)?;
        assert!(output.status.success() && !messages.contains("Warning"), "{words}: {messages}");
        Ok(String::from_utf8(output.stdout)?)
    };
    fs::write(folder.path().join("naps"), "for n in 1 2 3 4 5 6 7 8; do sleep 0.02; done")?;
    run(Command::new(RUNLAG), "record --socket none -- sh naps")?;
    let ours = run(Command::new(RUNLAG), "timehist --state -n --show-prio")?;
    let theirs = run(perf::command()?, "sched timehist --state -n --show-prio")?;
    assert_eq!(ours.lines().count(), theirs.lines().count());
    // Time, CPU and run time hold for every row. runlag has no run time after a missing switch.
    for (ours, theirs) in ours.lines().zip(theirs.lines()).skip(3) {
        let run_time = |row: &str| {
            let (columns, _) = row.rsplit_once(" next: ").unwrap();
            columns.split_whitespace().nth_back(1).unwrap().to_owned()
        };
        assert_eq!(ours[..23], theirs[..23]);
        assert!([run_time(theirs), "0.000".into()].contains(&run_time(ours)), "{ours}\n{theirs}");
    }
    // In the other columns, the host's other tasks may meet the cases in which perf is wrong.
    let equal = || ours.lines().zip(theirs.lines()).filter(|(ours, theirs)| ours == theirs);
    assert!(equal().filter(|(row, _)| row.get(24..30) == Some("sleep[")).count() >= 8, "{ours}");

    let script = run(perf::command()?, "script")?;
    assert_eq!(script.matches("sched:sched_switch:").count(), ours.lines().count() - 3);
    assert!(
        script.contains("sched:sched_waking: comm=sleep") && script.contains("prev_comm=sleep")
    );
    assert!(run(perf::command()?, "sched latency")?.contains("sleep:"));
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_duration_or_ctrl_c_leaves_a_valid_file() -> Result<()> {
    let _alone = alone();
    let (agent, folder) = (start(&[])?, tempfile::tempdir()?);
    let napper = named("napper").spawn(|| keep_on(ms(600_000), || sleep(ms(2))))?;
    let file = folder.path().join("perf.data");
    stdout(agent.command("record").args(["--duration", "300ms", "-o"]).arg(&file))?;
    let timed = rows_of(&file)?;
    let end = timed.of(napper.pid()).last().map(|row| row.time_ns);
    assert!(end <= timed.all.first().map(|row| row.time_ns + 300_000_000));

    let mut recorder = Running(record_until_stopped(&agent, &file)?);
    sleep(ms(300));
    assert!(recorder.stop(Signal::INT)?.success());
    assert!(Some(rows_of(&file)?.of(napper.pid())[0].time_ns) > end);
    assert_eq!(files_in(folder.path())?, 1);
    Ok(())
}

/// Returns once it is recording.
fn record_until_stopped(agent: &Agent, file: &Path) -> Result<std::process::Child> {
    let log = tempfile::NamedTempFile::new()?;
    let child = agent.command("record").arg("-o").arg(file).stderr(log.reopen()?).spawn()?;
    eventually("record to start", || {
        Ok(fs::read_to_string(&log)?.contains("Ctrl-C").then_some(()))
    })?;
    Ok(child)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_failed_run_leaves_the_existing_file_alone() -> Result<()> {
    let _alone = alone();
    let (mut agent, folder) = (start(&[])?, tempfile::tempdir()?);
    let file = folder.path().join("perf.data");
    fs::write(&file, "precious")?;
    let output = agent.command("record").arg("-o").arg(&file).args(["--", "/no/such"]).output()?;
    assert!(
        output.status.code() == Some(1) && String::from_utf8(output.stderr)?.contains("/no/such")
    );

    // A limit on file size stands for a full disk.
    let script =
        r#"trap "" XFSZ; ulimit -f 1; exec "$0" record --last 10min --socket "$1" -o "$2""#;
    let _tasks = spike()?;
    let output = Command::new("sh")
        .args(["-c", script])
        .arg(RUNLAG)
        .args([&agent.socket(), &file])
        .output()?;
    assert!(
        output.status.code() == Some(1)
            && String::from_utf8(output.stderr)?.contains("cannot write")
    );
    assert_eq!(files_in(folder.path())?, 1);

    // What was recorded before the agent went away is kept under another name.
    let mut recorder = Running(record_until_stopped(&agent, &file)?);
    let [_, napper] = spike()?;
    sleep(ms(300));
    agent.process.stop(Signal::KILL)?;
    assert_eq!(recorder.wait()?.code(), Some(1));
    assert_eq!(fs::read_to_string(&file)?, "precious");
    let kept =
        fs::read_dir(&folder)?.flatten().map(|entry| entry.path()).find(|path| *path != file);
    rows_of(&kept.unwrap_or_default())?.of(napper.pid());
    Ok(())
}
