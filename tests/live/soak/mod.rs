//! Rounds of every load at once, against one agent with the default settings.
//!
//! Three rounds, or as many as `RUNLAG_SOAK` has time for, such as `30m`.

mod loads;

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use runlag_testkit::agent::Agent;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::metrics::Metrics;
use runlag_testkit::workload::{kernel_switches, named, nap_on};

use crate::scene::{alone, assert_near, ms, start};
use loads::{STALLED_TAILS, StalledTail};

/// In a long soak, so that what the agent keeps for a while has the time to expire.
const ROUND: Duration = Duration::from_secs(30);
const SWITCHES: &str = "runlag_context_switches_total";
const MIB: f64 = (1 << 20) as f64;

/// How things stand once a round's loads have ended.
#[derive(Debug)]
struct Rest {
    /// Without the kernel's maps and the program's code, which are of fixed size.
    heap: f64,
    resident: f64,
    descriptors: f64,
    /// From the last short-lived cgroup until all their series had gone and a newcomer had its own.
    recovery: Duration,
}

/// Scrapes until told to stop, and gives how often.
fn watch_counters(agent: &Agent, is_over: &AtomicBool) -> Result<usize> {
    let is_counter = |series: &str| {
        let name = series.split('{').next().unwrap_or_default();
        ["_total", "_bucket", "_sum", "_count"].iter().any(|end| name.ends_with(end))
    };
    let (mut last, mut scrapes) = (agent.scrape()?, 0);
    while !is_over.load(Relaxed) {
        sleep(ms(500));
        let next = agent.scrape()?;
        assert!(next.0.len() <= 3500, "{} series", next.0.len());
        for (series, value) in next.0.iter().filter(|(series, _)| is_counter(series)) {
            assert!(last.0.get(series).is_none_or(|before| before <= value), "{series} went back");
        }
        (last, scrapes) = (next, scrapes + 1);
    }
    Ok(scrapes)
}

fn round(agent: &Agent, parent: &Cgroup, number: usize) -> Result<Rest> {
    let tails =
        (0..STALLED_TAILS).map(|_| StalledTail::start(agent)).collect::<Result<Vec<_>>>()?;
    let before = agent.scrape()?;
    let scrapers = loads::stalled_scrapers(agent)?;
    let threads = crate::scale::ThirtyThousand::gather()?;
    loads::fork_storm()?;
    loads::cgroup_churn(parent, number)?;

    let churn_ended = Instant::now();
    let newcomer = Cgroup::scratch()?;
    let task = named("newcomer").within(&newcomer).spawn(nap_on)?;
    let dead = format!("cgroup=\"{}/", parent.path);
    agent.scrape_until("the dead to make room", |metrics| {
        metrics.of_cgroup("runlag_cgroup_run_seconds_total", &newcomer.path).is_some()
            && !metrics.0.keys().any(|series| series.contains(&dead))
    })?;
    let recovery = churn_ended.elapsed();
    threads.disperse()?;
    drop((task, scrapers));

    let switches = agent.scrape()?.total(SWITCHES) - before.total(SWITCHES);
    let mut told = 0;
    for tail in tails {
        let (rows, lost) = tail.drain()?;
        assert!((rows + lost) as f64 >= switches, "{rows} rows and {lost} lost, of {switches}");
        told += lost;
    }
    let after = agent.scrape_until("the clients to go", |it| it.value("runlag_clients") == 0.0)?;
    let grown = |stage| after.lost(stage) - before.lost(stage);
    assert!(told > 0 && grown("slow_client") >= told as f64, "{told} were told");
    assert!(grown("connection") >= (loads::STALLED_SCRAPERS - 128) as f64);

    let status = fs::read_to_string(format!("/proc/{}/status", agent.process.0.id()))?;
    let heap = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    let heap = heap.context("no RssAnon")?.trim().parse::<f64>()? * 1024.0;
    let [resident, descriptors] =
        ["process_resident_memory_bytes", "process_open_fds"].map(|name| after.value(name));
    Ok(Rest { heap, resident, descriptors, recovery })
}

fn median(rests: &[Rest], figure: fn(&Rest) -> f64) -> f64 {
    let mut figures: Vec<_> = rests.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn report(rests: &[Rest], metrics: &Metrics) {
    for (part, rests) in rests.chunks(rests.len().div_ceil(3)).enumerate() {
        let [heap, resident] = [median(rests, |it| it.heap), median(rests, |it| it.resident)];
        let (heap, resident, part) = (heap / MIB, resident / MIB, part + 1);
        let descriptors = median(rests, |it| it.descriptors);
        println!(
            "third {part}: heap {heap:.1} MiB, resident {resident:.1} MiB, {descriptors} descriptors"
        );
    }
    let slowest = rests.iter().map(|it| it.recovery).max().unwrap_or_default();
    let cpu = metrics.value("process_cpu_seconds_total");
    println!("{} rounds; room within {slowest:.1?}; {cpu:.1} s of CPU", rests.len());
    let losses = metrics.0.iter().filter(|(name, n)| name.starts_with("runlag_lost") && **n > 0.0);
    losses.for_each(|(name, count)| println!("{name} {count}"));
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_memory_and_descriptors_stay_flat_and_every_loss_is_counted() -> Result<()> {
    let span = std::env::var("RUNLAG_SOAK").ok().map(|span| humantime::parse_duration(&span));
    let span = span.transpose().context("RUNLAG_SOAK")?.unwrap_or_default();
    let (_alone, agent, parent) = (alone(), start(&[])?, Cgroup::scratch()?);
    let (started, is_over, mut rests) = (Instant::now(), AtomicBool::new(false), Vec::new());
    let (first, kernel_first) = (agent.scrape()?, kernel_switches()?);
    let scrapes = thread::scope(|scope| {
        let watcher = scope.spawn(|| watch_counters(&agent, &is_over));
        let rounds = scope.spawn(|| {
            while (rests.len() < 3 || started.elapsed() < span) && !watcher.is_finished() {
                let rest = round(&agent, &parent, rests.len())?;
                println!("{rest:.0?}");
                rests.push(rest);
                sleep(span.min(ROUND * rests.len() as u32).saturating_sub(started.elapsed()));
            }
            anyhow::Ok(watcher)
        });
        let watcher = rounds.join();
        is_over.store(true, Relaxed);
        watcher.expect("a round failed")?.join().expect("a counter went back")
    })?;

    let (last, kernel) = (agent.scrape()?, (kernel_switches()? - kernel_first) as f64);
    let seen = last.total(SWITCHES) - first.total(SWITCHES);
    println!("{scrapes} scrapes; {seen} switches, and {kernel} by the kernel's count");
    report(&rests, &last);
    assert_near("switches", seen + last.lost("switch") - first.lost("switch"), kernel, 0.002);
    assert_eq!(last.lost("task_table") + last.lost("store"), 0.0);

    // The first third warms caches up. Blockers' open files come and go.
    let (middle, end) = rests[rests.len() / 3..].split_at(rests.len() / 3);
    let (mebibytes, files) = if rests.len() < 30 { (32.0, 64.0) } else { (4.0, 4.0) };
    assert!(median(end, |it| it.heap) <= median(middle, |it| it.heap) + mebibytes * MIB);
    assert!(median(end, |it| it.descriptors) <= median(middle, |it| it.descriptors) + files);
    Ok(())
}
