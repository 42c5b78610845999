//! What the agent costs at rest, and how quickly it starts, answers and streams.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use runlag_testkit::agent::{Agent, Running, eventually, http_get};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::relay::Relay;
use runlag_testkit::workload::{self, ENDLESS, keep_on, named};

const MIB: f64 = (1 << 20) as f64;

pub fn run(runlag: &Path) -> Result<()> {
    println!("| Measure | Result |\n|---|---|");
    let starts = timings(9, || Agent::start(runlag, &[]))?;
    println!("| Start until ready, median of 9 | {:.0?} |", starts[4]);
    at_rest(runlag)?;
    scrapes(runlag)?;
    storm(runlag)?;
    let agent = Agent::start(runlag, &[])?;
    for flags in [&[][..], &["--json"]] {
        tail(&agent, flags)?;
    }
    Ok(())
}

/// Sorted. What `action` returns is dropped off the clock.
pub fn timings<T>(count: usize, action: impl Fn() -> Result<T>) -> Result<Vec<Duration>> {
    let timed = |_| {
        let start = Instant::now();
        action().map(|_outcome| start.elapsed())
    };
    let mut timings = (0..count).map(timed).collect::<Result<Vec<_>>>()?;
    timings.sort();
    Ok(timings)
}

fn at_rest(runlag: &Path) -> Result<()> {
    const INTERVAL: Duration = Duration::from_secs(15);
    let agent = Agent::start(runlag, &[])?;
    let before = agent.scrape()?.value("process_cpu_seconds_total");
    std::thread::sleep(INTERVAL);
    let used = agent.scrape()?.value("process_cpu_seconds_total") - before;
    println!(
        "| Idle, scraped every 15 s | {:.3}% of a core |",
        100.0 * used / INTERVAL.as_secs_f64()
    );

    let (own, maps) = memory(&agent)?;
    println!(
        "| Memory | {:.1} MiB: {own:.1} for the process, {maps:.1} for all maps |",
        own + maps
    );
    Ok(())
}

/// The MiB of the process, and of its maps.
pub fn memory(agent: &Agent) -> Result<(f64, f64)> {
    // Mapped pages that the agent has read are in its resident set too; count them once.
    let process = format!("/proc/{}", agent.process.0.id());
    let (mut own, mut is_map) = (0.0, false);
    for line in std::fs::read_to_string(format!("{process}/smaps"))?.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", kib, _] if !is_map => own += kib.parse::<f64>()? * 1024.0,
            [first, ..] if !first.ends_with(':') => is_map = line.ends_with("bpf-map"),
            _ => {}
        }
    }
    let mut maps = std::collections::BTreeMap::new();
    for descriptor in std::fs::read_dir(format!("{process}/fdinfo"))? {
        let info = std::fs::read_to_string(descriptor?.path()).unwrap_or_default();
        let field =
            |key| info.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<u64>().ok());
        maps.extend(field("map_id:").zip(field("memlock:")));
    }
    Ok((own / MIB, maps.values().sum::<u64>() as f64 / MIB))
}

fn scrapes(runlag: &Path) -> Result<()> {
    let agent = Agent::start(runlag, &["--max-series", "10000"])?;
    let top = Cgroup::scratch()?;
    let relay = Relay::start(&top, 500, 20)?;
    relay.rounds(1)?;
    let metrics = agent.scrape()?;
    let times = timings(101, || http_get(&agent.address, "/metrics"))?;
    println!(
        "| Scrape of {} cgroups, {} series, with 10,000 threads | median {:.1?}, worst {:.1?} |",
        metrics.total("runlag_cgroup_info"),
        metrics.0.len(),
        times[50],
        times[100]
    );
    Ok(())
}

/// Reads `tail` from a pipe while two tasks switch as fast as one CPU lets them.
fn tail(agent: &Agent, flags: &[&str]) -> Result<()> {
    const SECONDS: u64 = 5;
    let play = || keep_on(ENDLESS, std::thread::yield_now);
    let _load = [named("near").on(1).spawn(play)?, named("far").on(1).spawn(play)?];
    let lost_before = agent.scrape()?.lost("slow_client");
    let mut command = agent.command("tail");
    command.arg(format!("--duration={SECONDS}s")).args(flags).stdout(Stdio::piped());
    let mut tail = Running(command.spawn()?);
    let mut output = BufReader::with_capacity(1 << 16, tail.0.stdout.take().context("no pipe")?);
    let (mut rows, mut worst_age, mut line) = (0, 0, String::new());
    while output.read_line(&mut line)? > 0 {
        rows += 1;
        if rows % 64 == 0 {
            worst_age =
                worst_age.max(workload::monotonic_ns() - row_time(&line).context(line.clone())?);
        }
        line.clear();
    }
    let lost = agent.scrape()?.lost("slow_client") - lost_before;
    println!(
        "| `{}` into a pipe | {} rows/s, {lost} lost, shown within {:.0?} |",
        [&["tail"], flags].concat().join(" "),
        rows / SECONDS,
        Duration::from_nanos(worst_age)
    );
    Ok(())
}

fn row_time(line: &str) -> Option<u64> {
    match line.strip_prefix(r#"{"time_ns":"#) {
        Some(json) => json.split(',').next()?.parse().ok(),
        None => Some((line.split_whitespace().next()?.parse::<f64>().ok()? * 1e9) as u64),
    }
}

/// The agent's share of a core while some thousand delays a second pass the threshold, and how
/// soon a new victim's incident can be listed and explained in the midst of that.
fn storm(runlag: &Path) -> Result<()> {
    const SPAN: Duration = Duration::from_secs(10);
    let agent = Agent::start(runlag, &["--incident-threshold", "2ms", "--buckets", "2ms"])?;
    let top = Cgroup::scratch()?;
    let homes = (0..11).map(|number| top.child(number.to_string())).collect::<Result<Vec<_>>>()?;
    let take_turns = || {
        keep_on(ENDLESS, || {
            workload::spin(Duration::from_micros(800));
            std::thread::yield_now();
        });
    };
    let crowd = homes[1..].iter().map(|home| named("crowd").on(1).within(home).spawn(take_turns));
    let _crowd = crowd.collect::<Result<Vec<_>>>()?;
    let read = || {
        let metrics = agent.scrape()?;
        let short = metrics.value(r#"runlag_sched_delay_seconds_bucket{le="0.002"}"#);
        let long = metrics.value("runlag_sched_delay_seconds_count") - short;
        anyhow::Ok([metrics.value("process_cpu_seconds_total"), long])
    };
    let before = read()?;
    std::thread::sleep(SPAN);
    let after = read()?;
    let [cpu, delays] = [0, 1].map(|at| (after[at] - before[at]) / SPAN.as_secs_f64());
    println!(
        "| The first 10 s of {delays:.0} delays a second past the threshold | {:.2}% of a core |",
        100.0 * cpu
    );

    let start = Instant::now();
    let victim = named("victim").on(1).within(&homes[0]).spawn(take_turns)?;
    let ask = |command: &str, flags: &[&str]| {
        Ok(String::from_utf8(agent.command(command).args(flags).output()?.stdout)?)
    };
    let id = eventually("an incident", || {
        let listed = ask("incidents", &["--pid", &victim.pid().to_string()])?;
        Ok(listed.lines().nth(1).and_then(|line| line.split_whitespace().next()).map(String::from))
    })?;
    println!("| A new victim's incident is listed | {:.0?} after it started |", start.elapsed());
    let (one, worst) =
        (timings(9, || ask("explain", &[&id]))?, timings(9, || ask("explain", &[]))?);
    println!("| `explain ID`, and `explain`, median of 9 | {:.0?} and {:.0?} |", one[4], worst[4]);
    Ok(())
}
