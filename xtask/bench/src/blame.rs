//! What accounting for all delay costs the agent, and how quickly `blame` answers from a full day.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use runlag_blame::{Account, Blocker, Period, Profile, ProfileBuilder, Samples, Workload};
use runlag_capture::Cause;
use runlag_incident::blame_history::{BlameHistory, MINUTE_DETAIL};
use runlag_testkit::agent::Agent;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{ENDLESS, keep_on, named, ping_pong};

use crate::agent::timings;

const MINUTE_NS: u64 = 60_000_000_000;
pub const CGROUPS: u64 = 130;

pub fn costs(runlag: &Path) -> Result<()> {
    println!("| Switches a second | Accounting | The whole agent |\n|--:|--:|--:|");
    for rounds_per_millisecond in [Some(25), None] {
        cost(runlag, rounds_per_millisecond)?;
    }
    Ok(())
}

/// Two threads wake each other, at a set rate or as fast as they can.
fn cost(runlag: &Path, rounds_per_millisecond: Option<u32>) -> Result<()> {
    let (agent, home) = (Agent::start(runlag, &["--sample-rate", "0"])?, Cgroup::scratch()?);
    let _pair = named("pair").on(1).within(&home).spawn(|| {
        ping_pong(named("partner"), |pair| {
            let mut due = Instant::now();
            keep_on(ENDLESS, || {
                (0..rounds_per_millisecond.unwrap_or(100)).for_each(|_| pair.ping());
                due += Duration::from_millis(1);
                if rounds_per_millisecond.is_some() {
                    std::thread::sleep(due.saturating_duration_since(Instant::now()));
                }
            });
        });
    })?;
    std::thread::sleep(Duration::from_secs(3));
    let (before, start) = (agent.scrape()?, Instant::now());
    std::thread::sleep(Duration::from_secs(20));
    let (after, seconds) = (agent.scrape()?, start.elapsed().as_secs_f64());
    let rate = |name| (after.total(name) - before.total(name)) / seconds;
    println!(
        "| {:.0} | {:.2}% | {:.2}% |",
        rate("runlag_context_switches_total"),
        100.0 * rate("runlag_blame_cpu_seconds_total"),
        100.0 * rate("process_cpu_seconds_total"),
    );
    Ok(())
}

/// Pseudo-random numbers below a limit.
pub fn draws(mut state: u64) -> impl FnMut(u64) -> u64 {
    move |limit| {
        state = state.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
        (state >> 32) % limit
    }
}

/// Each cgroup has three task names, which wait for 20 others that change by the minute.
fn busy_minute(number: u64) -> Profile {
    let mut draw = draws(number);
    let mut minute = ProfileBuilder::default();
    let start_ns = number * MINUTE_NS;
    minute.period =
        Period { start_ns, end_ns: start_ns + MINUTE_NS, covered_ns: MINUTE_NS, estimated_ns: 0 };
    let workloads = Vec::from_iter((0..3 * CGROUPS).map(|index| {
        let uid = u128::from(index / 3 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        minute.workload(&Workload {
            cgroup: Some(
                format!("/kubepods.slice/kubepods-burstable.slice/kubepods-pod{uid:032x}.slice")
                    .into(),
            ),
            pod: Some(format!("shop/service-{}", index / 3).into()),
            comm: Some(format!("worker-{}", index % 3).into()),
        })
    }));
    for &victim in &workloads {
        for _ in 0..20 {
            let blocker = draw(3 * CGROUPS);
            let account = Account {
                victim,
                cause: Some(Cause::OtherCgroup),
                blocker: Blocker::Workload(workloads[blocker as usize]),
                quota: None,
            };
            let delay_ns = draw(1000).pow(3) + 1;
            let account = minute.add_delay(account, delay_ns);
            let path = draw(8);
            let function = |depth: u64| {
                runlag_blame::Function::from(&*format!(
                    "service{}::function_{}",
                    blocker % 40,
                    depth * 8 + path % (12 - depth)
                ))
            };
            let stack = minute.stack(&Vec::from_iter((0..12_u64).map(function)));
            minute.add_samples(
                account,
                stack,
                Samples { count: delay_ns / 20_000_000 + 1, weight_ns: delay_ns },
            );
        }
    }
    minute.build(MINUTE_DETAIL)
}

/// Saves the last 24 hours of such minutes.
pub fn save_a_day(state_dir: &Path) -> Result<()> {
    std::fs::create_dir_all(state_dir.join("incidents"))?;
    let mut history = BlameHistory::new(state_dir, u64::MAX, Duration::MAX);
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() / 60;
    Ok((now - 24 * 60..now).try_for_each(|number| history.save(&busy_minute(number)))?)
}

pub fn answers(runlag: &Path) -> Result<()> {
    println!("| Measure | Result |\n|---|---|");
    let state = tempfile::tempdir()?;
    save_a_day(state.path())?;
    let mut bytes = 0;
    for file in std::fs::read_dir(state.path().join("blame"))? {
        bytes += file?.metadata()?.len().next_multiple_of(4096);
    }
    println!("| A day of {CGROUPS} busy cgroups on disk | {} MiB |", bytes >> 20);
    for flags in [
        "--since 1h --pod shop/service-7",
        "--since 1h",
        "--since 24h --pod shop/service-7",
        "--since 24h",
    ] {
        let blame = || {
            let mut blame = Command::new(runlag);
            blame.args(["blame", "--state-dir"]).arg(state.path()).args(flags.split(' '));
            ensure!(blame.stdout(Stdio::null()).status()?.success(), "blame {flags} failed");
            Ok(())
        };
        println!("| `blame {flags}`, median of 5 | {:.0?} |", timings(5, blame)?[2]);
    }
    Ok(())
}
