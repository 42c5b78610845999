//! Recordings and stores to time the commands on.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use runlag_testkit::agent::Agent;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::relay::Relay;
use runlag_testkit::workload::{named, ping_pong};
use serde_json::{Value, json};

/// In each round 5,000 threads wake in turn, some processes come and go, and two CPUs wake each other.
pub fn switch_about(rounds: usize) -> Result<()> {
    let top = Cgroup::scratch()?;
    let relay = Relay::start(&top, 50, rounds.min(100))?;
    for _ in 0..rounds {
        relay.rounds(0)?;
        for _ in 0..10 {
            named("brief").spawn(|| ())?.wait_for_work()?;
        }
        let play = || ping_pong(named("far").on(0), |pipes| (0..500).for_each(|_| pipes.ping()));
        named("near").on(1).spawn(play)?.wait_for_work()?;
    }
    Ok(())
}

/// Gives the number of switches in the recording.
pub fn record(runlag: &Path, file: &Path, rounds: usize) -> Result<usize> {
    let agent = Agent::start(runlag, &["--recorder-memory", "512MiB"])?;
    switch_about(rounds)?;
    let mut record = agent.command("record");
    ensure!(record.args(["--last=1h", "-o"]).arg(file).stderr(Stdio::null()).status()?.success());
    let rows = Command::new(runlag).args(["timehist", "--json", "-i"]).arg(file).output()?.stdout;
    Ok(rows.iter().filter(|&&byte| byte == b'\n').count())
}

/// With three blockers in pods, as the history keeps it.
fn incident(pod: u64, minute: u64) -> Value {
    let noise = (pod * 1440 + minute).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 38;
    let group = |pod| {
        format!("/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{pod:036x}.slice")
    };
    let who = |pod: u64, more: Value| {
        let mut who = json!({
            "tid": 1000 + pod, "pid": 1000 + pod, "comm": "worker",
            "cgroup": format!("{}/cri-containerd-{pod:064x}.scope", group(pod)),
            "pod": format!("shop/api-{pod}"), "container": "web",
        });
        more.as_object().into_iter().flatten().for_each(|(key, value)| who[key] = value.clone());
        who
    };
    let frames = ["compress_block", "archive::Writer::append", "archive::backup", "main"];
    let stacks = json!([{ "share": 0.5, "frames": frames }]);
    let blocker = |at| {
        who(
            (noise + at) % 130,
            json!({ "run_ns": noise / 3, "functions": frames, "stacks": stacks }),
        )
    };
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(minute * 60);
    who(
        pod,
        json!({
            "time": humantime::format_rfc3339(time).to_string(), "time_ns": minute * 60_000_000_000,
            "group": group(pod), "cpu": 1, "delay_ns": noise, "cause": "other_cgroup",
            "causes_ns": { "idle_cpu": 0, "kernel_thread": 0, "other_cgroup": noise, "own_cgroup": 0, "throttled": 0 },
            "waker": who(0, json!({ "cpu": 0 })), "blockers": [blocker(0), blocker(1), blocker(2)],
        }),
    )
}

/// A state directory up to now, whose first incident has `recording`.
pub fn store(folder: &Path, recording: &Path, [incidents, minutes, pods]: [u64; 3]) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() / 60;
    for id in 1..=incidents {
        let (mut summary, place) =
            (incident(id % pods, now - id), folder.join(format!("incidents/{id}")));
        (summary["version"], summary["id"]) = (1.into(), id.to_string().into());
        fs::create_dir_all(&place)?;
        fs::write(place.join("summary.json"), summary.to_string())?;
    }
    fs::copy(recording, folder.join("incidents/1/perf.data"))?;
    fs::create_dir(folder.join("history"))?;
    for minute in now - minutes..now {
        let incidents = (0..pods).map(|pod| incident(pod, minute));
        let worst: serde_json::Map<_, _> = incidents
            .map(|incident| (incident["group"].as_str().unwrap_or_default().into(), incident))
            .collect();
        let text = json!({ "version": 1, "worst": worst }).to_string();
        fs::write(
            folder.join(format!("history/{minute}.json.zst")),
            zstd::bulk::compress(text.as_bytes(), 1)?,
        )?;
    }
    Ok(())
}
