//! How quickly the API and the page answer from a full store.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use runlag_capture::Cause;
use runlag_incident::store::Store;
use runlag_incident::{Blocker, DelayDetails, Incident, IncidentKind, Stack, TaskInfo};
use runlag_testkit::agent::Agent;
use runlag_testkit::tools;

use crate::measure::{median, table_head};

const TOKEN: &str = "a-token-for-benchmarks";
/// As many as a store keeps.
const INCIDENTS: u32 = 1000;

fn task(number: u32) -> TaskInfo {
    TaskInfo {
        tid: 1000 + number,
        comm: Some(format!("worker-{}", number % 3)),
        cgroup: Some(format!("/kubepods.slice/kubepods-pod{:032x}.slice", number % 130)),
        pod: Some(format!("shop/service-{}", number % 130)),
        ..TaskInfo::default()
    }
}

/// One every three seconds until now, each with four blockers that have three stacks.
fn save_incidents(state_dir: &Path) -> Result<()> {
    let mut store = Store::open(state_dir, u64::MAX, Duration::from_hours(48))?;
    let frames = Vec::from_iter((0..12).map(|depth| format!("service::function_{depth}")));
    let stacks = vec![Stack { share: 0.3, frames: frames.clone(), kernel_frames: Some(0) }; 3];
    for number in 0..INCIDENTS {
        let blocker = |other| Blocker {
            task: task(number + other),
            run_ns: 15_000_000,
            functions: frames.clone(),
            stacks: stacks.clone(),
            ..Blocker::default()
        };
        let details = DelayDetails { cause: Some(Cause::OtherCgroup), ..DelayDetails::default() };
        let mut incident = Incident {
            time: Some(SystemTime::now() - Duration::from_secs(3) * (INCIDENTS - number)),
            group: task(number).cgroup,
            task: task(number),
            duration_ns: 60_000_000,
            blockers: (1..=4).map(blocker).collect(),
            kind: IncidentKind::Delay(details),
            ..Incident::default()
        };
        store.save(&mut incident, b"recording")?;
    }
    Ok(())
}

/// The median time in milliseconds, until curl has the last byte.
fn time(agent: &Agent, path: &str) -> Result<f64> {
    let once = |_| {
        let mut curl = Command::new("curl");
        curl.args(["-sf", "--noproxy", "*", "--compressed", "-o", "/dev/null"]);
        curl.args(["-w", "%{time_total}", "--oauth2-bearer", TOKEN]);
        let output = curl.arg(agent.api_url()? + path).output().context("starting curl")?;
        ensure!(output.status.success(), "{path} failed");
        let seconds: f64 = String::from_utf8(output.stdout)?.parse()?;
        // Any faster, and this would measure the API's limit on CPU time.
        std::thread::sleep(Duration::from_secs_f64(0.06 + 2.0 * seconds));
        Ok(1000.0 * seconds)
    };
    Ok(median((0..5).map(once).collect::<Result<Vec<_>>>()?.into_iter()))
}

pub fn run(runlag: &Path) -> Result<()> {
    tools::apt_install(&["curl"])?;
    let folder = tempfile::tempdir()?;
    crate::blame::save_a_day(&folder.path().join("state"))?;
    save_incidents(&folder.path().join("state"))?;
    std::fs::write(folder.path().join("token"), TOKEN)?;
    let flags = ["--api-listen=127.0.0.1:0", "--api-token-file=token", "--incident-threshold=1h"];
    let agent = Agent::start_in(runlag, folder, &flags)?;
    table_head(1, &["Milliseconds, median of 5", "One pod", "All"]);
    for path in [
        "page/blame?since=15m",
        "page/blame?since=1h",
        "page/blame?since=24h",
        "page/incidents?since=24h",
        "api/v1/blame?since=15m",
        "api/v1/blame?since=1h",
        "api/v1/blame?since=24h",
        "api/v1/incidents?since=24h",
    ] {
        let one_pod = time(&agent, &format!("{path}&pod=shop/service-7"))?;
        println!("| `/{path}` | {one_pod:.0} | {:.0} |", time(&agent, path)?);
    }
    println!("| `/api/v1/incidents/500` | {:.0} | |", time(&agent, "api/v1/incidents/500")?);
    Ok(())
}
