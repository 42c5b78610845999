//! Incidents, the history and `explain`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{ENDLESS, Process, keep_on, named, nap_on, rally, spin_on};
use rustix::process::Signal;
use serde_json::Value;

use crate::scene::{
    RUNLAG, alone, assert_near, hog_the_cpu, is_guest, json_lines, ms, start, stdout,
};

/// The task's first incident that satisfies `is_wanted`.
fn incident_of(agent: &Agent, task: &Process, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
    eventually("an incident", || {
        let listed =
            json_lines(agent.command("incidents").args(["--pid", &task.pid().to_string()]))?;
        Ok(listed.into_iter().find(&is_wanted))
    })
}

fn assert_blames_the_hog(story: &Value, hog: u32) {
    let blocker = &story["blockers"][0];
    assert_eq!((&blocker["tid"], &blocker["comm"]), (&hog.into(), &"hog".into()), "{story}");
    assert!(
        blocker["run_ns"].as_f64().unwrap() > 0.8 * story["delay_ns"].as_f64().unwrap(),
        "{story}"
    );
}

fn assert_names_its_function(story: &Value) {
    assert!(
        story["blockers"][0]["functions"][0]
            .as_str()
            .is_some_and(|name| name.ends_with("hog_the_cpu")),
        "{story}"
    );
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn an_incident_names_a_hog_that_has_exited_and_outlives_the_agent() -> Result<()> {
    let (_alone, mut agent) = (alone(), start(&[])?);
    agent.pin_threads(|_| 0)?;
    let home = Cgroup::favoured()?;
    let victim = named("victim").on(1).within(&home).spawn(nap_on)?;
    let hog = named("hog").on(1).real_time(5).spawn(|| {
        hog_the_cpu(ms(400));
        let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
    })?;
    let is_whole =
        |it: &Value| it["is_ongoing"] == false && it["delay_ns"].as_u64() > Some(300_000_000);
    let listed = incident_of(&agent, &victim, is_whole)?;
    assert_eq!(
        (&listed["cause"], &listed["cgroup"]),
        (&"other_cgroup".into(), &home.path.as_str().into())
    );
    let age = humantime::parse_rfc3339(listed["time"].as_str().unwrap())?.elapsed()?;
    assert!(age < ms(60_000));
    let id = listed["id"].as_str().unwrap();
    let story = &json_lines(agent.command("explain").arg(id))?[0];
    assert_blames_the_hog(story, hog.pid());
    assert_names_its_function(story);
    assert!(agent.scrape()?.value(r#"runlag_incidents_total{cause="other_cgroup"}"#) >= 1.0);

    agent.process.stop(Signal::KILL)?;
    let state = agent.folder.path().join("state");
    let text = stdout(Command::new(RUNLAG).args(["explain", id, "--state-dir"]).arg(&state))?;
    let verdict = text.lines().next().unwrap();
    assert!(
        verdict.starts_with("victim[")
            && verdict.contains("for hog[")
            && verdict.contains("hog_the_cpu"),
        "{text}"
    );
    assert!(text.contains("functions from stack samples"), "{text}");

    let recording = state.join("incidents").join(id).join("perf.data");
    for private in [&state, &recording] {
        assert_eq!(fs::metadata(private)?.permissions().mode() & 0o077, 0);
    }
    let mut from_file = Command::new(RUNLAG);
    let again =
        &json_lines(from_file.args(["explain", "--comm", "victim", "-i"]).arg(&recording))?[0];
    assert_near(
        "the delay",
        again["delay_ns"].as_f64().unwrap(),
        story["delay_ns"].as_f64().unwrap(),
        1e-6,
    );
    assert_blames_the_hog(again, hog.pid());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_hogs_function_is_found_in_its_own_container() -> Result<()> {
    const AS_HOG: &str = "RUNLAG_TEST_AS_HOG";
    if std::env::var_os(AS_HOG).is_some() {
        let mut hog = named("hog").on(1).real_time(5).spawn(|| hog_the_cpu(ms(400)))?;
        hog.wait_for_work()?;
        // Under emulation the agent can spend the hog's whole life on one symbol table.
        sleep(ms(if is_guest() { 5000 } else { 0 }));
        return Ok(());
    }
    let (_alone, agent) = (alone(), start(&[])?);
    // The investigator is held up for the hog's whole life, as it would be by a slow disk.
    agent.pin_threads(|name| usize::from(name == "runlag-incident"))?;
    let home = Cgroup::favoured()?;
    let victim = named("victim").on(1).within(&home).spawn(nap_on)?;
    // This very test, from a copy that exists only inside the container's mounts.
    let script = format!(
        "mount -t tmpfs none {0} && cp {1} {0}/hog && exec {0}/hog --ignored in_its_own_container",
        agent.folder.path().display(),
        std::env::current_exe()?.display()
    );
    stdout(Command::new("unshare").args(["-mpf", "sh", "-c", &script]).env(AS_HOG, "1"))?;
    assert_names_its_function(&incident_of(&agent, &victim, |it| {
        it["blockers"][0]["comm"] == "hog"
    })?);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_task_that_is_still_waiting_becomes_one_incident_that_is_completed_later() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let victim = named("victim").on(1).real_time(1).spawn(nap_on)?;
    let hog = named("hog").on(1).real_time(2).spawn(|| hog_the_cpu(ENDLESS))?;
    let ongoing = incident_of(&agent, &victim, |it| it["is_ongoing"] == true)?;
    assert_blames_the_hog(&ongoing, hog.pid());
    assert_names_its_function(&ongoing);
    drop(hog);
    let ended = incident_of(&agent, &victim, |it| it["is_ongoing"] == false)?;
    assert_eq!(ended["id"], ongoing["id"]);
    assert!(ended["delay_ns"].as_u64() > ongoing["delay_ns"].as_u64());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_short_delay_beside_a_throttled_cgroup_is_explained_after_a_wrap_and_a_restart() -> Result<()> {
    // Keeps the agent, and the commands that this test runs, off the victim's CPU.
    runlag_testkit::workload::pin(0)?;
    let (_alone, mut agent) = (alone(), start(&["--recorder-memory", "256KiB"])?);
    let (home, limited) = (Cgroup::favoured()?, Cgroup::favoured()?);
    let _quota = limited.limit(10)?;
    let spinner = named("spinner").on(0).within(&limited).spawn(spin_on)?;
    let victim = named("victim").on(1).within(&home).spawn(nap_on)?;
    let bursts = || {
        for _ in 0..20 {
            hog_the_cpu(ms(12));
            sleep(ms(60));
        }
    };
    let mut hog = named("hog").on(1).real_time(5).spawn(bursts)?;
    hog.finish()?;
    let throttled = incident_of(&agent, &spinner, |it| it["cause"] == "throttled")?;
    drop(victim);
    sleep(ms(700));
    let wrap = || rally(named("partner"), |paddle| (0..5000).for_each(|_| paddle.serve()));
    named("player").on(1).spawn(wrap)?.finish()?;
    assert!(agent.process.stop(Signal::TERM)?.success());

    let agent = Agent::start_in(RUNLAG.path(), agent.folder, &[])?;
    let story =
        &json_lines(agent.command("explain").args(["--cgroup", &home.path, "--since", "30m"]))?[0];
    assert_eq!((&story["comm"], &story["cause"]), (&"victim".into(), &"other_cgroup".into()));
    assert_blames_the_hog(story, hog.pid());
    let text = stdout(agent.command("explain").arg(throttled["id"].as_str().unwrap()))?;
    assert!(text.contains("used up its CPU quota"), "{text}");
    assert!(json_lines(agent.command("incidents").args(["--cgroup", &limited.path]))?.len() <= 9);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_lesser_victim_is_explained_from_the_flight_recorder_with_its_migration() -> Result<()> {
    let (_alone, agent) = (alone(), start(&["--incident-threshold", "1h"])?);
    let worse = named("worse").on(1).real_time(1).spawn(nap_on)?;
    let victim = named("victim").on(1).real_time(1).spawn(nap_on)?;
    let mut hog = named("hog").on(1).real_time(2).spawn(|| {
        hog_the_cpu(ms(150));
        victim.move_to(0).unwrap();
        hog_the_cpu(ms(150));
    })?;
    hog.finish()?;
    let story =
        &json_lines(agent.command("explain").args(["--pid", &victim.pid().to_string()]))?[0];
    assert_blames_the_hog(story, hog.pid());
    assert_eq!(
        (&story["migrations"][0]["to_cpu"], &story["cause"]),
        (&0.into(), &"own_cgroup".into())
    );
    drop(worse);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_full_disk_costs_no_finished_incident_and_no_metrics() -> Result<()> {
    assert!(is_guest());
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    let state = folder.path().join("state");
    fs::create_dir(&state)?;
    stdout(Command::new("mount").args(["-t", "tmpfs", "-o", "size=2m", "none"]).arg(&state))?;
    let agent = Agent::start_in(RUNLAG.path(), folder, &[])?;
    let stall = || {
        let home = Cgroup::scratch()?;
        let victim =
            named("victim").on(1).within(&home).spawn(|| keep_on(ENDLESS, || sleep(ms(1))))?;
        named("hog").on(1).real_time(5).spawn(|| hog_the_cpu(ms(200)))?.finish()?;
        anyhow::Ok((victim, home))
    };
    let (first, _home) = stall()?;
    let kept = incident_of(&agent, &first, |it| it["is_ongoing"] == false)?;
    assert!(fs::write(state.join("ballast"), vec![1; 3 << 20]).is_err());
    let _second = stall()?;
    agent.scrape_until("the failure", |metrics| metrics.lost("store") > 0.0)?;
    assert!(json_lines(&mut agent.command("incidents"))?.contains(&kept));
    fs::remove_file(state.join("ballast"))?;
    incident_of(&agent, &stall()?.0, |_| true)?;
    stdout(Command::new("umount").arg("-l").arg(&state)).map(drop)
}
