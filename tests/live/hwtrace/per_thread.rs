//! `record --hw-trace --per-thread`.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;

use super::*;
use crate::scene::start;

const RECORD: &str = "runlag record --socket socket --hw-trace --per-thread";

/// Checks that the recording in `folder` has the usual workload's calls, for just these threads.
fn assert_decodes(folder: &Path, tids: &[u32]) -> Result<()> {
    let stats: Value = serde_json::from_str(&shell(folder, "runlag decode --stats --json")?)?;
    assert!(stats["errors"] == 0 && stats["calls"].as_u64() > Some(20), "{stats}");
    let mut seen = BTreeSet::new();
    for line in shell(folder, "runlag decode --calls --json")?.lines() {
        let call: Value = serde_json::from_str(line)?;
        assert_eq!(call["source"], format!("tid{}", call["tid"]), "{call}");
        if call["function"] == "compute" && call["duration_ns"].as_u64() >= Some(2_100_000) {
            seen.extend(call["tid"].as_u64().map(|tid| tid as u32));
        }
    }
    assert_eq!(Vec::from_iter(seen), tids);
    if IS_X86 {
        let calls = shell(folder, "perf script --itrace=c -F tid,flags,ip | grep -w call")?;
        assert_eq!(Some(calls.lines().count() as u64), stats["calls"].as_u64());
        let tids_in_perf =
            calls.lines().filter_map(|it| it.split_whitespace().next()?.parse().ok());
        assert_eq!(Vec::from_iter(tids_in_perf.collect::<BTreeSet<u32>>()), tids);
    }
    assert!(shell(folder, "runlag latency -i perf.data")?.contains("worker"));
    Ok(())
}

/// The worker is moved from one CPU to the other all the while.
fn record_a_moving_command(agent: &Agent) -> Result<()> {
    let mover = "until [ -s ids ]; do sleep 0.1; done; read pid _ <ids
        while taskset -p 1 $pid && sleep 0.1 && taskset -p 2 $pid; do sleep 0.1; done";
    let script = format!(
        "rm -f ids; ({mover}) >/dev/null 2>&1 &
        WORKLOAD_FIRST=1 {RECORD} -- workload 2100 5000 3 2 2>&1 >ids"
    );
    let messages = shell(&agent.folder, &script)?;
    assert!(messages.contains("so 1 went untraced"), "{messages}");
    Ok(())
}

fn a_command_is_followed(agent: &Agent) -> Result<()> {
    record_a_moving_command(agent)?;
    let ids = fs::read_to_string(agent.folder.path().join("ids"))?;
    assert_decodes(agent.folder.path(), &[ids.split(' ').next().context("no pid")?.parse()?])
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_command_or_running_threads_get_rings_of_their_own() -> Result<()> {
    let pmu = Pmu::load(&format!("{NATIVE} wide=1"))?;
    let agent = start(&[])?;
    let [one, other, _unchosen] =
        [Workload::usual()?, Workload::start("exec workload 2100 5000 3")?, Workload::usual()?];
    let mut record = agent.command("record");
    record.args([
        "--hw-trace",
        "--per-thread",
        "--hw-trace-pid",
        &format!("{},{}", one.pid, other.pid),
    ]);
    let mut record = Running(record.current_dir(&agent.folder).stderr(Stdio::piped()).spawn()?);
    let mut messages = BufReader::new(record.0.stderr.take().context("no pipe")?).lines();
    ensure!(messages.any(|line| line.is_ok_and(|line| line.contains("until Ctrl-C"))));
    one.run_for(200_000_000)?;
    other.run_for(200_000_000)?;
    ensure!(record.stop(rustix::process::Signal::INT)?.success());
    let opened = pmu.opened()?;
    assert!(opened.starts_with(if IS_X86 { "config=300e601," } else { "config=90," }), "{opened}");
    assert_decodes(agent.folder.path(), &[one.tid, other.tid])?;
    drop((one, other));
    a_command_is_followed(&agent)
}

/// Only this guest has perf, and only the other has code that ETE can describe.
#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_perf_reads_the_trbe_trace_of_a_thread_that_has_moved() -> Result<()> {
    let _pmu = Pmu::load("model=ete")?;
    let agent = start(&[])?;
    record_a_moving_command(&agent)?;
    // perf prints some buffers twice.
    let count = |times| shell(&agent.folder, &format!("{times} | sort -u | grep -c ."));
    let in_perf = count("perf report -D | grep -o 'Updated val = 0x[0-9a-f]*'")?;
    assert_eq!(count("runlag dump | grep -o 'TIMESTAMP [0-9]*'")?, in_perf);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_shared_sink_takes_one_thread() -> Result<()> {
    let pmu = Pmu::load("model=etm4")?;
    let (agent, workload) = (start(&[])?, Workload::usual()?);
    let refusal =
        shell(&agent.folder, &format!("! {RECORD} --hw-trace-pid {} 2>&1", workload.pid))?;
    assert!(refusal.contains("a shared CoreSight sink can trace only one thread"), "{refusal}");
    assert!(pmu.opened()?.starts_with("config=10000000,"));
    if IS_X86 { Ok(()) } else { a_command_is_followed(&agent) }
}
