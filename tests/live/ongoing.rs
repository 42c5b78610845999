//! Delays that have not ended, and the incidents made of them.

use std::process::Command;
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{Process, named, nap_on, run_last, spin_on};
use rustix::process::Signal;
use serde_json::Value;

use crate::gaps::{MS, attach};
use crate::scene::{RUNLAG, alone, json_lines, ms, start, stdout};

/// What `look` sees of a spinner that, by the kernel's count, has been waiting for 300 ms or more.
pub fn while_waiting<T>(spinner: &Process, look: impl Fn() -> T) -> Result<T> {
    eventually("a long wait", || {
        let before = spinner.kernel_run()?;
        sleep(ms(320));
        let seen = look();
        Ok((spinner.kernel_run()? == before).then_some(seen))
    })
}

fn incidents(agent: &Agent) -> Result<Vec<Value>> {
    json_lines(agent.command("incidents").args(["--comm", "starved"]))
}

fn ongoing_incident(agent: &Agent) -> Result<Value> {
    eventually("an ongoing incident", || {
        Ok(incidents(agent)?.into_iter().find(|it| it["is_ongoing"] == true))
    })
}

/// Both are real-time, because the kernel would give a normal task a little time every second.
fn starve() -> Result<[Process; 2]> {
    let victim = named("starved").on(1).real_time(1).spawn(nap_on)?;
    Ok([named("hog").on(1).real_time(2).spawn(spin_on)?, victim])
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_starvation_is_seen_from_a_pid_namespace() -> Result<()> {
    let _alone = alone();
    let mut command = Command::new("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc"]).arg(RUNLAG.path());
    command.args(
        "agent --tier metrics --listen 127.0.0.1:0 --socket socket --state-dir state".split(' '),
    );
    for begins_first in [false, true] {
        let early = if begins_first { Some(starve()?) } else { None };
        let agent = Agent::launch(RUNLAG.path(), tempfile::tempdir()?, &mut command)?;
        let _tasks = early.map_or_else(starve, Ok)?;
        let incident = ongoing_incident(&agent)?;
        assert_eq!(incident["blockers"][0]["comm"], "hog", "{incident}");
        let worst = json_lines(agent.command("explain").args(["--comm", "starved"]))?.remove(0);
        assert!(
            worst["is_ongoing"] == true
                && worst["delay_ns"].as_u64() > incident["delay_ns"].as_u64(),
            "{worst}"
        );
        let starvation = agent.scrape()?.value("runlag_longest_starvation_seconds");
        assert!(Some(starvation * 1e9) > worst["delay_ns"].as_f64());
        println!("{}", stdout(agent.command("explain").args(["--comm", "starved"]))?);
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_no_incident_is_still_waiting_after_its_task_or_its_agent_has_gone() -> Result<()> {
    let _alone = alone();
    // The kernel side never reports the end of a wait whose start it did not see.
    let tasks = starve()?;
    let mut agent = start(&[])?;
    ongoing_incident(&agent)?;
    drop(tasks);
    let is_over = |it: &Value| it["is_ongoing"] == false;
    eventually("the incident to end", || Ok(incidents(&agent)?.iter().all(is_over).then_some(())))?;

    drop(agent);
    agent = start(&[])?;
    let tasks = starve()?;
    let id = ongoing_incident(&agent)?["id"].clone();
    agent.process.stop(Signal::KILL)?;
    drop(tasks);
    let agent = Agent::start_in(RUNLAG.path(), agent.folder, &[])?;
    let incident = incidents(&agent)?.into_iter().find(|it| it["id"] == id).unwrap();
    assert!(is_over(&incident) && incident["is_end_unknown"] == true, "{incident}");
    let text = stdout(agent.command("explain").arg(id.as_str().unwrap()))?;
    assert!(text.contains("waited at least"), "{text}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn work_that_asked_to_run_last_is_background_and_does_not_starve() -> Result<()> {
    let (_alone, capture) = (alone(), attach()?);
    let home = Cgroup::scratch()?;
    let _rival = named("rival").on(1).within(&home).spawn(spin_on)?;
    let job = named("job").on(1).within(&home).spawn(|| {
        run_last().unwrap();
        spin_on();
    })?;
    let (ongoing, longest) =
        while_waiting(&job, || (capture.ongoing_delays(MS), capture.longest_waits()))?;
    let delay = ongoing.iter().find(|delay| delay.task.tid == job.pid()).expect("no delay");
    assert!(delay.is_background, "{delay:?}");
    assert!(longest.delay >= 300 * MS && longest.starvation < delay.causes.total(), "{longest:?}");
    Ok(())
}
