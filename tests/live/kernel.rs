//! The ways in which scheduler tracers go wrong, each checked against the kernel's own books.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::eventually;
use runlag_testkit::metrics::Metrics;
use runlag_testkit::workload::{self, ENDLESS, Process, keep_on, named, ping_pong, spin, spin_on};
use rustix::process::Signal;
use rustix::thread::futex;

use crate::scene::{
    RUNLAG, Row, Rows, Watch, alone, assert_near, glance, ms, set_in_guest, start, stdout, usual,
};

const PENDING: &str = "runlag_longest_pending_delay_seconds";

fn total_delay(rows: &[&Row]) -> f64 {
    rows.iter().filter_map(|row| row.delay_ns).sum::<u64>() as f64
}

/// The task's rows must be, one for one, the switches that the kernel counted for it.
fn assert_switches_match(rows: &Rows, task: &Process) -> Result<()> {
    rows.assert_measured(|row| row.tid == task.pid());
    let rows = rows.of(task.pid());
    let runnable = rows.iter().filter(|row| row.state == 'R').count();
    assert_eq!(runnable.to_string(), task.status("nonvoluntary_ctxt_switches")?);
    assert_eq!((rows.len() - runnable).to_string(), task.status("voluntary_ctxt_switches")?);
    for pair in rows.windows(2) {
        let Some(delay) = pair[1].delay_ns else { continue };
        let wait = pair[1].wait_ns.unwrap();
        assert!(if pair[0].state == 'R' { delay == wait } else { delay <= wait }, "{pair:?}");
        assert_eq!(pair[0].time_ns + wait + pair[1].run_ns.unwrap(), pair[1].time_ns);
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn competing_spinners_are_delayed_as_schedstat_says() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let watch = Watch::start(&agent)?;
    let mut spinners =
        ["left", "right"].map(|name| named(name).on(1).spawn(|| spin(ms(2000))).unwrap());
    spinners.iter_mut().try_for_each(Process::finish)?;
    let rows = watch.finish()?;
    for spinner in &spinners {
        assert_switches_match(&rows, spinner)?;
        let delay = total_delay(&rows.of(spinner.pid()));
        assert!(delay > 0.5e9, "{delay}");
        assert_near("delay", delay, spinner.kernel_delay()? as f64, 0.02);
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn switches_add_up_to_proc_stat() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let counted = || anyhow::Ok(agent.scrape()?.total("runlag_context_switches_total"));
    // The kernel's count is read on both sides of each scrape, which bounds the scrape's own.
    let outer_start = workload::kernel_switches()?;
    let before = counted()?;
    let inner_start = workload::kernel_switches()?;
    let play = || ping_pong(named("far").on(0), |pipes| (0..8000).for_each(|_| pipes.ping()));
    named("near").on(1).spawn(play)?.finish()?;
    let inner = (workload::kernel_switches()? - inner_start) as f64;
    let switches = counted()? - before;
    let outer = (workload::kernel_switches()? - outer_start) as f64;
    assert!(inner > 4000.0, "{inner}");
    assert!(inner * 0.999 <= switches && switches <= outer * 1.001, "{inner} {switches} {outer}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_task_preempted_on_its_way_to_sleep_is_still_runnable() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let watch = Watch::start(&agent)?;
    let nap = |micros| move || keep_on(ms(1000), || sleep(ms(1) * micros / 1000));
    let _waker = named("waker").on(1).real_time(10).spawn(nap(370))?;
    let mut sleeper = named("sleeper").on(1).spawn(nap(1))?;
    sleeper.finish()?;
    assert_switches_match(&watch.finish()?, &sleeper)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_sleep_that_a_signal_cancels_is_no_sleep() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let watch = Watch::start(&agent)?;
    let _rival = named("rival").on(1).spawn(spin_on)?;
    let mut sleeper = named("sleeper").on(1).spawn(|| {
        signal_hook::flag::register(signal_hook::consts::SIGWINCH, Default::default()).unwrap();
        let pause = ms(1).try_into().unwrap();
        keep_on(ms(1200), || _ = rustix::thread::nanosleep(&pause));
    })?;
    let storm = || {
        sleeper.signal(Signal::WINCH).unwrap();
        spin(ms(1) / 50);
    };
    named("storm").on(0).spawn(|| keep_on(ms(1000), storm))?.finish()?;
    sleeper.finish()?;
    // Taken for asleep, it would run again with no wakeup, and so with no delay.
    let rows = watch.finish()?;
    assert!(rows.of(sleeper.pid()).len() > 20);
    rows.assert_measured(|row| row.tid == sleeper.pid());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn wakeups_that_race_a_sleep_do_not_shorten_delays() -> Result<()> {
    static TURN: AtomicU32 = AtomicU32::new(0);
    let play = |side: u32| {
        let pause = ms(5).try_into().unwrap();
        keep_on(ms(1500), || {
            let _ = futex::wait(&TURN, futex::Flags::PRIVATE, 1 - side, Some(&pause));
            TURN.store(1 - side, Ordering::SeqCst);
            let _ = futex::wake(&TURN, futex::Flags::PRIVATE, 1);
            spin(ms(1) / 20);
        });
    };
    let (_alone, agent) = (alone(), usual()?);
    let watch = Watch::start(&agent)?;
    let _rival = named("rival").on(1).spawn(spin_on)?;
    let mut player = named("player").on(1).spawn(|| {
        std::thread::spawn(move || named("partner").on(0).take().map(|()| play(1)));
        play(0);
    })?;
    player.finish()?;
    let rows = watch.finish()?;
    // runlag's delay starts at the wakeup, a little before the kernel's starts at the run queue.
    let (delay, queued) = (total_delay(&rows.of(player.pid())), player.kernel_delay()? as f64);
    assert!(queued > 1e6 && delay >= 0.95 * queued, "{delay} against {queued}");
    assert_switches_match(&rows, &player)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_idle_task_is_never_delayed_or_preempted() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let beyond_every_bucket = |metrics: &Metrics| {
        metrics.value("runlag_sched_delay_seconds_count")
            - metrics.value(r#"runlag_sched_delay_seconds_bucket{le="10"}"#)
    };
    let (before, watch) = (agent.scrape()?, Watch::start(&agent)?);
    let _tickers = [0, 1].map(|cpu| named("ticker").on(cpu).spawn(workload::nap_on).unwrap());
    let idle = r#"runlag_context_switches_total{kind="idle"}"#;
    sleep(ms(500));
    let metrics = agent.scrape()?;
    let rows = watch.finish()?;
    assert_eq!(beyond_every_bucket(&metrics), beyond_every_bucket(&before));
    // Every other switch ends a measured stay, but for each CPU's first and those during a scrape.
    let stays = metrics.total("runlag_context_switches_total")
        - metrics.value(idle)
        - metrics.lost("switch");
    assert!((stays - metrics.value("runlag_run_seconds_count")).abs() < 20.0);
    let mut idle_rows = rows.all.iter().filter(|row| row.tid == 0);
    assert!(idle_rows.all(|row| row.wait_ns.is_none() && row.delay_ns.is_none()));
    Ok(())
}

/// On PREEMPT_RT the contended lock puts its waiters to sleep, in a state of their own.
#[test]
#[ignore = "needs root: cargo xtask test"]
fn waiters_for_a_kernel_lock_are_not_runnable() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let watch = Watch::start(&agent)?;
    let counter = rustix::event::eventfd(0, rustix::event::EventfdFlags::NONBLOCK)?;
    let contend = || keep_on(ms(1000), || _ = rustix::io::write(&counter, &1u64.to_ne_bytes()));
    let mut rivals = [0, 1, 1].map(|cpu| named("rival").on(cpu).spawn(contend).unwrap());
    rivals.iter_mut().try_for_each(Process::finish)?;
    let rows = watch.finish()?;
    if std::fs::read_to_string("/proc/version")?.contains("PREEMPT_RT") {
        assert!(rows.all.iter().any(|row| row.is_named("rival") && row.state == 'D'));
    }
    rivals.iter().try_for_each(|rival| assert_switches_match(&rows, rival))
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn names_follow_renames_and_exec_and_a_life_ends_in_a_row() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let watch = Watch::start(&agent)?;
    let process = named("first").on(1).spawn(|| {
        ping_pong(named("partner"), |pipes| {
            for name in ["first", "second"] {
                named(name).take().unwrap();
                (0..20).for_each(|_| pipes.ping());
            }
        });
        // Run from a thread, which thereby takes over the leader's tid.
        let _ = std::thread::spawn(|| Command::new("sleep").arg("0.05").exec()).join();
    })?;
    let has_ended =
        || Ok(process.status("Name")? == "sleep" && process.status("State")?.starts_with('Z'));
    eventually("sleep to end", || has_ended().map(|ended| ended.then_some(())))?;
    sleep(ms(100));
    let rows = watch.finish()?;
    let leader = rows.of(process.pid());
    let mut names: Vec<_> = leader.iter().filter_map(|row| row.comm.as_deref()).collect();
    names.dedup();
    assert!(names.ends_with(&["first", "second", "sleep"]), "{names:?}");
    assert_eq!(leader.last().unwrap().state, 'Z');
    let partner: Vec<_> = rows.all.iter().filter(|row| row.is_named("partner")).collect();
    assert!(partner.len() >= 40);
    assert!(partner.iter().all(|row| row.tid == partner[0].tid && row.pid == process.pid()));
    assert_eq!(partner.last().unwrap().state, 'X');
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn starvation_shows_while_it_lasts_even_if_it_began_before_the_agent() -> Result<()> {
    let (_alone, early) = (alone(), usual()?);
    // Both are real-time, because the kernel would give a normal task a little time every second.
    let victim = named("victim").on(1).real_time(1).spawn(workload::nap_on)?;
    let hog = named("hog").on(1).real_time(2).spawn(spin_on)?;
    let late = start(&[])?;
    for agent in [&early, &late] {
        // Under PREEMPT_RT the hog starves RCU, which a growing table of descriptors would wait for.
        let status = std::fs::read_to_string(format!("/proc/{}/status", agent.process.0.id()))?;
        let size =
            status.lines().find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok());
        assert!(size >= Some(1024), "{status}");
        agent.scrape_until("the delay to show", |metrics| metrics.value(PENDING) > 1.2)?;
    }
    drop(hog);
    for agent in [&early, &late] {
        agent.scrape_until("the delay to end", |metrics| metrics.value(PENDING) < 0.5)?;
    }
    drop(victim);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn migrations_are_counted() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let before = agent.scrape()?.value("runlag_migrations_total");
    named("nomad")
        .on(1)
        .spawn(|| (0..200).for_each(|turn| workload::pin(turn % 2).unwrap()))?
        .finish()?;
    assert!(agent.scrape()?.value("runlag_migrations_total") >= before + 200.0);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn pids_are_understood_inside_a_pid_namespace() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    for socket in [agent.socket(), "/nonexistent".into()] {
        let script = format!(
            "(printf inside >/proc/self/comm; while :; do sleep 0.01; done) & \
             {RUNLAG} tail --socket {} --json --duration 500ms --pid $!",
            socket.display()
        );
        let mut unshare = Command::new("unshare");
        let rows =
            Rows::parse(&stdout(unshare.args(["-pf", "--mount-proc", "sh", "-c", &script]))?)?;
        assert!(rows.all.last().unwrap().is_named("inside"));
        assert_eq!(rows.of(rows.all[0].tid).len(), rows.all.len());
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_cpu_that_was_offline_at_the_start_is_traced() -> Result<()> {
    const ONLINE: &str = "/sys/devices/system/cpu/cpu1/online";
    let _alone = alone();
    set_in_guest(ONLINE, "0")?;
    let agent = start(&[]);
    for online in ["1", "0", "1"] {
        set_in_guest(ONLINE, online)?;
    }
    let _ticker = named("ticker").on(1).spawn(|| keep_on(ENDLESS, || sleep(ms(5))))?;
    let rows = glance(&agent?, &["--comm", "ticker"])?.all;
    assert!(!rows.is_empty() && rows.iter().all(|row| row.cpu == 1 && row.delay_ns.is_some()));
    Ok(())
}
