//! A guest with 64 CPUs, which `cargo xtask vm` boots for this module alone.

use std::collections::HashSet;
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{Process, kernel_switches, named, pin, ping_pong};

use crate::scene::{Rows, Watch, alone, assert_near, ms, start, stdout};

const CPUS: usize = 64;
const ROUNDS: usize = 10;

/// On each CPU a caller wakes a thread on the next, and shares its own with another cgroup's napper.
fn occupy_every_cpu(callers: &Cgroup, nappers: &Cgroup) -> Result<Vec<(usize, Process)>> {
    let mut tasks = Vec::new();
    for cpu in 0..CPUS {
        let partner = named("partner").on((cpu + 1) % CPUS);
        let call = || ping_pong(partner, |pipes| (0..ROUNDS).for_each(|_| pipes.ping()));
        let nap = || (0..ROUNDS).for_each(|_| sleep(ms(1)));
        tasks.push((cpu, named("napper").on(cpu).within(nappers).spawn(nap)?));
        tasks.push((cpu, named("caller").on(cpu).within(callers).spawn(call)?));
    }
    tasks.iter_mut().try_for_each(|(_, task)| task.finish())?;
    Ok(tasks)
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_every_cpu_is_counted_recorded_and_merged_in_order() -> Result<()> {
    assert_eq!(std::thread::available_parallelism()?.get(), CPUS);
    let (_alone, agent) = (alone(), start(&[])?);
    let (callers, nappers) = (Cgroup::scratch()?, Cgroup::scratch()?);
    let watch = Watch::start(&agent)?;
    let counted = || anyhow::Ok(agent.scrape()?.total("runlag_context_switches_total") as u64);

    // The kernel's count is read on both sides of each scrape, which bounds the scrape's own.
    let (outer_start, before, inner_start) = (kernel_switches()?, counted()?, kernel_switches()?);
    let tasks = occupy_every_cpu(&callers, &nappers)?;
    let mut nomad = named("nomad").spawn(|| (0..CPUS).for_each(|cpu| pin(cpu).unwrap()))?;
    nomad.finish()?;
    let (inner_end, after, outer_end) = (kernel_switches()?, counted()?, kernel_switches()?);
    // A switch that is under way is in the kernel's count and not yet in the agent's.
    let bounds = inner_end - inner_start - CPUS as u64..=outer_end - outer_start + CPUS as u64;
    println!("{} switches, within {bounds:?}", after - before);
    assert!(bounds.contains(&(after - before)));

    // Reading rows also checks that they are in order and that none was lost.
    let live = watch.finish()?;
    let past = Rows::parse(&stdout(agent.command("timehist").args(["--json", "--last", "1h"]))?)?;
    for rows in [&live, &past] {
        for (cpu, task) in &tasks {
            let rows = rows.of(task.pid());
            assert_eq!(rows.len(), switches_of(task)?, "on CPU {cpu}");
            assert!(rows.iter().all(|row| row.delay_ns.is_some()), "{rows:?}");
            assert_eq!(rows[rows.len() - 1].cpu as usize, *cpu);
        }
        let journey = rows.of(nomad.pid());
        assert_eq!(journey.len(), switches_of(&nomad)?);
        let mut cpus = Vec::from_iter(journey.iter().map(|row| row.cpu as usize));
        cpus.dedup();
        assert!(cpus.ends_with(&Vec::from_iter(0..CPUS)), "{cpus:?}");
    }

    let metrics = agent.scrape()?;
    for cgroup in [&callers, &nappers] {
        let delay =
            metrics.of_cgroup("runlag_cgroup_sched_delay_seconds_sum", &cgroup.path).unwrap();
        let series = format!("runlag_cgroup_delay_cause_seconds_total{{cgroup=\"{}\"", cgroup.path);
        let causes = metrics.0.iter().filter(|(name, _)| name.starts_with(&series));
        let in_rows = delay_within(&live, cgroup);
        assert_near("the histogram", delay, in_rows, 1e-6);
        assert_near("the causes", causes.map(|(_, time)| time).sum(), in_rows, 1e-6);
    }
    Ok(())
}

/// A row names the cgroup in which a stay ended, which is the one in which the next delay passes.
fn delay_within(rows: &Rows, cgroup: &Cgroup) -> f64 {
    let (mut members, mut total) = (HashSet::new(), 0);
    for row in rows.all.iter().filter(|row| row.cgroup.as_ref() == Some(&cgroup.path)) {
        // Processes join the cgroup, and further threads are born in it.
        if !members.insert(row.tid) || row.tid != row.pid {
            total += row.delay_ns.unwrap();
        }
    }
    total as f64 / 1e9
}

fn switches_of(task: &Process) -> Result<usize> {
    let count = |kind| anyhow::Ok(task.status(kind)?.parse::<usize>()?);
    Ok(count("voluntary_ctxt_switches")? + count("nonvoluntary_ctxt_switches")?)
}
