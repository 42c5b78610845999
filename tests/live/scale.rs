//! More tasks and cgroups than tables and budgets hold.

use std::collections::BTreeSet;
use std::io::PipeWriter;
use std::ops::Range;
use std::sync::Barrier;
use std::thread::{self, sleep};

use anyhow::Result;
use runlag_testkit::agent::eventually;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{Process, keep_on, named, nap_on};

use crate::scene::{Watch, alone, glance, is_guest, ms, set_in_guest, start, usual};

const RUN: &str = "runlag_cgroup_run_seconds_total";

/// Has this many threads alive at once, each of which then sleeps once more under a new name.
fn crowd(threads: usize) {
    let all_alive = Barrier::new(threads);
    thread::scope(|scope| {
        for _ in 0..threads {
            let member = || {
                all_alive.wait();
                named("member").take().unwrap();
                sleep(ms(1));
            };
            thread::Builder::new().stack_size(32 << 10).spawn_scoped(scope, member).unwrap();
        }
    });
}

/// Sleeping threads, in six processes that each stay under the kernel's limit on mappings.
pub struct ThirtyThousand([Process; 6], PipeWriter);

impl ThirtyThousand {
    pub fn gather() -> Result<Self> {
        let (gate, opener) = std::io::pipe()?;
        let hold = || {
            let wait = || {
                rustix::io::read(&gate, &mut [0]).unwrap();
                named("member").take().unwrap();
                sleep(ms(1));
            };
            thread::scope(|scope| {
                for _ in 0..5000 {
                    thread::Builder::new().stack_size(32 << 10).spawn_scoped(scope, wait).unwrap();
                }
            });
        };
        let crowds = [(); 6].map(|()| named("crowd").spawn(hold).unwrap());
        for crowd in &crowds {
            eventually("the threads", || Ok((crowd.status("Threads")? == "5001").then_some(())))?;
        }
        Ok(Self(crowds, opener))
    }

    /// Each wakes, sleeps once more under a new name, and ends.
    pub fn disperse(mut self) -> Result<()> {
        rustix::io::write(&self.1, &[0; 30_000])?;
        self.0.iter_mut().try_for_each(Process::finish)
    }
}

/// Runs in each for a moment, and removes it.
pub fn visit_new_cgroups(parent: &Cgroup, names: Range<usize>) {
    let mut last = None;
    for name in names {
        let next = parent.child(name.to_string()).unwrap();
        next.enter().unwrap();
        last = Some(next);
        sleep(ms(1) / 5);
    }
    parent.enter().unwrap();
    drop(last);
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_thirty_thousand_live_threads_are_all_measured() -> Result<()> {
    let (_alone, agent) = (alone(), start(&["--recorder-memory", "256MiB"])?);
    let watch = Watch::start(&agent)?;
    ThirtyThousand::gather()?.disperse()?;
    let rows = watch.finish()?;
    let members = rows.all.iter().filter(|row| row.is_named("member"));
    rows.assert_measured(|row| row.is_named("member"));
    assert_eq!(members.map(|row| row.tid).collect::<BTreeSet<_>>().len(), 30_000);
    assert_eq!(agent.scrape()?.lost("task_table"), 0.0);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_full_task_table_is_counted_and_logged_and_recovers() -> Result<()> {
    let (_alone, agent) = (alone(), start(&["--max-tasks", "512"])?);
    named("crowd").spawn(|| crowd(1100))?.finish()?;
    assert!(agent.scrape()?.lost("task_table") > 0.0);
    eventually("the warning", || Ok(agent.log()?.contains("raise max-tasks").then_some(())))?;
    let watch = Watch::start(&agent)?;
    named("crowd").spawn(|| crowd(100))?.finish()?;
    let rows = watch.finish()?;
    assert!(rows.all.iter().filter(|row| row.is_named("member")).count() >= 100);
    rows.assert_measured(|row| row.is_named("member"));
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_reused_tid_inherits_nothing() -> Result<()> {
    const PID_MAX: &str = "/proc/sys/kernel/pid_max";
    let (_alone, agent) = (alone(), usual()?);
    let watch = Watch::start(&agent)?;
    let usual = set_in_guest(PID_MAX, "350")?;
    let storm =
        named("storm").spawn(|| (0..600).for_each(|_| thread::spawn(|| ()).join().unwrap()));
    let mut storm = storm?;
    storm.finish()?;
    set_in_guest(PID_MAX, &usual)?;
    let rows = watch.finish()?.all;
    let (mut alive, mut births) = (BTreeSet::new(), 0);
    for row in rows.iter().filter(|row| row.pid == storm.pid() && row.tid != row.pid) {
        if alive.insert(row.tid) {
            births += 1;
            assert!(
                row.wait_ns.is_none() && row.delay_ns.is_some_and(|delay| delay < 1e9 as u64),
                "{row:?}"
            );
        }
        if row.state == 'X' {
            alive.remove(&row.tid);
        }
    }
    assert_eq!(births, 600);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn short_lived_cgroups_leave_no_series_and_no_slots_behind() -> Result<()> {
    let cgroups = if is_guest() { 300 } else { 10_000 };
    let (_alone, agent) = (alone(), usual()?);
    let parent = Cgroup::scratch()?;
    let mut visitor = named("visitor").spawn(|| visit_new_cgroups(&parent, 0..cgroups))?;
    let prefix = format!("cgroup=\"{}/", parent.path);
    let is_ours = |series: &String| series.contains(&prefix);
    agent.scrape_until("some series", |metrics| metrics.0.keys().any(is_ours))?;
    keep_on(ms(1000), || assert!(agent.scrape().unwrap().0.len() <= 3500));
    visitor.finish()?;
    let metrics =
        agent.scrape_until("the series to go", |metrics| !metrics.0.keys().any(is_ours))?;
    assert_eq!(metrics.lost("cgroup_table"), 0.0);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn cgroups_past_the_budget_or_the_table_share_other() -> Result<()> {
    let _alone = alone();
    let (few_series, few_slots) =
        (start(&["--max-series", "400", "--blame", "off"])?, start(&["--max-cgroups", "8"])?);
    let homes: Vec<_> = (0..30).map(|_| Cgroup::scratch()).collect::<Result<_>>()?;
    let nap = || keep_on(ms(300), || sleep(ms(20)));
    let mut tasks: Vec<_> =
        homes.iter().map(|home| named("napper").within(home).spawn(nap)).collect::<Result<_>>()?;
    tasks.iter_mut().try_for_each(|task| task.finish())?;

    let metrics = few_series.scrape()?;
    assert!((375..=400).contains(&metrics.0.len()), "{}", metrics.0.len());
    assert!(metrics.value("runlag_cgroups_in_other") >= 10.0);
    assert!(metrics.of_cgroup(RUN, "other").unwrap() > 0.0);
    let metrics = few_slots.scrape()?;
    assert!(metrics.lost("cgroup_table") > 0.0 && metrics.of_cgroup(RUN, "other").unwrap() > 0.0);

    drop((tasks, homes));
    let home = Cgroup::scratch()?;
    let _task = named("napper").within(&home).spawn(nap_on)?;
    few_slots
        .scrape_until("a free slot", |metrics| metrics.of_cgroup(RUN, &home.path).is_some())?;
    assert!(!glance(&few_slots, &["--cgroup", &home.path])?.all.is_empty());
    Ok(())
}
