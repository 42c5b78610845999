//! What the real drivers do that their interface does not promise.

#![cfg(target_arch = "x86_64")]

use rustix::process::Signal;

use super::*;
use crate::scene::{set_in_guest, start};

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_threads_that_met_a_full_ring_are_traced_again() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    // Both have to come to the CPU while the ring is full, and the second later on as well.
    let filler = Workload::start(&format!("{} 0 1000 2000", Workload::copy_command("filler")))?;
    let workload = Workload::usual()?;
    filler.process.signal(Signal::STOP)?;
    let event = "intel_pt/noretcomp/u";
    let flags = format!(
        "--hw-trace stream --hw-trace-function compute --hw-trace-buffer 64KiB \
         --hw-trace-event {event} --hw-trace-pid {},{}",
        filler.pid, workload.pid
    );
    let agent = start(&Vec::from_iter(flags.split(' ')))?;
    wait_for_more(&agent, "compute", 5.0)?;
    agent.process.signal(Signal::STOP)?;
    filler.process.signal(Signal::CONT)?;
    // Each round of the filler is a sleep, and at least 6 KB.
    let sleeps = || -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", filler.tid))?;
        let count = status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
        Ok(count.context("no count of switches")?.trim().parse()?)
    };
    let wanted = sleeps()? + 40;
    eventually("a full ring", || Ok((sleeps()? >= wanted).then_some(())))?;
    filler.process.signal(Signal::STOP)?;
    workload.run_for(20_000_000)?;
    agent.process.signal(Signal::CONT)?;
    agent.scrape_until("the full ring", |it| errors(it, "buffer_full") > 0.0)?;
    assert_sound(&wait_for_more(&agent, "compute", 50.0)?);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_cpu_that_cannot_trace_beside_vmx_says_so_and_carries_on_later() -> Result<()> {
    let pmu = Pmu::load(NATIVE)?;
    let _workload = Workload::usual()?;
    let agent = start(&["--hw-trace", "stream", "--hw-trace-function", "compute"])?;
    wait_for_more(&agent, "compute", 5.0)?;
    pmu.set("vmx", 1)?;
    eventually("the warning", || Ok(agent.log()?.contains("(VMX) is on").then_some(())))?;
    pmu.set("vmx", 0)?;
    assert_sound(&wait_for_more(&agent, "compute", 5.0)?);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_branch_out_of_a_filter_needs_no_address() -> Result<()> {
    let instructions_per_call = |model| {
        let _pmu = Pmu::load(model)?;
        let mut workload = Workload::start("exec taskset 2 workload 0 1000 1")?;
        let pid = workload.pid.to_string();
        let flags =
            ["--hw-trace", "stream", "--hw-trace-function", "serve", "--hw-trace-pid", &pid];
        let filter = ["--hw-trace-filter", "filter serve @ /opt/bin/workload"];
        let agent = start(&[&flags[..], &filter].concat())?;
        wait_for_more(&agent, "serve", 100.0)?;
        workload.process.stop(Signal::KILL)?;
        let metrics =
            agent.scrape_until("the end", |it| it.value("runlag_hwtrace_active") == 0.0)?;
        let calls = timed(&metrics, "serve") + of(&metrics, "cut_calls_total", "serve", "");
        anyhow::Ok(metrics.value("runlag_hwtrace_instructions_total") / calls)
    };
    let (with_erratum, without) =
        (instructions_per_call("skl014=1")?, instructions_per_call(NATIVE)?);
    crate::scene::assert_near("instructions in a call", with_erratum, without, 0.05);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_offline_cpu_takes_no_terms_from_the_others() -> Result<()> {
    let _pmu = Pmu::load("model=ete")?;
    set_in_guest("/sys/devices/system/cpu/cpu1/online", "0")?;
    let report = stdout(Command::new(RUNLAG).args(["doctor", "--socket", "/none"]));
    set_in_guest("/sys/devices/system/cpu/cpu1/online", "1")?;
    let report = report?;
    assert!(report.contains("cs_etm/contextid=1,contextid1=1,timestamp=1/"), "{report}");
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_sink_that_runs_out_of_trace_ids_is_named() -> Result<()> {
    let _pmu = Pmu::load("model=etm4 trace_ids=1")?;
    let folder = tempfile::tempdir()?;
    let record = "runlag record --socket /none --hw-trace --duration 10ms";
    let refusal = shell(&folder, &format!("! {record} 2>&1"))?;
    assert!(refusal.contains("sink took 1 CPUs") && refusal.contains("fewer CPUs"), "{refusal}");
    shell(&folder, &format!("{record} --hw-trace-cpu 1")).map(drop)
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_trbe_does_not_stop_before_the_end_of_its_ring() -> Result<()> {
    let _pmu = Pmu::load("model=ete")?;
    let folder = tempfile::tempdir()?;
    // At most 6.5 KB every 10 ms, for a second.
    let script = "runlag record --socket /none --hw-trace --hw-trace-buffer 1MiB -- \
                  taskset 2 workload 0 10000 2000 1 >/dev/null
                  perf report -D | grep 'PERF_RECORD_AUX .*flags: 0x10'";
    let records = shell(&folder, script)?;
    // COLLISION.
    assert!(!records.contains("flags: 0x108"), "{records}");
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_snapshot_goes_on_after_the_first_on_cores_with_trbe_s_erratum() -> Result<()> {
    let _pmu = Pmu::load("model=ete fill_erratum=1")?;
    let (workload, agent) = (Workload::usual()?, start(&["--hw-trace", "snapshot"])?);
    let last_timestamp = || -> Result<u64> {
        workload.run_for(50_000_000)?;
        let script = "runlag record --socket socket --hw-trace --last 2s
            runlag dump | grep -o 'TIMESTAMP [0-9]*' | tail -n 1";
        Ok(shell(&agent.folder, script)?.trim().trim_start_matches("TIMESTAMP ").parse()?)
    };
    let times = [last_timestamp()?, last_timestamp()?, last_timestamp()?];
    assert!(times[0] < times[1] && times[1] < times[2], "{times:?}");
    Ok(())
}
