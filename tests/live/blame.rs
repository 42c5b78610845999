//! `blame` and the blocker series, against the kernel's own figures.

use std::hint::black_box;
use std::process::Command;
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::steal;
use runlag_testkit::workload::{keep_on, named, ping_pong, spin_on};
use rustix::process::Signal;
use serde_json::Value;

use crate::scene::{RUNLAG, alone, assert_near, json_lines, ms, start, stdout};

pub fn blame(agent: &Agent, flags: &[&str]) -> Result<Vec<Value>> {
    json_lines(agent.command("blame").args(flags))
}

fn sum(rows: &[Value], field: &str, is_wanted: impl Fn(&Value) -> bool) -> f64 {
    rows.iter().filter(|row| is_wanted(row)).map(|row| row[field].as_f64().unwrap()).sum()
}

pub fn seconds(rows: &[Value], is_wanted: impl Fn(&Value) -> bool) -> f64 {
    sum(rows, "delay_ns", is_wanted) / 1e9
}

/// The cgroup's tasks must have ended.
pub fn assert_adds_up(agent: &Agent, home: &Cgroup, rows: &[Value]) -> Result<()> {
    let exact = agent.scrape()?.of_cgroup("runlag_cgroup_sched_delay_seconds_sum", &home.path);
    assert_near("all rows", seconds(rows, |_| true), exact.unwrap(), 1e-6);
    Ok(())
}

#[inline(never)]
fn major_work() {
    for round in 0..20_000_u32 {
        black_box(round);
    }
}

#[inline(never)]
fn minor_work() {
    for round in 0..20_001_u32 {
        black_box(round);
    }
}

/// 400 bursts of so many microseconds, of which every fourth is in `minor_work`.
fn bursts(microseconds: u32) {
    for burst in 0..400 {
        keep_on(ms(1) * microseconds / 1000, if burst % 4 == 0 { minor_work } else { major_work });
        sleep(ms(3));
    }
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_short_bursts_are_blamed_by_their_run_time_and_their_functions() -> Result<()> {
    let (_alone, agent) = (alone(), start(&["--sample-rate", "997"])?);
    let (home, elsewhere) = (Cgroup::scratch()?, Cgroup::scratch()?);
    let (large, small) = (Cgroup::favoured()?, Cgroup::favoured()?);
    let stolen_before = steal::total()?;
    let runs = {
        let _victim = named("victim").on(1).within(&home).spawn(spin_on)?;
        // It enters its cgroup only once it has left the victim's CPU.
        let _bystander = named("bystander").on(0).spawn(|| {
            elsewhere.enter().unwrap();
            spin_on();
        })?;
        let mut large = named("large").on(1).within(&large).spawn(|| bursts(1800))?;
        let mut small = named("small").on(1).within(&small).spawn(|| bursts(600))?;
        large.finish()?;
        small.finish()?;
        // Functions are named while their processes live.
        blame(&agent, &[])?;
        [large.kernel_run()?, small.kernel_run()?].map(|run| run as f64 / 1e9)
    };
    // Steal comes out of a delay's blockers only roughly. The kernel counts it in steps of 10 ms.
    let stolen = (steal::total()? - stolen_before + ms(10)).as_secs_f64();
    let rows = blame(&agent, &["--cgroup", &home.path, "--by", "function"])?;
    let by = |blocker: &Cgroup| seconds(&rows, |row| row["blocker_cgroup"] == blocker.path);
    // This kernel may count softirqs in a task's run time.
    let interrupted = seconds(&rows, |row| row["cause"] == "interrupt");
    for (blamed, run) in [by(&large), by(&small)].into_iter().zip(runs) {
        println!("blamed {blamed} s, ran {run} s, at most {stolen} s stolen");
        assert!((0.95 * run - stolen - interrupted..=1.05 * run + stolen).contains(&blamed));
    }
    assert_eq!(by(&elsewhere), 0.0);
    assert_adds_up(&agent, &home, &rows)?;

    let is_in = |row: &Value, name| {
        row["blocker_comm"] == "large"
            && row["function"].as_str().is_some_and(|it| it.ends_with(name))
    };
    let major =
        seconds(&rows, |row| is_in(row, "major_work")) / seconds(&rows, |row| is_in(row, "_work"));
    let samples = sum(&rows, "samples", |row| is_in(row, "_work"));
    let standard_error = (0.75 * 0.25 / samples).sqrt();
    assert!(samples > 300.0 && (major - 0.75).abs() < 4.0 * standard_error, "{major} of {samples}");

    let metrics = agent.scrape()?;
    let pair = format!(r#"{{cgroup="{}",blocker="{}"}}"#, home.path, large.path);
    let series = metrics.value(&format!("runlag_cgroup_delay_blocker_seconds_total{pair}"));
    assert_near("the series", series, by(&large), 1e-6);
    let victims = blame(&agent, &["--blocker", &large.path])?;
    assert_near(
        "the other direction",
        seconds(&victims, |row| row["cgroup"] == home.path),
        series,
        1e-6,
    );
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn throttling_is_blamed_on_the_sidecar_that_spent_the_pods_allowance() -> Result<()> {
    let (_alone, agent, pod) = (alone(), start(&[])?, Cgroup::favoured()?);
    let _quota = pod.limit(20)?;
    let (app, sidecar) = (pod.child("app")?, pod.child("sidecar")?);
    let spender = named("spender").on(1).within(&sidecar).spawn(spin_on)?;
    let naps = || keep_on(ms(2500), || sleep(ms(20)));
    named("api").on(1).within(&app).spawn(naps)?.finish()?;
    drop(spender);
    let rows = blame(&agent, &["--cgroup", &app.path])?;
    let first = &rows[0];
    assert_eq!(
        [&first["cause"], &first["quota_cgroup"], &first["blocker_cgroup"], &first["blocker_comm"]],
        ["throttled", &pod.path, &sidecar.path, "spender"],
        "{rows:?}"
    );
    assert_adds_up(&agent, &app, &rows)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn what_the_flight_recorder_lost_is_unknown_and_the_history_survives_a_kill() -> Result<()> {
    let (_alone, mut agent) = (alone(), start(&["--recorder-memory", "256KiB"])?);
    let (home, neighbour) = (Cgroup::favoured()?, Cgroup::favoured()?);
    let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    // Once the agent has the cgroup's name.
    blame(&agent, &[])?;
    agent.process.signal(Signal::STOP)?;
    let hog = named("hog").on(1).within(&neighbour).spawn(spin_on)?;
    sleep(ms(1000));
    drop((victim, hog));
    let overwrite = || ping_pong(named("partner"), |pair| (0..5000).for_each(|_| pair.ping()));
    named("player").on(1).spawn(overwrite)?.finish()?;
    agent.process.signal(Signal::CONT)?;

    let rows = blame(&agent, &["--cgroup", &home.path])?;
    assert_eq!([&rows[0]["cause"], &rows[0]["blocker"]], ["other_cgroup", "unknown"], "{rows:?}");
    assert_eq!(seconds(&rows, |row| row["blocker_comm"] == "player"), 0.0);
    assert_adds_up(&agent, &home, &rows)?;

    let mut offline = Command::new(RUNLAG);
    offline.args(["blame", "--json", "--cgroup", &home.path, "--state-dir"]);
    offline.arg(agent.folder.path().join("state"));
    let first_delay = |lines: &[u8]| {
        let row: Value = serde_json::from_slice(lines.split(|&byte| byte == b'\n').next()?).ok()?;
        row["delay_ns"].as_u64().filter(|_| row["blocker"] == "unknown")
    };
    let saved =
        eventually("the minute to be saved", || Ok(first_delay(&offline.output()?.stdout)))?;
    assert_eq!(saved, rows[0]["delay_ns"]);
    agent.process.stop(Signal::KILL)?;
    let agent = Agent::start_in(RUNLAG.path(), agent.folder, &[])?;
    assert_eq!(blame(&agent, &["--cgroup", &home.path])?[0]["delay_ns"], saved);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_what_the_history_cannot_answer_is_refused() -> Result<()> {
    let (_alone, agent, parent) = (alone(), start(&[])?, Cgroup::scratch()?);
    let unit = parent.child("api.service")?;
    let inner = unit.child("inner")?;
    named("napper").within(&inner).spawn(|| keep_on(ms(100), || sleep(ms(1))))?.finish()?;
    let off = start(&["--blame", "off"])?;
    for (agent, flags, reason) in [
        (&agent, ["--pid", "1"], "cannot answer --pid"),
        (&agent, ["--cgroup", &inner.path], "with the rest of"),
        (&agent, ["--comm", "nappr"], "did you mean napper"),
        (&agent, ["--until", "1h"], "covers nothing"),
        (&off, ["--since", "1h"], "--blame off"),
    ] {
        let output = agent.command("blame").args(flags).output()?;
        let message = String::from_utf8(output.stderr)?;
        assert!(
            output.status.code() == Some(1) && message.contains(reason),
            "{flags:?}: {message}"
        );
    }
    let text = stdout(agent.command("blame").args(["--unit", "api"]))?;
    assert!(text.starts_with(&unit.path) && text.contains("you asked about 15m"), "{text}");
    Ok(())
}
