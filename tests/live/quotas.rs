//! Delays under a CPU quota: how long, and whose quota it was.

use std::fs;
use std::thread::sleep;

use anyhow::{Context, Result};
use runlag_capture::{Cause, NotableDelay};
use runlag_testkit::agent::eventually;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, nap_on, spin, spin_on};

use crate::gaps::{MS, attach, notices_of};
use crate::ongoing::while_waiting;
use crate::scene::{alone, ended_incident, ms, stdout, usual};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_cgroup_that_holds_the_quota_is_named() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let pod = Cgroup::favoured()?;
    let _quota = pod.limit(10)?;
    let (sidecar, app) = (pod.child("sidecar")?, pod.child("app")?);
    if app.is_v1() {
        // A limit of its own, which it does not reach.
        fs::write(app.folder.join("cpu.cfs_period_us"), "1000000")?;
        fs::write(app.folder.join("cpu.cfs_quota_us"), "100000")?;
    }
    let _spender = named("sidecar").on(1).within(&sidecar).spawn(spin_on)?;
    let victim = named("app").on(1).within(&app).spawn(spin_on)?;
    let incident = ended_incident(&agent, &victim, ms(80))?;
    assert_eq!(incident["cause"], "throttled", "{incident}");
    let quota =
        serde_json::json!({"cgroup": pod.path, "runtime_ns": 10 * MS, "period_ns": 100 * MS});
    assert_eq!(incident["quota"], quota, "{incident}");
    let text = stdout(agent.command("explain").arg(incident["id"].as_str().context("no id")?))?;
    println!("{text}");
    let verdict =
        format!("because cgroup {} had used up its CPU quota of 10 ms per 100 ms.", pod.path);
    assert!(text.contains(&verdict), "{text}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_task_is_throttled_while_it_waits_and_when_it_is_moved_out() -> Result<()> {
    let (_alone, capture) = (alone(), attach()?);
    let (limited, free) = (Cgroup::favoured()?, Cgroup::favoured()?);
    let _quota = limited.limit(1)?;
    if limited.is_v1() {
        fs::write(limited.folder.join("cpu.cfs_period_us"), "1000000")?;
    } else {
        fs::write(limited.folder.join("cpu.max"), "1000 1000000")?;
    }
    let task = named("spinner").on(1).spawn(spin_on)?;
    let move_to =
        |cgroup: &Cgroup| fs::write(cgroup.folder.join("cgroup.procs"), task.pid().to_string());
    move_to(&limited)?;
    let assert_throttled = |delay: Option<&NotableDelay>| {
        let delay = delay.expect("the delay was not reported");
        println!("{delay:?}");
        assert!(delay.causes.total() >= 300 * MS);
        assert!(delay.causes[Cause::Throttled] >= delay.causes.total() / 10 * 8);
        let holder = delay.quota.and_then(|quota| capture.cgroup_path(quota.cgroup?));
        assert_eq!(holder.as_deref(), Some(limited.path.as_bytes()));
    };
    let (ongoing, longest) =
        while_waiting(&task, || (capture.ongoing_delays(MS), capture.longest_waits()))?;
    assert_throttled(ongoing.iter().find(|delay| delay.task.tid == task.pid()));
    assert!(longest.delay >= 300 * MS && longest.starvation < longest.delay, "{longest:?}");

    let before = task.kernel_run()?;
    move_to(&free)?;
    eventually("it to run", || Ok((task.kernel_run()? > before).then_some(())))?;
    assert_throttled(
        notices_of(&capture, &task).iter().rfind(|delay| delay.causes.total() >= 300 * MS),
    );
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn throttled_time_is_what_cpu_stat_says() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let home = Cgroup::favoured()?;
    let _quota = home.limit(10)?;
    let spinner = named("spinner").on(1).within(&home).spawn(spin_on)?;
    let series = format!(
        r#"runlag_cgroup_delay_cause_seconds_total{{cgroup="{}",cause="throttled"}}"#,
        home.path
    );
    // The cgroup has no series until its task has been through a switch.
    eventually("the quota to be spent", || Ok((throttled_seconds(&home)? > 0.0).then_some(())))?;
    // runlag counts a throttled span when the task next runs.
    let read = || {
        let (before, ran) = (throttled_seconds(&home)?, spinner.kernel_run()?);
        eventually("it to run", || Ok((spinner.kernel_run()? > ran).then_some(())))?;
        anyhow::Ok((before, agent.scrape()?.value(&series), throttled_seconds(&home)?))
    };
    let start = read()?;
    sleep(ms(800));
    let end = read()?;
    let (least, counted, most) = (end.0 - start.2, end.1 - start.1, end.2 - start.0);
    assert!(
        least > 0.3 && (least * 0.98..=most * 1.02).contains(&counted),
        "{least} {counted} {most}"
    );
    Ok(())
}

fn throttled_seconds(cgroup: &Cgroup) -> Result<f64> {
    let (key, unit) =
        if cgroup.is_v1() { ("throttled_time ", 1e9) } else { ("throttled_usec ", 1e6) };
    let stat = fs::read_to_string(cgroup.folder.join("cpu.stat"))?;
    Ok(stat.lines().find_map(|line| line.strip_prefix(key)).context(key)?.parse::<f64>()? / unit)
}

/// A kernel with real-time group scheduling keeps real-time tasks out of new cgroups.
#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_no_quota_throttles_a_real_time_task() -> Result<()> {
    let (_alone, capture) = (alone(), attach()?);
    let home = Cgroup::scratch()?;
    // Before the quota. It would throttle the victim on its way to being real-time, and only a
    // task's worst delay of each second is sent.
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let _quota = home.limit(1)?;
    let _spinner = named("spinner").on(1).within(&home).spawn(spin_on)?;
    eventually("the quota to be spent", || Ok((throttled_seconds(&home)? > 0.0).then_some(())))?;
    let block = || {
        while !victim.status("State").unwrap().starts_with('R') {}
        spin(ms(300));
    };
    named("hog").on(1).real_time(2).spawn(block)?.finish()?;
    let delays = notices_of(&capture, &victim);
    assert!(delays.iter().any(|delay| delay.causes.total() > 200 * MS), "{delays:?}");
    assert!(delays.iter().all(|delay| delay.causes[Cause::Throttled] == 0), "{delays:?}");
    Ok(())
}
