//! Staged scenes in which the cause of the delay is known.

use std::process::Command;
use std::thread::sleep;
use std::time::SystemTime;

use anyhow::Result;
use runlag_capture::{Cause, Causes};
use runlag_testkit::agent::Agent;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{ENDLESS, Process, keep_on, named, nap_on, spin, spin_on};
use rustix::process::Signal;
use serde_json::Value;

use crate::scene::{
    alone, ended_incident, hog_the_cpu, json_lines, ms, set_in_guest, staged_cause, stdout, usual,
};

const CAUSES: [&str; 7] = Causes::NAMES;

/// A cgroup's counters, between two readings of the kernel's total delay of some of its tasks.
struct Reading {
    kernel_before: f64,
    causes: [f64; CAUSES.len()],
    delays: f64,
    skipped_hooks: f64,
    kernel_after: f64,
}

fn read(agent: &Agent, cgroup: &Cgroup, tasks: &[&Process]) -> Result<Reading> {
    let kernel = || {
        anyhow::Ok(tasks.iter().map(|task| task.kernel_delay()).sum::<Result<u64>>()? as f64 / 1e9)
    };
    let (kernel_before, metrics, kernel_after) = (kernel()?, agent.scrape()?, kernel()?);
    let series = |cause| {
        format!(
            r#"runlag_cgroup_delay_cause_seconds_total{{cgroup="{}",cause="{cause}"}}"#,
            cgroup.path
        )
    };
    Ok(Reading {
        kernel_before,
        causes: CAUSES.map(|cause| metrics.0.get(&series(cause)).copied().unwrap_or(0.0)),
        delays: metrics
            .of_cgroup("runlag_cgroup_sched_delay_seconds_count", &cgroup.path)
            .unwrap_or(0.0),
        skipped_hooks: metrics.lost("switch") + metrics.lost("wakeup"),
        kernel_after,
    })
}

/// Each cause's share of the delay that a cgroup suffers once the scene has settled.
///
/// Where all of its tasks are pinned spinners, pass them: the causes must then add up to the delay
/// in their schedstat. For tasks that sleep and move, the kernel measures something else.
fn shares(
    agent: &Agent,
    cgroup: &Cgroup,
    spinners: &[&Process],
) -> Result<impl Fn(&str) -> f64 + use<>> {
    sleep(ms(500));
    let start = read(agent, cgroup, spinners)?;
    sleep(ms(1200));
    let end = read(agent, cgroup, spinners)?;
    let grown: Vec<_> =
        end.causes.iter().zip(start.causes).map(|(end, start)| end - start).collect();
    let total: f64 = grown.iter().sum();
    println!("{CAUSES:?} {grown:?}");
    assert!(total > 0.1, "the scene caused only {total} s of delay");
    if !spinners.is_empty() {
        // Each hook that the kernel skipped can leave one delay unknown.
        let unknown =
            (end.skipped_hooks - start.skipped_hooks) * total / (end.delays - start.delays);
        let least = end.kernel_before - start.kernel_after - unknown;
        let most = end.kernel_after - start.kernel_before;
        println!("schedstat: {least} to {most}; causes: {total}");
        assert!((least * 0.98..=most * 1.02).contains(&total));
    }
    // No scene stages these. `interruptions.rs` and `blame_real.rs` check them against the kernel.
    let staged = total - grown[Cause::Interrupt as usize] - grown[Cause::Steal as usize];
    assert!(staged > 0.05, "interrupts and steal left only {staged} s of delay");
    Ok(move |cause: &str| grown[CAUSES.iter().position(|&known| known == cause).unwrap()] / staged)
}

/// The incident of a task's worst delay since then.
fn explained(agent: &Agent, victim: &Process, since: SystemTime) -> Result<Value> {
    let since = humantime::format_rfc3339(since).to_string();
    let question = ["--tid", &victim.pid().to_string(), "--since", &since];
    Ok(json_lines(agent.command("explain").args(question))?.remove(0))
}

/// Whether an incident's blockers include this task, in a function whose name has this part.
fn names(incident: &Value, comm: &str, function: &str) -> bool {
    let mut blockers = incident["blockers"].as_array().into_iter().flatten();
    blockers.any(|it| it["comm"] == comm && it["functions"].to_string().contains(function))
}

#[track_caller]
fn assert_blames(incident: &Value, cause: &str, hog: [&str; 2]) {
    assert!(
        incident["blockers"][0]["comm"] == hog[0] && names(incident, hog[0], hog[1]),
        "{incident}"
    );
    assert_eq!(staged_cause(incident), cause, "{incident}");
}

/// Has `hogs` cause delays of many time slices, and gives the worst. One of a single slice can be any
/// other program's doing.
fn dominated(agent: &Agent, victim: &Process, hogs: &[&Process]) -> Result<Value> {
    let since = SystemTime::now();
    hogs.iter().try_for_each(|hog| hog.set_nice(-20))?;
    hogs[0].run_for(ms(400))?;
    hogs.iter().try_for_each(|hog| hog.set_nice(0))?;
    victim.run_for(ms(1))?;
    explained(agent, victim, since)
}

fn hog_on() {
    hog_the_cpu(ENDLESS);
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_neighbour_a_sibling_and_a_mix_of_both() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let (ours, theirs) = (Cgroup::favoured()?, Cgroup::favoured()?);
    let victim = named("victim").on(1).within(&ours).spawn(spin_on)?;
    let neighbour = named("neighbour").on(1).within(&theirs).spawn(hog_on)?;
    assert!(shares(&agent, &ours, &[&victim])?("other_cgroup") >= 0.9);
    ours.set_weight(Cgroup::FAVOURED_WEIGHT / 40);
    let incident = dominated(&agent, &victim, &[&neighbour])?;
    assert_blames(&incident, "other_cgroup", ["neighbour", "hog_the_cpu"]);
    ours.set_weight(Cgroup::FAVOURED_WEIGHT);

    let sibling = named("sibling").on(1).within(&ours).spawn(hog_on)?;
    let before = neighbour.kernel_run()?;
    let started = std::time::Instant::now();
    let mix = shares(&agent, &ours, &[&victim, &sibling])?;
    // While the neighbour runs both of ours wait, and otherwise one waits for the other.
    let theirs_ran =
        (neighbour.kernel_run()? - before) as f64 / started.elapsed().as_nanos() as f64;
    let expected = 2.0 * theirs_ran / (1.0 + theirs_ran);
    assert!((mix("other_cgroup") - expected).abs() < 0.1, "expected {expected}");
    assert!((mix("own_cgroup") - (1.0 - expected)).abs() < 0.1, "expected {expected}");
    let incident = dominated(&agent, &victim, &[&sibling, &neighbour])?;
    assert!(["neighbour", "sibling"].iter().all(|hog| names(&incident, hog, "")), "{incident}");

    drop(neighbour);
    assert!(shares(&agent, &ours, &[&victim, &sibling])?("own_cgroup") >= 0.9);
    assert_blames(
        &dominated(&agent, &victim, &[&sibling])?,
        "own_cgroup",
        ["sibling", "hog_the_cpu"],
    );
    drop(sibling);
    Ok(())
}

/// A fair time slice can fall between two samples, so these hogs are real-time and take long turns.
#[test]
#[ignore = "needs root: cargo xtask test"]
fn each_hog_of_one_delay_has_its_function() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let first = named("first").on(1).real_time(2).spawn(hog_on)?;
    first.run_for(ms(200))?;
    let second = named("second").on(1).real_time(3).spawn(hog_on)?;
    second.run_for(ms(200))?;
    // Stopped and not killed, so that their mappings can be read however late.
    first.signal(Signal::STOP)?;
    second.signal(Signal::STOP)?;
    let incident = ended_incident(&agent, &victim, ms(300))?;
    assert!(
        ["first", "second"].iter().all(|hog| names(&incident, hog, "hog_the_cpu")),
        "{incident}"
    );
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_cgroups_of_one_service_are_each_others_own() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let top = Cgroup::favoured()?;
    let service = top.child("web.service")?;
    let homes = [service.child("left")?, service.child("right")?];
    let rivals =
        homes.each_ref().map(|home| named("rival").on(1).within(home).spawn(spin_on).unwrap());
    assert!(shares(&agent, &service, &rivals.each_ref())?("own_cgroup") >= 0.9);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn an_ancestors_quota_is_throttling_even_for_a_task_that_sleeps_and_moves() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let limited = Cgroup::favoured()?;
    let _quota = limited.limit(10)?;
    let home = limited.child("inner")?;
    let spinner = named("spinner").on(1).within(&home).spawn(spin_on)?;
    assert!(shares(&agent, &home, &[&spinner])?("throttled") >= 0.9);

    // Woken into a queue that the spinners have already had throttled.
    let second = named("spinner").on(0).within(&home).spawn(spin_on)?;
    let _napper = named("napper").within(&home).spawn(|| keep_on(ENDLESS, || sleep(ms(30))))?;
    let share = shares(&agent, &home, &[])?;
    assert!(share("throttled") >= 0.85 && share("idle_cpu") < 0.05);
    drop((spinner, second));
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_real_time_hog_is_charged_for_all_of_the_wait_and_not_the_last_to_run() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let home = Cgroup::favoured()?;
    let victims = [(); 2].map(|()| named("victim").on(1).within(&home).spawn(spin_on).unwrap());
    let burst = || {
        spin(ms(200));
        sleep(ms(10));
    };
    let _hog = named("hog").on(1).real_time(5).spawn(|| keep_on(ENDLESS, burst))?;
    assert!(shares(&agent, &home, &victims.each_ref())?("other_cgroup") >= 0.9);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_migration_in_mid_wait_keeps_what_was_waited_before() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let home = Cgroup::favoured()?;
    let victim = named("victim").on(1).within(&home).spawn(|| keep_on(ENDLESS, || sleep(ms(1))))?;
    // Each time, the victim waits behind the hog on CPU 1 until it is moved to the idle CPU 0.
    let block_and_move = || {
        victim.move_to(1).unwrap();
        spin(ms(100));
        victim.move_to(0).unwrap();
        sleep(ms(20));
    };
    let _hog = named("hog").on(1).real_time(5).spawn(|| keep_on(ENDLESS, block_and_move))?;
    assert!(shares(&agent, &home, &[])?("other_cgroup") >= 0.9);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_busy_kernel_thread_is_a_cause_of_its_own() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let home = Cgroup::favoured()?;
    let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    // The page merger can be told to scan without pause.
    let _owner =
        named("owner").spawn(|| runlag_testkit::workload::offer_for_merging(16 << 20).unwrap())?;
    stdout(
        Command::new("sh")
            .args(["-c", "taskset -p 2 $(pidof ksmd) && renice -n -5 -p $(pidof ksmd)"]),
    )?;
    for (setting, value) in [("sleep_millisecs", "0"), ("pages_to_scan", "100000"), ("run", "1")] {
        set_in_guest(&format!("/sys/kernel/mm/ksm/{setting}"), value)?;
    }
    let since = SystemTime::now();
    let share = shares(&agent, &home, &[&victim]).map(|share| share("kernel_thread"));
    let incident = explained(&agent, &victim, since);
    set_in_guest("/sys/kernel/mm/ksm/run", "0")?;
    assert!(share? >= 0.9);
    assert_blames(&incident?, "kernel_thread", ["ksmd", "ksm_"]);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_new_cgroup_belongs_to_its_service_at_once() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let top = Cgroup::favoured()?;
    let service = top.child("web.service")?;
    // Each round is over well before the agent's next periodic look at the cgroups.
    for round in 0..4 {
        let homes =
            [service.child(format!("left{round}"))?, service.child(format!("right{round}"))?];
        let _rivals =
            homes.each_ref().map(|home| named("rival").on(1).within(home).spawn(spin_on).unwrap());
        sleep(ms(150));
    }
    let [own, other, ..] = read(&agent, &service, &[])?.causes;
    println!("own {own}, other {other}");
    assert!(own > 4.0 * other);
    Ok(())
}
