//! What the agent costs with the usual numbers of threads and cgroups, and with ten times as many.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use runlag_testkit::agent::{Agent, http_get};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::relay::Relay;

use crate::agent::{memory, timings};

const THREADS_EACH: usize = 20;
const SECONDS: u32 = 15;

pub fn run(runlag: &Path) -> Result<()> {
    println!(
        "| Cgroups | Threads | Settings | Series | In `other` | Scrape | Agent's CPU | Memory |"
    );
    println!("|--:|--:|---|--:|--:|--:|--:|--:|");
    for (cgroups, flags) in [(100, &[][..]), (1000, &[]), (1000, &["--max-series=20000"])] {
        let (agent, top) = (Agent::start(runlag, flags)?, Cgroup::scratch()?);
        let relay = Relay::start(&top, cgroups, THREADS_EACH)?;
        // The incidents and history of starting all those threads are not what is measured.
        std::thread::sleep(Duration::from_secs(3));
        let (before, start) = (agent.scrape()?, Instant::now());
        for second in 1..=SECONDS {
            relay.rounds(0)?;
            std::thread::sleep((second * Duration::from_secs(1)).saturating_sub(start.elapsed()));
        }
        let after = agent.scrape()?;
        let [before_cpu, cpu] = [&before, &after].map(|it| it.value("process_cpu_seconds_total"));
        let share = 100.0 * (cpu - before_cpu) / start.elapsed().as_secs_f64();
        let (own, maps) = memory(&agent)?;
        println!(
            "| {cgroups} | {} | {} | {} | {} | {:.1?} | {share:.2}% | {:.0} MiB |",
            cgroups * THREADS_EACH,
            flags.first().unwrap_or(&"default"),
            after.0.len(),
            after.value("runlag_cgroups_in_other"),
            timings(101, || http_get(&agent.address, "/metrics"))?[50],
            own + maps,
        );
    }
    Ok(())
}
