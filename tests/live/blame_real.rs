//! `blame` on real programs, against a `perf sched record` of the same period.

use std::collections::HashSet;
use std::process::{Command, Stdio};
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::eventually;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{Process, named, spin_on};
use runlag_testkit::{steal, tools};
use rustix::process::Signal;
use serde_json::Value;

use crate::blame::{assert_adds_up, blame, seconds};
use crate::perf_sched::{self, Reference, SOFTIRQ};
use crate::programs::{self, Redis, xz};
use crate::scene::{alone, ms, start};

fn prepare() -> Result<()> {
    tools::perf().and_then(|_| programs::install())
}

/// Stops the processes, and gives their threads.
fn stop(victims: &[&Process]) -> Result<HashSet<u32>> {
    let mut tids = HashSet::new();
    for victim in victims {
        victim.signal(Signal::STOP)?;
        for thread in std::fs::read_dir(format!("/proc/{}/task", victim.pid()))? {
            let thread = thread?;
            // It can be read as a number only once the thread has left its CPU.
            eventually("a victim to stop", || {
                let [status, call] =
                    ["status", "syscall"].map(|it| std::fs::read_to_string(thread.path().join(it)));
                Ok((status?.contains("State:\tT") && !call?.starts_with("running")).then_some(()))
            })?;
            tids.insert(thread.file_name().to_string_lossy().parse()?);
        }
    }
    Ok(tids)
}

struct Outcome {
    rows: Vec<Value>,
    perf: Reference,
    /// Seconds by which the two may differ on top of 5%.
    slack: f64,
}

impl Outcome {
    /// The victims are all of `home`'s processes. They run only while both tools watch.
    fn of(home: &Cgroup, victims: &[&Process], scene: impl FnOnce() -> Result<()>) -> Result<Self> {
        let tids = stop(victims)?;
        let (agent, stolen_before) = (start(&["--recorder-memory", "64MiB"])?, steal::total()?);
        let perf = perf_sched::record(&tids, || {
            victims.iter().try_for_each(|victim| victim.signal(Signal::CONT))?;
            scene()?;
            stop(victims).map(drop)
        })?;
        let stolen = (steal::total()? - stolen_before).as_secs_f64();
        let rows = blame(&agent, &["--cgroup", &home.path])?;
        assert_adds_up(&agent, home, &rows)?;
        // perf does not see steal. And the two read the clock one after the other.
        let mut slack = stolen * victims.len() as f64 + 0.01 + 1e-6 * perf.longest.len() as f64;
        let metrics = agent.scrape()?;
        // Each hook that the kernel skipped can cost one delay, or the name of one time slice.
        let skipped = metrics.lost("switch") + metrics.lost("wakeup");
        let delays = metrics.of_cgroup("runlag_cgroup_sched_delay_seconds_count", &home.path);
        let missing = (perf.longest.len() as f64 - delays.unwrap()).clamp(0.0, skipped);
        let unknown = seconds(&rows, |row| row["blocker"] == "unknown");
        slack += perf.longest[..missing as usize].iter().sum::<f64>()
            + unknown.min(skipped * perf.longest[0]);
        slack += perf.doubtful;
        println!("{skipped} hooks skipped, {missing} delays missing, {} s doubtful", perf.doubtful);
        let outcome = Self { rows, perf, slack };
        let all = outcome.perf.behind.values().sum();
        outcome.assert_same("all delay", seconds(&outcome.rows, |_| true), all);
        Ok(outcome)
    }

    fn assert_same(&self, what: &str, ours: f64, perfs: f64) {
        println!(
            "{what}: {ours:.4} s, and {perfs:.4} s by perf, within 5% and {:.4} s",
            self.slack
        );
        assert!(
            (ours - perfs).abs() <= 0.05 * perfs + self.slack,
            "{:#?}\n{:?}",
            self.rows,
            self.perf.behind
        );
    }

    fn assert_blamed(&self, name: &str, cgroup: &Cgroup) {
        let is_theirs =
            |row: &Value| row["blocker_comm"] == name && row["blocker_cgroup"] == cgroup.path;
        let blamed = seconds(&self.rows, is_theirs);
        self.assert_same(name, blamed, self.perf.behind[name]);
        assert!(blamed > 0.0, "{:#?}", self.rows);
    }
}

#[test]
#[ignore = "needs root, perf and Redis: cargo xtask test"]
fn host_only_redis_waits_for_xz_and_hardly_for_a_decoy() -> Result<()> {
    prepare()?;
    let _alone = alone();
    let [home, batch, decoy] = [(); 3].map(|()| Cgroup::favoured().unwrap());
    let redis = Redis::start(named("redis").on(1).within(&home))?;
    let outcome = Outcome::of(&home, &[&redis.process], || {
        let _load = redis.load(named("load").on(0).real_time(1), 4)?;
        let xz = xz(named("xz").on(1).within(&batch), 1)?;
        xz.run_for(ms(800))?;
        let mut sum = Command::new("sha1sum");
        named("decoy").on(1).within(&decoy).run(sum.arg("/dev/zero"))?.run_for(ms(100))
    })?;
    outcome.assert_blamed("xz", &batch);
    outcome.assert_blamed("sha1sum", &decoy);
    let first = outcome.rows.iter().find(|row| row["blocker"] == "task").unwrap();
    assert_eq!(first["blocker_comm"], "xz", "{:#?}", outcome.rows);
    Ok(())
}

#[test]
#[ignore = "needs root and perf: cargo xtask test"]
fn host_only_a_fork_storm_is_blamed_by_name_through_migrations() -> Result<()> {
    prepare()?;
    // Favoured ones would starve this thread, on both CPUs.
    let (_alone, home, storm) = (alone(), Cgroup::scratch()?, Cgroup::scratch()?);
    let victims = [(); 2].map(|()| named("victim").within(&home).spawn(spin_on).unwrap());
    let outcome = Outcome::of(&home, &victims.each_ref(), || {
        let mut shell = Command::new("sh");
        shell.args(["-c", "while :; do /bin/true & /bin/echo & wait; done"]).stdout(Stdio::null());
        let _shells = [(); 3].map(|()| named("sh").within(&storm).run(&mut shell).unwrap());
        // Both end up on one CPU each time, where one of them at least has to wait.
        for round in 0..60 {
            victims.iter().try_for_each(|victim| victim.move_to(round % 2))?;
            sleep(ms(20));
        }
        Ok(())
    })?;
    ["true", "echo", "sh"].iter().for_each(|name| outcome.assert_blamed(name, &storm));
    outcome.assert_blamed("victim", &home);
    assert!(outcome.perf.migrations >= 30, "{}", outcome.perf.migrations);
    Ok(())
}

#[test]
#[ignore = "needs root, perf and Redis: cargo xtask test"]
fn host_only_redis_is_throttled_because_of_xz_in_its_pod() -> Result<()> {
    prepare()?;
    let (_alone, pod) = (alone(), Cgroup::favoured()?);
    let (app, sidecar) = (pod.child("app")?, pod.child("sidecar")?);
    let redis = Redis::start(named("redis").on(1).within(&app))?;
    let _quota = pod.limit(20)?;
    let outcome = Outcome::of(&app, &[&redis.process], || {
        let xz = xz(named("xz").on(1).within(&sidecar), 1)?;
        let _load = redis.load(named("load").on(0).real_time(1), 1)?;
        xz.run_for(ms(250))
    })?;
    let Outcome { rows, perf, .. } = &outcome;
    let throttled = seconds(rows, |row| row["quota_cgroup"] == pod.path);
    // The pod outweighs all else, so Redis waits for anything but xz only when it is throttled.
    let outside = perf.behind.iter().filter(|(name, _)| *name != "xz").map(|(_, time)| time).sum();
    let ours = seconds(rows, |row| row["cause"] == "throttled" || row["blocker_comm"] != "xz");
    outcome.assert_same("not behind xz", ours, outside);
    assert!(throttled > outside / 2.0, "{rows:#?}");
    let by_xz = seconds(rows, |row| row["cause"] == "throttled" && row["blocker_comm"] == "xz");
    let spent = perf.ran["xz"] / (perf.ran["xz"] + perf.ran["redis-server"]);
    println!(
        "xz has {:.3} of the throttling, and spent {spent:.3} of the quota",
        by_xz / throttled
    );
    assert!((by_xz / throttled - spent).abs() < 0.15, "{rows:#?}");
    Ok(())
}

#[test]
#[ignore = "needs root, perf and Redis: cargo xtask test"]
fn host_only_loopback_softirqs_are_interrupts_and_no_tasks_time() -> Result<()> {
    prepare()?;
    let _alone = alone();
    let [home, batch, network] = [(); 3].map(|()| Cgroup::favoured().unwrap());
    let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    let redis = Redis::start(named("redis").on(1).within(&network))?;
    let outcome = Outcome::of(&home, &[&victim], || {
        let _load = redis.load(named("load").on(1).within(&network), 50)?;
        xz(named("xz").on(1).within(&batch), 1)?.run_for(ms(600))
    })?;
    let is_interrupt = |row: &Value| row["cause"] == "interrupt" && row["blocker"] == "none";
    let interrupt = seconds(&outcome.rows, is_interrupt);
    outcome.assert_same("softirqs", interrupt, outcome.perf.behind[SOFTIRQ]);
    assert!(interrupt > 0.02, "{:#?}", outcome.rows);
    outcome.assert_blamed("xz", &batch);
    ["redis-server", "redis-benchmark"].iter().for_each(|it| outcome.assert_blamed(it, &network));
    Ok(())
}
