//! `sample` and `snapshot`, the budget, and incidents.

use std::time::Instant;

use anyhow::Result;
use runlag_testkit::workload::{named, nap_on};
use serde_json::Value;

use super::*;
use crate::scene::{RUNLAG, ms, start};

/// The story of a delay that the workload causes as a real-time hog, once it comes from the trace.
fn traced_incident(agent: &Agent) -> Result<Value> {
    let hog = Workload::start("exec taskset 2 workload 300 0 200")?;
    let set_policy = |policy, sched_priority| {
        let parameters = libc::sched_param { sched_priority };
        #[expect(unsafe_code)]
        // SAFETY: the parameters outlive the call.
        let result = unsafe { libc::sched_setscheduler(hog.tid as i32, policy, &parameters) };
        assert_eq!(result, 0);
    };
    let json = |command: &mut Command| -> Result<Vec<Value>> {
        Ok(stdout(command.arg("--json"))?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?)
    };
    let story = eventually("an incident with trace", || {
        // A cgroup of its own each time, or its quota of incidents would soon be used up.
        let home = runlag_testkit::cgroup::Cgroup::scratch()?;
        let victim = named("victim").on(1).within(&home).spawn(nap_on)?;
        set_policy(libc::SCHED_FIFO, 5);
        std::thread::sleep(ms(250));
        set_policy(libc::SCHED_OTHER, 0);
        std::thread::sleep(ms(1000));
        for listed in json(agent.command("incidents").args(["--pid", &victim.pid().to_string()]))? {
            let story =
                json(agent.command("explain").arg(listed["id"].as_str().unwrap()))?.remove(0);
            if story["functions_from"] == "hardware_trace" && story["blockers"][0]["tid"] == hog.tid
            {
                return Ok(Some(story));
            }
        }
        Ok(None)
    })?;
    assert_eq!(story["blockers"][0]["functions"][0], "compute", "{story}");
    Ok(story)
}

fn explain_has_the_trace(model: &str, is_suitable: bool, flags: &[&str]) -> Result<()> {
    let Some(_pmu) = Pmu::load(model, is_suitable)? else { return Ok(()) };
    let agent = start(flags)?;
    let story = traced_incident(&agent)?;
    let id = story["id"].as_str().unwrap();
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
    explain_has_the_trace(NATIVE, true, &["--hw-trace", "snapshot", "--hw-trace-buffer", "64KiB"])
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_slow_or_from_a_shared_sink() -> Result<()> {
    explain_has_the_trace("model=etm4", !IS_X86, &["--hw-trace", "snapshot"])
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_slow_or_from_the_stream() -> Result<()> {
    explain_has_the_trace(NATIVE, true, &["--hw-trace", "stream"])
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_slow_or_from_the_ring_that_sample_arms_after_the_first() -> Result<()> {
    explain_has_the_trace(
        NATIVE,
        true,
        &["--hw-trace", "sample", "--hw-trace-budget", "100", "--hw-trace-buffer", "64KiB"],
    )
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_slow_sample_times_calls_and_lets_go_in_between() -> Result<()> {
    let Some(_pmu) = Pmu::load(NATIVE, true)? else { return Ok(()) };
    let _workload = Workload::usual()?;
    let flags = ["--hw-trace", "sample", "--hw-trace-budget", "20", "--incident-threshold", "1h"];
    let agent = start(&[&flags[..], &["--hw-trace-function", "*@workload"]].concat())?;
    assert_sound(&wait_for_more(&agent, "compute", 20.0)?);
    let metrics = agent.scrape_until("a pause", |it| it.value("runlag_hwtrace_active") == 0.0)?;
    assert!(of(&metrics, "cut_calls_total", "serve", "") > 0.0);
    assert!((0.001..0.5).contains(&metrics.value("runlag_hwtrace_traced_ratio")));
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_slow_a_stream_that_outruns_its_budget_pauses() -> Result<()> {
    let Some(_pmu) = Pmu::load(NATIVE, true)? else { return Ok(()) };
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
