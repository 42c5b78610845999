//! `record --hw-trace`, and perf as the reference for attributes and files.

use anyhow::Result;
use runlag_decode::{BranchKind, Isa};
use runlag_symbols::{Finder, Kernel, KernelHints, Symbols};
use serde_json::Value;

use super::*;
use crate::scene::start;

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_recording_has_switches_and_trace_on_one_clock() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    // It holds the hardware, and has to lend it.
    let agent = start(&["--hw-trace", "snapshot"])?;
    let run = |command| shell(&agent.folder, command);
    run("runlag record --socket socket --hw-trace -- workload 2100 5000 3 1")?;
    let stats: Value = serde_json::from_str(&run("runlag decode -i perf.data --stats --json")?)?;
    assert!(stats["errors"] == 0 && stats["calls"].as_u64() > Some(20), "{stats}");

    // By the scheduler's events, the thread was on a CPU at each call that the trace has.
    let rows = run("runlag timehist --comm worker --json -i perf.data")?;
    let rows: Vec<Value> = rows.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let stay = |row: &Value| {
        Some(row["time_ns"].as_u64()? - row["run_ns"].as_u64()?..row["time_ns"].as_u64()?)
    };
    let stays = Vec::from_iter(rows.iter().filter_map(stay));
    let calls = run(if IS_X86 {
        "perf script --itrace=c --ns -F time,flags,ip,sym | grep -w call"
    } else {
        "runlag decode -i perf.data --itrace=c"
    })?;
    let time = |word: &str| Some((word.strip_suffix(':')?.parse::<f64>().ok()? * 1e9) as u64);
    let times = Vec::from_iter(calls.lines().filter_map(|line| line.split(' ').find_map(time)));
    assert!(Some(times.len() as u64) >= stats["calls"].as_u64(), "{calls}");
    let covered = stays[0].start..stays[stays.len() - 1].end;
    for time in times.into_iter().filter(|time| covered.contains(time)) {
        assert!(stays.iter().any(|stay| stay.contains(&time)), "{time}: {stays:?}");
    }
    if IS_X86 {
        assert_eq!(Some(calls.lines().count() as u64), stats["calls"].as_u64());
        assert!(calls.contains("serve") && run("perf sched timehist")?.contains("worker"));
    }

    agent.scrape_until("the agent's own trace", |it| it.value("runlag_hwtrace_active") == 1.0)?;
    let workload = Workload::usual()?;
    workload.run_for(100_000_000)?;
    run("runlag record --socket socket --hw-trace --last 2s")?;
    let functions = run("runlag decode -i perf.data --functions")?;
    assert!(functions.contains("compute"), "{functions}");
    assert!(run("runlag latency -i perf.data")?.contains("worker"));
    Ok(())
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_pt_attributes_are_those_of_perf() -> Result<()> {
    let usual = ["intel_pt//", "intel_pt//u", "intel_pt/tsc=0,noretcomp/k"];
    let more = [
        "intel_pt/cyc=1,cyc_thresh=4/u",
        "intel_pt/mtc=0/uk",
        "intel_pt/psb_period=0,mtc_period=9/",
        "intel_pt/config=0x2401/u",
        "intel_pt/pt=0,branch=0/",
    ];
    for (model, events) in [
        ("model=pt", [&usual[..], &more].concat()),
        ("mtc_periods=0 psb_periods=0", usual.into()),
        ("mtc_periods=0x240 psb_periods=0x3", usual[..1].into()),
    ] {
        let pmu = Pmu::load(model)?;
        let agent = start(&[])?;
        for event in events {
            shell(
                &agent.folder,
                &format!("perf record -o p -B -N --no-bpf-event -e {event} true"),
            )?;
            let reference = pmu.opened()?;
            shell(
                &agent.folder,
                &format!(
                    "runlag record --socket socket --hw-trace --hw-trace-event {event} -- true"
                ),
            )?;
            assert_eq!(pmu.opened()?, reference, "{event} with {model}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_shared_sink_is_configured_and_its_frames_reach_each_cpus_stream() -> Result<()> {
    for (model, event, config) in [
        ("model=etm3", "cs_etm//u", "config=10000000,0,0,0 "),
        ("model=etm3 wide=1", "cs_etm/@tmc_etr0/u", "config=10,0,6a1b2c3d,0 "),
        ("model=etm4", "cs_etm//u", "config=10004000,0,0,0 "),
        ("model=etm4 wide=1", "cs_etm/timestamp=5,@tmc_etr0/", "config=4050,0,6a1b2c3d,0 "),
    ] {
        let pmu = Pmu::load(model)?;
        let agent = start(&["--hw-trace", "stream", "--hw-trace-event", event])?;
        let opened = pmu.opened()?;
        assert!(opened.starts_with(config), "{model}: {opened}");
        let _workloads =
            [Workload::usual()?, Workload::start("exec taskset 1 workload 100 5000 3")?];
        let metrics =
            agent.scrape_until("trace", |it| it.value("runlag_hwtrace_bytes_total") > 1e4)?;
        assert_eq!([errors(&metrics, "bad_packet"), errors(&metrics, "setup")], [0.0; 2]);
        let dump = shell(
            &agent.folder,
            "runlag record --socket socket --hw-trace --duration 1s; runlag dump -i perf.data",
        )?;
        assert!(dump.contains("cpu0") && dump.contains("cpu1") && !dump.contains("BAD"), "{dump}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_term_that_the_driver_refuses_late_is_reported() -> Result<()> {
    let _pmu = Pmu::load("model=etm3")?;
    let agent = start(&["--hw-trace", "stream", "--hw-trace-event", "cs_etm/config=0x100000/"])?;
    agent.scrape_until("the refusal", |it| errors(it, "setup") > 0.0)?;
    eventually("the warning", || Ok(agent.log()?.contains("would not start tracing").then_some(())))
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_the_running_kernel_s_code_is_read_from_kcore() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let symbols = Symbols::from_kallsyms(&fs::read("/proc/kallsyms")?[..]);
    let anchor = symbols.address_of(b"_stext").map(|address| (b"_stext".to_vec(), address));
    let hints = KernelHints { build_id: Kernel::running_build_id(), anchor, ..Default::default() };
    let kernel = Finder::new(None).kernel(&hints);
    assert!(kernel.is_memory());
    // The module's function does nothing, so its first branch leaves it.
    let start = kernel.address_of(b"replay_nothing").context("the module has no symbols")?;
    let (isa, mut first) = (if IS_X86 { Isa::X86_64 } else { Isa::A64 }, None);
    runlag_decode::scan(isa.into(), start, &kernel.read(start, 32), |instruction| {
        first = instruction.branch;
        first.is_none()
    });
    let first = first.context("no branch")?;
    let is_thunk = |(target, _)| kernel.symbol_at(target).is_some_and(|it| it.is_stub);
    assert!(first.kind == BranchKind::Return || first.target.is_some_and(is_thunk), "{first:?}");
    Ok(())
}
