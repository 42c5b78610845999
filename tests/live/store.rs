//! What the state directory keeps when tasks compete for it, and when it is full or removed.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, nap_on, spin_on};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::explain::{Hog, incident_at};
use crate::scene::{RUNLAG, alone, is_guest, json_lines, ms, output, start, stdout};

/// Writes incidents of pods that died six days ago, each with three blockers and their stacks.
pub fn fill_with_dead_pods(state: &Path, count: u64) -> Result<()> {
    let frames = Vec::from_iter((0..8).map(|depth| format!("batch::stage{depth}::process_block")));
    let stack = json!({"share": 0.3, "frames": frames});
    let blocker = json!({"tid": 9, "functions": frames, "stacks": [stack, stack, stack]});
    let blockers = json!(vec![blocker; 3]).to_string();
    for id in 1..=count {
        let time = SystemTime::now() - Duration::from_hours(6 * 24) + Duration::from_secs(id);
        let (time, folder) =
            (humantime::format_rfc3339(time), state.join(format!("incidents/{id}")));
        fs::create_dir_all(&folder)?;
        let summary = format!(
            r#"{{"version":1,"id":"{id}","time":"{time}","tid":1,"comm":"dead","cgroup":"/pod{id}",
                "group":"/pod{id}","delay_ns":900000000,"blockers":{blockers}}}"#
        );
        fs::write(folder.join("summary.json"), summary)?;
    }
    Ok(())
}

fn is_kept(state: &Path, id: u64) -> bool {
    state.join(format!("incidents/{id}")).is_dir()
}

/// What `explain` finds in the directory of an agent that has stopped.
fn explain_stored(agent: &Agent, selector: [&str; 2]) -> Result<Value> {
    let mut explain = Command::new(RUNLAG);
    explain.args(["explain", "--state-dir"]).arg(agent.folder.path().join("state"));
    Ok(json_lines(explain.args(selector))?.remove(0))
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn background_jobs_hide_nothing_of_the_server_in_their_cgroup() -> Result<()> {
    let (_alone, mut agent) = (alone(), start(&[])?);
    let home = Cgroup::for_real_time()?;
    let job = || {
        named("job").on(1).within(&home).spawn(|| {
            rustix::process::nice(19).unwrap();
            spin_on();
        })
    };
    let jobs = [job()?, job()?];
    sleep(ms(100));
    Hog::run(ms(600))?;
    let api = named("api").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let hog = Hog::run(ms(200))?;
    let incident = incident_at(&agent, &api, hog.middle_ns)?;
    assert!(agent.process.stop(Signal::TERM)?.success());

    for selector in [["--comm", "api"], ["--cgroup", &home.path]] {
        let worst = explain_stored(&agent, selector)?;
        assert_eq!(worst["comm"], "api", "{worst}");
        assert!(worst["delay_ns"].as_u64() >= incident["delay_ns"].as_u64(), "{worst}");
    }
    let job = explain_stored(&agent, ["--pid", &jobs[0].pid().to_string()])?;
    assert_eq!(job["is_background"], true, "{job}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_history_keeps_a_server_beside_a_noisier_task_and_says_what_it_covers() -> Result<()> {
    let (_alone, mut agent) = (alone(), start(&["--incident-threshold", "1h"])?);
    let home = Cgroup::for_real_time()?;
    let noisy = named("noisy").on(1).within(&home).real_time(1).spawn(nap_on)?;
    Hog::run(ms(600))?;
    sleep(ms(20));
    drop(noisy);
    let api = named("api").on(1).within(&home).real_time(1).spawn(nap_on)?;
    Hog::run(ms(200))?;
    eventually("the server to run", || {
        Ok(Some(api.kernel_delay()?).filter(|&delay| delay > 100_000_000))
    })?;
    assert!(agent.process.stop(Signal::TERM)?.success());

    let worst = explain_stored(&agent, ["--comm", "api"])?;
    let (delay_ns, kernel_ns) = (worst["delay_ns"].as_u64().unwrap(), api.kernel_delay()?);
    assert!((100_000_000..kernel_ns + 1_000_000).contains(&delay_ns), "{kernel_ns}: {worst}");
    let coverage = worst["coverage"].to_string();
    assert!(coverage.contains("may have waited longer"), "{coverage}");
    assert!(coverage.contains("the history covers only"), "{coverage}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_dead_pods_make_room_and_a_removed_directory_comes_back() -> Result<()> {
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    let state = folder.path().join("state");
    fill_with_dead_pods(&state, 1000)?;
    fs::write(state.join("incidents/1001"), "stray")?;
    let agent = Agent::start_in(RUNLAG.path(), folder, &[])?;
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let delay = |length| {
        let incident = incident_at(&agent, &victim, Hog::run(ms(length))?.middle_ns)?;
        anyhow::Ok(incident["id"].as_str().unwrap().parse::<u64>()?)
    };
    let ids = [delay(150)?, delay(400)?];
    assert!(ids.iter().all(|&id| id > 1001 && is_kept(&state, id)), "{ids:?}");
    assert!(!is_kept(&state, 1) && is_kept(&state, 1000));
    let (_, notes) = output(&mut agent.command("incidents"))?;
    assert!(notes.contains("of its incidents for age or room"), "{notes}");

    let removed = agent.folder.path().join("removed");
    fs::rename(&state, removed)?;
    eventually("the history", || Ok(fs::read_dir(state.join("history")).ok().map(drop)))?;
    assert!(delay(800)? > ids[1]);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_on_a_full_disk_old_incidents_make_room_and_a_failure_is_told() -> Result<()> {
    assert!(is_guest());
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    let state = folder.path().join("state");
    fs::create_dir(&state)?;
    stdout(Command::new("mount").args(["-t", "tmpfs", "-o", "size=4m", "none"]).arg(&state))?;
    let fill_disk = || assert!(fs::write(state.join("ballast"), vec![1; 5 << 20]).is_err());
    fill_disk();
    let mut agent = Agent::start_in(RUNLAG.path(), folder, &[])?;
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    Hog::run(ms(200))?;
    agent.scrape_until("the failure", |metrics| metrics.lost("store") > 0.0)?;
    let (listed, notes) = output(&mut agent.command("incidents"))?;
    assert!(listed.is_empty() && notes.contains("No space left on device"), "{notes}");
    assert!(agent.process.stop(Signal::TERM)?.success());

    fs::remove_file(state.join("ballast"))?;
    fill_with_dead_pods(&state, 500)?;
    fill_disk();
    let agent = Agent::start_in(RUNLAG.path(), agent.folder, &[])?;
    incident_at(&agent, &victim, Hog::run(ms(400))?.middle_ns)?;
    assert!(!is_kept(&state, 1) && is_kept(&state, 500));
    stdout(Command::new("umount").arg("-l").arg(&state)).map(drop)
}
