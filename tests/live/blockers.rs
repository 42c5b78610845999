//! Blockers are added up by cgroup and name, and incidents can be chosen by them.

use std::io::{Read, Write};

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{monotonic_ns, named, nap_on};

use crate::explain::incident_at;
use crate::scene::{alone, hog_the_cpu, json_lines, ms, start, stdout};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_more_threads_than_the_list_holds_are_one_blocker() -> Result<()> {
    let (_alone, agent, home) = (alone(), start(&[])?, Cgroup::favoured()?);
    let victim = named("victim").on(1).within(&home).spawn(nap_on)?;
    let (mut middle, mut report) = std::io::pipe()?;
    // The threads inherit the priority, so one of them has the CPU until the last ends.
    let mut pool = named("pool").on(1).real_time(5).spawn(|| {
        std::thread::scope(|scope| {
            (0..30).for_each(|_| _ = scope.spawn(|| hog_the_cpu(ms(10))));
            hog_the_cpu(ms(10));
            report.write_all(&monotonic_ns().to_ne_bytes()).unwrap();
        });
    })?;
    pool.wait_for_work()?;
    let mut moment = [0; 8];
    middle.read_exact(&mut moment)?;
    let incident = incident_at(&agent, &victim, u64::from_ne_bytes(moment))?;
    let group = &incident["blocker_groups"][0];
    let (delay_ns, run_ns) = (incident["delay_ns"].as_u64().unwrap(), group["run_ns"].as_u64());
    assert!(group["tasks"].as_u64() > Some(16) && run_ns > Some(delay_ns * 8 / 10), "{incident}");

    let text = stdout(agent.command("explain").arg(incident["id"].as_str().unwrap()))?;
    let verdict = text.lines().next().unwrap();
    assert!(verdict.contains("for pool ×") && verdict.contains("hog_the_cpu ("), "{text}");
    let behind =
        |name| json_lines(agent.command("incidents").args(["--comm", "vic*", "--blocker", name]));
    assert!(behind("pool")?.contains(&incident) && behind("nobody")?.is_empty());
    Ok(())
}
