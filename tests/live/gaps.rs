//! What the kernel side makes of hooks that are skipped, and of tasks that never reach a hook.

use std::io::{self, PipeWriter, Read, Write};
use std::thread::sleep;

use anyhow::Result;
use runlag_capture::{Arrival, Capture, Cause, Collect, Event, NotableDelay, Notice, Settings};
use runlag_testkit::agent::eventually;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{Process, named, pin, run_by_deadline, spin_on};

use crate::scene::{alone, ms, set_in_guest};

pub const MS: u64 = 1_000_000;

pub fn attach() -> Result<Capture> {
    Ok(Capture::attach(&Settings { incident_ns: Some(50 * MS), ..Settings::default() })?)
}

/// The task's delays that the kernel side has sent since the last call.
pub fn notices_of(capture: &Capture, task: &Process) -> Vec<NotableDelay> {
    let delays = capture.notices(ms(0)).into_iter().filter_map(|notice| match notice {
        Notice::Delay(delay) => Some(delay),
        _ => None,
    });
    delays.filter(|delay| delay.task.tid == task.pid()).collect()
}

fn arrivals(capture: &Capture, task: &Process, since: u64) -> Vec<Arrival> {
    let (mut stream, mut arrivals, end) = (capture.stream(since), Vec::new(), capture.now());
    let mut keep = |event| {
        if let Event::Switch(switch) = event
            && switch.next.tid == task.pid()
        {
            arrivals.push(switch.next);
        }
    };
    while stream.read(capture.now(), end, 4096, &mut keep) != Some(end) {}
    arrivals
}

/// A real-time task on CPU 1 that sleeps and spins on command. Start it before attaching: a forked
/// process would keep the hooks attached.
pub struct Puppet {
    pub process: Process,
    commands: PipeWriter,
}

impl Puppet {
    pub fn start(priority: i32) -> Result<Self> {
        let (mut reader, commands) = io::pipe()?;
        let process = named("puppet").on(1).real_time(priority).spawn(move || {
            while reader.read_exact(&mut [0]).is_ok() {
                while rustix::io::ioctl_fionread(&reader) == Ok(0) {}
                reader.read_exact(&mut [0]).unwrap();
            }
        })?;
        let puppet = Self { process, commands };
        puppet.wait_for_sleep()?;
        Ok(puppet)
    }

    fn wake(&self) -> Result<()> {
        Ok((&self.commands).write_all(&[0])?)
    }

    pub fn spin(&self) -> Result<()> {
        let before = self.process.kernel_run()?;
        self.wake()?;
        eventually("it to run", || Ok((self.process.kernel_run()? > before).then_some(())))
    }

    pub fn sleep(&self) -> Result<()> {
        (&self.commands).write_all(&[0])?;
        self.wait_for_sleep()
    }

    fn wait_for_sleep(&self) -> Result<()> {
        eventually("it to sleep", || {
            Ok(self.process.status("State")?.starts_with('S').then_some(()))
        })?;
        sleep(ms(10));
        Ok(())
    }
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_sleep_is_no_delay_after_skipped_hooks() -> Result<()> {
    let (_alone, task, capture) = (alone(), Puppet::start(5)?, attach()?);
    let without_switches =
        |work: &dyn Fn() -> Result<()>| capture.without_hook("sched_switch", work)?;
    let gaps: [(&str, &dyn Fn() -> Result<()>); 3] = [
        ("a switch-in", &|| without_switches(&|| task.spin()).and_then(|()| task.sleep())),
        ("a whole run", &|| without_switches(&|| task.spin().and_then(|()| task.sleep()))),
        ("a whole sleep", &|| {
            task.spin()?;
            without_switches(&|| task.sleep().and_then(|()| task.spin()))?;
            task.sleep()
        }),
    ];
    for (gap, stage) in gaps {
        stage()?;
        sleep(ms(100));
        assert!(
            capture.ongoing_delays(50 * MS).iter().all(|it| it.task.tid != task.process.pid()),
            "{gap}"
        );
        let since = capture.now();
        capture.without_hook("sched_waking", || task.spin())??;
        task.sleep()?;
        let first = arrivals(&capture, &task.process, since).first().and_then(|it| it.delay);
        assert_eq!(first, None, "after missing {gap} and a wakeup");
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_hog_that_came_unseen_is_not_taken_for_an_idle_cpu() -> Result<()> {
    let (_alone, victim, hog) = (alone(), Puppet::start(4)?, Puppet::start(5)?);
    let capture = attach()?;
    for asks_meanwhile in [false, true] {
        capture.without_hook("sched_switch", || hog.spin())??;
        victim.wake()?;
        sleep(ms(100));
        let mut delays = if asks_meanwhile { capture.ongoing_delays(50 * MS) } else { Vec::new() };
        delays.retain(|delay| delay.task.tid == victim.process.pid());
        capture.watch(victim.process.pid());
        hog.sleep()?;
        victim.sleep()?;
        delays.extend(notices_of(&capture, &victim.process));
        delays.retain(|delay| delay.causes.total() >= 100 * MS);
        assert_eq!(delays.len(), 1 + usize::from(asks_meanwhile), "{delays:?}");
        assert!(delays.iter().all(|delay| delay.causes[Cause::IdleCpu] < MS), "{delays:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_long_delay_whose_end_was_skipped_is_still_reported() -> Result<()> {
    let (_alone, victim, hog) = (alone(), Puppet::start(4)?, Puppet::start(5)?);
    // Or the kernel would preempt the victim to let this thread run.
    pin(0)?;
    let capture = attach()?;
    victim.spin()?;
    hog.spin()?;
    let before = victim.process.kernel_delay()?;
    sleep(ms(200));
    let preemptions =
        || anyhow::Ok(victim.process.status("nonvoluntary_ctxt_switches")?.parse::<u64>()?);
    let preempted_before = preemptions()?;
    capture.without_hook("sched_switch", || hog.sleep())??;
    hog.spin()?;
    let has_run_once = preemptions()? == preempted_before + 1;
    let waited = victim.process.kernel_delay()? - before;
    let delays = notices_of(&capture, &victim.process).into_iter().map(|it| it.causes.total());
    let longest = delays.max().unwrap_or(0);
    println!("{longest} ns of the kernel's {waited}; it has run once: {has_run_once}");
    // If something else preempted it unseen, the kernel no longer knows when the delay ended.
    assert!(longest <= waited + 5 * MS && (longest >= 200 * MS || !has_run_once));
    Ok(())
}

/// `blame` asks this before it charges a time slice that has not ended.
#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_task_that_left_unseen_is_not_taken_to_be_running() -> Result<()> {
    let (_alone, task) = (alone(), Puppet::start(5)?);
    // So that it has switches which the hooks cannot have counted.
    task.spin().and_then(|()| task.sleep())?;
    let capture = attach()?;
    let is_trusted = || capture.has_seen_last_switch_of(task.process.pid());
    let switches = || task.process.status("nonvoluntary_ctxt_switches");
    let before = switches()?;
    task.spin()?;
    // Once it has been preempted, the answer depends on whether the kernel skipped that hook.
    assert!(is_trusted() || switches()? != before);
    capture.without_hook("sched_switch", || task.sleep())??;
    assert!(!is_trusted());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_task_that_never_switches_has_its_run_time() -> Result<()> {
    let _alone = alone();
    let hog = named("hog").on(1).real_time(5).spawn(spin_on)?;
    let capture = attach()?;
    let cgroup = capture.describe(hog.pid()).map(|task| task.cgroup);
    capture.collect_cgroups(Collect::All);
    let before = hog.kernel_run()?;
    sleep(ms(200));
    let ran = hog.kernel_run()? - before;
    let usage = capture.collect_cgroups(Collect::All);
    let counted = usage.iter().find(|it| Some(it.id) == cgroup).map_or(0, |it| it.run_ns);
    // The kernel's figure moves once a tick.
    assert!(counted + 10 * MS >= ran && ran > 0, "{counted} against {ran}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_deadline_tasks_yield_is_no_delay() -> Result<()> {
    let (_alone, capture) = (alone(), attach()?);
    let since = capture.now();
    let mut task = named("yielder").spawn(|| {
        run_by_deadline(ms(100), ms(300)).unwrap();
        (0..2).for_each(|_| std::thread::yield_now());
    })?;
    let is_ours = |delay: &NotableDelay| delay.task.tid == task.pid();
    sleep(ms(200));
    assert!(!capture.ongoing_delays(150 * MS).iter().any(is_ours));
    task.finish()?;
    let arrivals = arrivals(&capture, &task, since);
    let yields: Vec<_> = arrivals.iter().filter(|it| it.wait > Some(200 * MS)).collect();
    assert!(
        !yields.is_empty() && yields.iter().all(|it| it.delay < Some(100 * MS)),
        "{arrivals:?}"
    );
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_an_offline_cpu_runs_nothing() -> Result<()> {
    const ONLINE: &str = "/sys/devices/system/cpu/cpu1/online";
    let (_alone, capture) = (alone(), attach()?);
    let run = || capture.collect_cgroups(Collect::All).iter().map(|it| it.run_ns).sum::<u64>();
    let home = Cgroup::scratch()?;
    let _spinner = named("spinner").on(0).within(&home).spawn(spin_on)?;
    set_in_guest(ONLINE, "0")?;
    let start = capture.now();
    run();
    sleep(ms(500));
    let (offline, back) = (run(), capture.now());
    set_in_guest(ONLINE, "1")?;
    let (online, end) = (run(), capture.now());
    assert!(offline <= back - start, "one CPU ran {offline} ns in {}", back - start);
    assert!(offline + online <= back - start + 2 * (end - back));
    Ok(())
}
