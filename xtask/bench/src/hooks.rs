//! The time that tracing adds to a wakeup and its switch, beside runqlat's.
//!
//! Shared machines drift by more than the effect, so runs are short, configurations take turns,
//! and both a run and a configuration are judged by their lower quartile.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use runlag_testkit::agent::{Agent, Running};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::relay::Relay;
use runlag_testkit::tools;
use runlag_testkit::workload::{Placement, named, ping_pong};

const RUNS: usize = 36;
const BATCHES: usize = 200;
const ROUND_TRIPS: usize = 100;

type Scenario<'a> = (&'a str, &'a dyn Fn() -> Result<f64>);

pub fn run(runlag: &Path) -> Result<()> {
    tools::apt_install(&["libbpf-tools"])?;
    let top = Cgroup::scratch()?;
    let middle = top.child("pod")?;
    let nested = middle.child("container")?;
    let relay = Relay::start(&top, 500, 20)?;
    let (near, far) = (named("near").on(1), named("far"));
    let scenarios: [Scenario; 4] = [
        ("real-time, one CPU", &|| time_ping_pong(near.real_time(1), far, BATCHES)),
        ("ordinary tasks in a nested cgroup", &|| {
            time_ping_pong(near.within(&nested), far, BATCHES)
        }),
        ("across CPUs", &|| time_ping_pong(near.real_time(1), far.on(0), BATCHES / 10)),
        ("10,000 threads in 500 cgroups", &|| Ok(lower_quartile(relay.rounds(4)?))),
    ];

    let mut runs = scenarios.map(|_| [const { Vec::new() }; 3]);
    for _ in 0..RUNS {
        for tracer in 0..3 {
            let _runqlat = (tracer == 1).then(runqlat).transpose()?;
            let _agent = (tracer == 2).then(|| Agent::start(runlag, &[])).transpose()?;
            // The kernel takes the last tracer's programs down in the background.
            std::thread::sleep(Duration::from_millis(100));
            for (runs, (_, measure)) in runs.iter_mut().zip(scenarios) {
                runs[tracer].push(measure()?);
            }
        }
    }
    println!(
        "| Workload | Untraced, ns | runqlat adds | runlag adds | Ratio |\n|---|---|---|---|---|"
    );
    for (runs, (name, _)) in runs.into_iter().zip(scenarios) {
        let [untraced, theirs, ours] = runs.map(lower_quartile);
        let (theirs, ours) = (theirs - untraced, ours - untraced);
        println!("| {name} | {untraced:.0} | {theirs:.0} | {ours:.0} | {:.2} |", ours / theirs);
    }
    Ok(())
}

/// Nanoseconds per wakeup and switch.
fn time_ping_pong(near: Placement, far: Placement, batches: usize) -> Result<f64> {
    near.measure(|| {
        ping_pong(far, |pipes| {
            let batch = |_| {
                let start = Instant::now();
                (0..ROUND_TRIPS).for_each(|_| pipes.ping());
                start.elapsed().as_nanos() as f64 / (2 * ROUND_TRIPS) as f64
            };
            lower_quartile((0..batches).map(batch).collect())
        })
    })
}

fn lower_quartile(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 4]
}

fn runqlat() -> Result<Running> {
    let mut command = Command::new("stdbuf");
    let mut runqlat =
        Running(command.args(["-oL", "/usr/sbin/runqlat"]).stdout(Stdio::piped()).spawn()?);
    let mut banner = String::new();
    runqlat
        .0
        .stdout
        .as_mut()
        .map(|output| BufReader::new(output).read_line(&mut banner))
        .transpose()?;
    ensure!(banner.starts_with("Tracing"), "runqlat did not start");
    Ok(runqlat)
}
