//! `sample` and `snapshot`, the budget, and incidents.

use std::time::Instant;

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, nap_on, pin};
use rustix::process::Signal;
use serde_json::Value;

use super::*;
use crate::scene::{RUNLAG, ms, start};

/// The incident of a delay that `hog` causes by becoming real-time for a while.
fn incident_caused_by(hog: &Workload, agent: &Agent) -> Result<Value> {
    let set_policy = |policy, sched_priority| {
        let parameters = libc::sched_param { sched_priority };
        #[expect(unsafe_code)]
        // SAFETY: the parameters outlive the call.
        let result = unsafe { libc::sched_setscheduler(hog.tid as i32, policy, &parameters) };
        assert_eq!(result, 0);
    };
    let home = Cgroup::scratch()?;
    // Real-time, so that it waits for nothing else.
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    set_policy(libc::SCHED_FIFO, 5);
    hog.run_for(250_000_000)?;
    // Running on, it would overwrite a small ring before the agent has looked.
    hog.process.signal(Signal::STOP)?;
    let incident = crate::scene::ended_incident(agent, &victim, ms(200))?;
    set_policy(libc::SCHED_OTHER, 0);
    hog.process.signal(Signal::CONT)?;
    assert_eq!(incident["blockers"][0]["tid"], hog.tid, "{incident}");
    Ok(incident)
}

fn explain_has_the_trace(model: &str, flags: &[&str]) -> Result<()> {
    let _pmu = Pmu::load(model)?;
    // Keeps this test and the agent off the hog's CPU.
    pin(0)?;
    // `compute` must outweigh the rest of a round, which emulation makes slow.
    let (agent, hog) = (start(flags)?, Workload::start("exec taskset 2 workload 3000 0 600")?);
    if flags.contains(&"sample") {
        incident_caused_by(&hog, &agent)?;
    }
    agent.scrape_until("tracing", |it| it.value("runlag_hwtrace_active") == 1.0)?;
    if flags.contains(&"64KiB") {
        // Enough for the ring to wrap.
        hog.run_for(1_500_000_000)?;
    }
    let incident = incident_caused_by(&hog, &agent)?;
    assert_eq!(incident["functions_from"], "hardware_trace", "{incident}");
    assert_eq!(incident["blockers"][0]["functions"][0], "compute", "{incident}");
    let id = incident["id"].as_str().unwrap();
    let text = stdout(agent.command("explain").arg(id))?;
    assert!(text.lines().next().unwrap().contains("compute"), "{text}");
    assert!(text.contains("functions from hardware trace"), "{text}");
    let recording = agent.folder.path().join("state/incidents").join(id).join("perf.data");
    let functions =
        stdout(Command::new(RUNLAG).args(["decode", "--functions", "-i"]).arg(recording))?;
    assert!(functions.contains("compute"), "{functions}");
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_incident_gets_the_hogs_function_from_a_ring_that_has_wrapped() -> Result<()> {
    explain_has_the_trace(NATIVE, &["--hw-trace", "snapshot", "--hw-trace-buffer", "64KiB"])
}

#[test]
#[cfg(target_arch = "aarch64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_incident_gets_it_from_a_shared_sink() -> Result<()> {
    explain_has_the_trace("model=etm4", &["--hw-trace", "snapshot"])
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_incident_gets_it_from_the_stream() -> Result<()> {
    explain_has_the_trace(NATIVE, &["--hw-trace", "stream"])
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_incident_gets_it_from_the_ring_that_sample_arms_after_the_first() -> Result<()> {
    explain_has_the_trace(
        NATIVE,
        &["--hw-trace", "sample", "--hw-trace-budget", "100", "--hw-trace-buffer", "64KiB"],
    )
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_sample_times_calls_and_lets_go_in_between() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let _workload = Workload::usual()?;
    let flags = ["--hw-trace", "sample", "--hw-trace-budget", "20", "--incident-threshold", "1h"];
    // The budget covers the whole agent, and under emulation its other work would take all of it.
    let little_else = ["--sample-rate", "0", "--max-tasks", "512"];
    let agent =
        start(&[&flags[..], &little_else, &["--hw-trace-function", "*@workload"]].concat())?;
    assert_sound(&wait_for_more(&agent, "compute", 20.0)?);
    let metrics = agent.scrape_until("a pause", |it| it.value("runlag_hwtrace_active") == 0.0)?;
    assert!(of(&metrics, "cut_calls_total", "serve", "") > 0.0);
    assert!((0.001..0.5).contains(&metrics.value("runlag_hwtrace_traced_ratio")));
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_stream_that_outruns_its_budget_pauses() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let _workload = Workload::start("exec taskset 2 workload 0 0 2000")?;
    let started = Instant::now();
    let agent =
        start(&["--hw-trace", "stream", "--hw-trace-budget", "5", "--hw-trace-function", "leaf"])?;
    let metrics = agent.scrape_until("dropped trace", |it| {
        it.lost("hwtrace_bytes") > 0.0 && timed(it, "leaf") > 0.0 && started.elapsed() > ms(10_000)
    })?;
    assert!(metrics.value("runlag_hwtrace_traced_ratio") < 0.5);
    // A round may run up a debt, which the pause after it repays.
    let allowed = || 0.05 * (started.elapsed().as_secs_f64() + 1.0);
    agent.scrape_until("a repaid debt", |it| {
        it.value("runlag_hwtrace_cpu_seconds_total") < allowed()
    })?;
    Ok(())
}
