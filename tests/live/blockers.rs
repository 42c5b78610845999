//! Blockers are added up by cgroup and name, and incidents can be chosen by them.
//! One delay of many is called a small part.

use std::io::{Read, Write};
use std::process::Command;

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{monotonic_ns, named, nap_on, spin, spin_on};

use crate::explain::incident_at;
use crate::scene::{RUNLAG, alone, hog_the_cpu, json_lines, ms, start, stdout};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_more_threads_than_the_list_holds_are_one_blocker() -> Result<()> {
    let (_alone, agent, home) = (alone(), start(&[])?, Cgroup::for_real_time()?);
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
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

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_one_delay_of_many_points_to_a_blame_command_that_works() -> Result<()> {
    let (_alone, mut agent, home) = (alone(), start(&[])?, Cgroup::favoured()?);
    let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    let bursts = || (0..100).for_each(|_| _ = (spin(ms(10)), std::thread::sleep(ms(2))));
    named("bursts").on(1).real_time(5).spawn(bursts)?.finish()?;
    assert!(agent.process.stop(rustix::process::Signal::TERM)?.success());

    let pid = victim.pid().to_string();
    let cases = [("--comm", "victim", "The selected tasks"), ("--pid", &pid, "Tasks named victim")];
    for (flag, value, who) in cases {
        let mut explain = Command::new(RUNLAG);
        explain
            .args(["explain", flag, value, "--state-dir"])
            .arg(agent.folder.path().join("state"));
        let text = stdout(&mut explain)?;
        let (note, command) = text.split_once("  runlag blame").expect(&text);
        assert!(note.lines().last().unwrap().starts_with(who), "{text}");
        let blame = stdout(Command::new("sh").arg("-c").arg(format!("{RUNLAG} blame{command}")))?;
        assert!(blame.contains("bursts"), "{blame}");
    }
    Ok(())
}
