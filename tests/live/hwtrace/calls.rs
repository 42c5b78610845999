//! From a running function to a scrape and to `tail --calls`.

use std::process::Command;

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{monotonic_ns, named, spin_on};

use super::*;
use crate::scene::{RUNLAG, start};

fn a_known_function_is_timed(model: &str, flags: &[&str]) -> Result<()> {
    let _pmu = Pmu::load(model)?;
    let (started, workload) = (monotonic_ns(), Workload::usual()?);
    let agent =
        start(&[&["--hw-trace", "stream", "--hw-trace-function", "*@workload"], flags].concat())?;
    let in_bucket = |it: &Metrics| of(it, "duration_seconds_bucket", "compute", r#",le="0.005""#);
    let metrics = agent.scrape_until("calls in the right bucket", |it| {
        in_bucket(it) >= 20.0 && timed(it, "doze") > 0.0
    })?;
    assert_sound(&metrics);
    assert_eq!(errors(&metrics, "no_code"), 0.0);
    assert!(metrics.value("runlag_hwtrace_traced_ratio") > 0.0);
    // These calls take no time at all by the trace's clock.
    let churns = timed(&metrics, "churn");
    let cut = of(&metrics, "cut_calls_total", "churn", "") + 1.0;
    assert!((3.0 * churns..=3.0 * (churns + cut)).contains(&timed(&metrics, "leaf")));
    let asleep = of(&metrics, "off_cpu_seconds_total", "doze", r#",state="asleep""#);
    assert!(asleep > 0.004 * timed(&metrics, "doze"), "{asleep}");

    let tail =
        Tail::start(agent.command("tail"), &["--function", "serve", "--min-duration", "7ms"])?;
    for call in tail.wait_for(3, |_| true)? {
        assert_eq!((call.tid, call.pid, call.cpu), (workload.tid, workload.pid, 1));
        assert_eq!(
            (&*call.comm, &*call.function, call.cgroup.as_deref()),
            ("worker", "serve", Some("/"))
        );
        assert!((started..monotonic_ns()).contains(&call.time_ns));
        assert!(call.on_cpu_ns >= 2_100_000 && call.duration_ns >= 7_100_000, "{call:?}");
        let parts = call.waiting_ns.zip(call.asleep_ns).map(|(waiting, asleep)| waiting + asleep);
        assert!(parts.is_none_or(|parts| parts + call.on_cpu_ns == call.duration_ns), "{call:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_known_function_reaches_a_scrape_and_tail() -> Result<()> {
    a_known_function_is_timed(NATIVE, &[])
}

#[test]
#[cfg(target_arch = "aarch64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_the_same_through_a_shared_sink() -> Result<()> {
    a_known_function_is_timed("model=etm4 wide=1", &[])
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_the_same_with_time_from_mtc_and_from_cyc() -> Result<()> {
    a_known_function_is_timed("ticks=1", &[])?;
    // MTCs are too rare here to time `compute`.
    a_known_function_is_timed("ticks=1 mtc_periods=0x8000", &["--hw-trace-event", "intel_pt/cyc/u"])
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_overflow_cuts_the_open_calls_and_no_others() -> Result<()> {
    let _pmu = Pmu::load("ticks=1 overflow_period=101")?;
    let _workload = Workload::usual()?;
    let agent = start(&["--hw-trace", "stream", "--hw-trace-function", "*@workload"])?;
    let metrics = agent.scrape_until("overflows", |it| errors(it, "overflow") >= 20.0)?;
    assert_sound(&metrics);
    // `serve` takes 11 steps, so an overflow falls in about one call of nine.
    let (whole, cut) = (timed(&metrics, "serve"), of(&metrics, "cut_calls_total", "serve", ""));
    assert!(cut >= 10.0 && whole > 4.0 * cut, "{whole} whole, {cut} cut");
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_standalone_tail_follows_one_process_and_tells_waiting_from_sleep() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let _other = Workload::usual()?;
    let mut chosen = Workload::start("exec taskset 2 workload 30000 0 1")?;
    let _hog = named("hog").on(1).spawn(spin_on)?;
    let mut tail = Command::new(RUNLAG);
    tail.args(["tail", "--socket", "/none"]);
    let mut tail = Tail::start(tail, &["--pid", &chosen.pid.to_string(), "--function", "compute"])?;
    for call in tail.wait_for(5, |call| call.waiting_ns > Some(5_000_000))? {
        assert_eq!(call.tid, chosen.tid);
        // It never sleeps. The two sources date a switch a little apart.
        assert!(call.asleep_ns.is_none_or(|asleep| asleep < call.duration_ns / 2), "{call:?}");
    }
    chosen.process.stop(rustix::process::Signal::KILL)?;
    assert!(tail.process.wait()?.success());
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_container_is_decoded_though_its_processes_come_and_go() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (home, _outsider) = (Cgroup::scratch()?, Workload::usual()?);
    // This also starts the perf_event controller.
    fs::write(home.folder.with_file_name("cgroup.subtree_control"), "+cpu")?;
    let flags =
        ["--hw-trace", "stream", "--hw-trace-cgroup", &home.path, "--hw-trace-function", "compute"];
    let agent = start(&flags)?;
    let tail =
        Tail::start(agent.command("tail"), &["--cgroup", &home.path, "--function", "compute"])?;
    // Each run is over within a round or two, and only the container has its program.
    let script = "mount -t tmpfs none /run; cp /opt/bin/workload /run/inside
                  while true; do /run/inside 6000 0 1 0.08 >/dev/null; done";
    let enter =
        format!("echo 0 >{}/cgroup.procs; exec unshare -m sh -c '{script}'", home.folder.display());
    let container = Running(Command::new("sh").args(["-c", &enter]).spawn()?);
    let calls = tail.wait_for(30, |_| true)?;
    assert!(
        calls
            .iter()
            .all(|call| call.cgroup.as_ref() == Some(&home.path) && call.duration_ns >= 6_000_000)
    );
    assert!(calls.iter().any(|call| call.pid != calls[0].pid));
    let metrics = agent.scrape()?;
    assert_eq!(timed(&metrics, "compute"), 0.0, "the outsider was timed");
    assert!(metrics.total("runlag_function_duration_seconds_count") > 0.0);
    assert_eq!(errors(&metrics, "no_code"), 0.0);
    drop(container);
    eventually("an empty cgroup", || {
        Ok(fs::read(home.folder.join("cgroup.procs"))?.is_empty().then_some(()))
    })
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_address_filter_leaves_one_function() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (workload, agent) = (Workload::usual()?, start(&[])?);
    let filter = ["--hw-trace-filter", "filter compute @ /opt/bin/workload"];
    let refusal = agent.command("tail").arg("--calls").args(filter).output()?;
    assert!(String::from_utf8(refusal.stderr)?.contains("only for chosen processes"));
    let tail = Tail::start(
        agent.command("tail"),
        &[filter[0], filter[1], "--pid", &workload.pid.to_string()],
    )?;
    for call in tail.wait_for(10, |_| true)? {
        assert!(call.function == "compute" && call.on_cpu_ns >= 2_100_000, "{call:?}");
    }
    drop(tail);
    agent.scrape_until("the hardware to be released", |it| {
        it.value("runlag_hwtrace_active") == 0.0
    })?;
    Ok(())
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_catch_tells_a_calls_tree() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (workload, agent) = (Workload::usual()?, start(&[])?);
    let mut catch = agent.command("catch");
    catch.args(["--json", "--function", "serve", "--slower-than", "7ms", "--duration", "40s"]);
    catch.args(["--max-overhead", "200"]);
    let incident = stdout(catch.args(["--pid", &workload.pid.to_string()]))?;
    let incident: serde_json::Value = serde_json::from_str(&incident)?;
    let branches = incident["call"]["tree"]["branches"].as_array();
    let branches = branches.with_context(|| format!("no tree in {incident}"))?;
    for (function, least_ns) in [("compute", 2_100_000), ("doze", 5_000_000)] {
        let branch = branches.iter().find(|branch| branch["function"] == function);
        assert!(
            branch.is_some_and(|it| it["duration_ns"].as_u64() >= Some(least_ns)),
            "{incident}"
        );
    }
    Ok(())
}
