//! Full rings, a busy PMU, and CPUs that come and go.

use anyhow::Result;
use rustix::process::Signal;

use super::*;
use crate::scene::{set_in_guest, start};

const STREAM: [&str; 4] = ["--hw-trace", "stream", "--hw-trace-function", "*@workload"];

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_ring_wraps_fills_and_is_enabled_again() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let workload = Workload::start("exec taskset 2 workload 2100 0 2000")?;
    let event = if IS_X86 { "intel_pt/noretcomp/u" } else { "cs_etm//u" };
    let agent =
        start(&[&STREAM[..], &["--hw-trace-buffer", "64KiB", "--hw-trace-event", event]].concat())?;
    let started_ns = workload.run_ns()?;
    let before =
        agent.scrape_until("three wraps", |it| it.value("runlag_hwtrace_bytes_total") > 2e5)?;
    let three_rings_ns = workload.run_ns()? - started_ns;
    agent.process.signal(Signal::STOP)?;
    workload.run_for(three_rings_ns)?;
    agent.process.signal(Signal::CONT)?;
    agent.scrape_until("the full ring", |it| {
        errors(it, "buffer_full") > errors(&before, "buffer_full")
    })?;
    let metrics = wait_for_more(&agent, "compute", 20.0)?;
    assert_sound(&metrics);
    // The call that the gap cut is counted.
    assert!(of(&metrics, "cut_calls_total", "serve", "") >= 1.0);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_busy_pmu_is_waited_for() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (_workload, holder) = (Workload::usual()?, start(&["--hw-trace", "snapshot"])?);
    let agent = start(&STREAM)?;
    agent.scrape_until("a second attempt", |it| errors(it, "busy") >= 2.0)?;
    assert_eq!(agent.log()?.matches("in use by another program").count(), 1);
    let refusal = agent.command("tail").arg("--calls").output()?;
    assert!(!refusal.status.success() && String::from_utf8(refusal.stderr)?.contains("in use"));
    drop(holder);
    assert_sound(&wait_for_more(&agent, "compute", 5.0)?);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_cpu_is_traced_again_after_it_was_offline() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (workload, agent) = (Workload::usual()?, start(&STREAM)?);
    let set_online = |state| set_in_guest("/sys/devices/system/cpu/cpu1/online", state);
    wait_for_more(&agent, "compute", 5.0)?;
    for is_noticed in [true, false] {
        agent.process.signal(if is_noticed { Signal::CONT } else { Signal::STOP })?;
        set_online("0")?;
        let meanwhile = is_noticed.then(|| wait_for_more(&agent, "compute", 50.0));
        set_online("1")?;
        meanwhile.transpose()?;
        agent.process.signal(Signal::CONT)?;
        stdout(Command::new("taskset").args(["-p", "2", &workload.tid.to_string()]))?;
        assert_sound(&wait_for_more(&agent, "compute", 50.0)?);
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_call_that_runs_in_part_on_an_untraced_cpu_is_cut() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let workload = Workload::start("exec taskset 2 workload 400000 0 1")?;
    let agent = start(&[&STREAM[..], &["--hw-trace-cpu", "1"]].concat())?;
    wait_for_more(&agent, "compute", 1.0)?;
    let cut = |metrics: &Metrics| of(metrics, "cut_calls_total", "compute", "");
    let before = agent.scrape()?;
    for cpus in ["1", "2"] {
        stdout(Command::new("taskset").args(["-p", cpus, &workload.tid.to_string()]))?;
        workload.run_for(50_000_000)?;
    }
    let metrics = wait_for_more(&agent, "compute", 2.0)?;
    assert!(cut(&metrics) > cut(&before));
    assert!(
        of(&metrics, "duration_seconds_sum", "compute", "") >= 0.39 * timed(&metrics, "compute")
    );
    Ok(())
}
