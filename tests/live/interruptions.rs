//! The causes `interrupt` and `steal`. `blame_real.rs` compares softirq time with perf's.

use std::net::UdpSocket;
use std::thread::sleep;

use anyhow::{Context, Result};
use runlag_capture::{Capture, Cause, Causes, Event, Settings, Switch};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{ENDLESS, keep_on, named, spin_on};

use crate::gaps::{Puppet, attach, notices_of};
use crate::scene::{alone, ms};

fn switches(capture: &Capture, since: u64) -> Vec<Switch> {
    let mut switches = Vec::new();
    capture.stream(since).read_until(capture, capture.now(), ENDLESS, |event| {
        if let Event::Switch(switch) = event {
            switches.push(switch);
        }
    });
    switches
}

/// Steal cannot be staged, but a virtual machine has some in most seconds. The kernel leaves it out
/// of a task's run time, to the nanosecond.
#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_steal_is_what_the_blockers_run_time_lacks() -> Result<()> {
    let (_alone, victim, hog) = (alone(), Puppet::start(4)?, Puppet::start(5)?);
    let capture = attach()?;
    let (since, ran_before) = (capture.now(), hog.process.kernel_run()?);
    victim.spin()?;
    hog.spin()?;
    sleep(ms(500));
    hog.sleep()?;
    victim.sleep()?;
    let ran = hog.process.kernel_run()? - ran_before;

    let slices =
        switches(&capture, since).into_iter().filter(|it| it.task.tid == hog.process.pid());
    let on_cpu: u64 = slices.filter_map(|it| Some(it.time - it.slice?.since)).sum();
    let delays = notices_of(&capture, &victim.process).into_iter().map(|delay| delay.causes);
    let causes = delays.max_by_key(Causes::total).context("the delay was not reported")?;
    let (steal, lacking) = (causes[Cause::Steal], on_cpu.saturating_sub(ran));
    println!("{causes:?}; the hog's run time lacks {lacking} ns");
    // Any of the time in which other tasks ran may have been stolen too.
    let slack = causes.total().abs_diff(on_cpu) + 200_000;
    assert!(steal <= lacking + slack && lacking <= steal + causes[Cause::Interrupt] + slack);
    Ok(())
}

/// The delay of a spinner that shares its CPU with a sender of datagrams over loopback.
fn causes_beside_a_sender(skips_softirqs: bool) -> Result<Causes> {
    let (home, theirs) = (Cgroup::favoured()?, Cgroup::favoured()?);
    let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.connect(socket.local_addr()?)?;
    let echo = || _ = (socket.send(&[0]).unwrap(), socket.recv(&mut [0]).unwrap());
    let sender = named("sender").on(1).within(&theirs).spawn(|| keep_on(ENDLESS, echo))?;
    let capture = Capture::attach(&Settings { skips_softirqs, ..Settings::default() })?;
    sender.run_for(ms(300))?;
    let cgroup = capture.describe(victim.pid()).map(|task| task.cgroup);
    let causes = capture.take_causes().into_iter().find(|&(id, _)| Some(id) == cgroup);
    Ok(causes.unwrap_or_default().1)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_senders_softirqs_are_interrupts() -> Result<()> {
    let _alone = alone();
    let [timed, untimed] = [false, true].map(|skips| causes_beside_a_sender(skips).unwrap());
    println!("{timed:?}, and without the hooks {untimed:?}");
    let (interrupt, sender) = (timed[Cause::Interrupt], timed[Cause::OtherCgroup]);
    assert!(interrupt > sender / 20 && sender > interrupt / 4);
    // A kernel that times interrupts needs no hooks.
    let kernel_times_them = std::fs::exists("/proc/pressure/irq")?;
    assert!(
        untimed[Cause::OtherCgroup] > 0 && (untimed[Cause::Interrupt] == 0 || kernel_times_them)
    );
    Ok(())
}
