//! Whose trace it is, and when: containers, the kernel's code and virtual machines.

#![cfg(target_arch = "x86_64")]

use runlag_pmu::spawn_in_pid_namespace;

use super::*;
use crate::scene::start;

const STREAM: [&str; 4] = ["--hw-trace", "stream", "--hw-trace-function", "compute"];

/// The container's workload never sleeps, so it is what most flushes interrupt on its CPU.
#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_pid_namespace_is_timed_beside_the_host() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{} 3000 0 1 >/dev/null", Workload::copy_command("inside"))]);
    let (_container, _workload) =
        (Running(spawn_in_pid_namespace(&mut command)?), Workload::usual()?);
    let agent = start(&STREAM)?;
    let inside = r#"runlag_function_duration_seconds_count{dso="inside",function="compute"}"#;
    let metrics = agent.scrape_until("calls of both", |it| {
        timed(it, "compute") >= 50.0 && it.0.get(inside).is_some_and(|count| *count >= 50.0)
    })?;
    assert_sound(&metrics);
    assert_eq!(errors(&metrics, "no_code"), 0.0);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_the_kernel_s_calls_are_decoded_and_have_their_thread() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (workload, agent) = (Workload::usual()?, start(&[])?);
    let event = "intel_pt//k";
    let flags = ["--hw-trace-event", event, "--function", "replay_inner"];
    for call in Tail::start(agent.command("tail"), &flags)?.wait_for(20, |_| true)? {
        assert_eq!((call.tid, call.cpu, &*call.function), (workload.tid, 1, "replay_inner"));
    }
    let metrics = agent.scrape()?;
    assert_eq!([errors(&metrics, "mismatch"), errors(&metrics, "no_code")], [0.0; 2]);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_a_virtual_machine_s_tsc_does_not_move_the_clock() -> Result<()> {
    let pmu = Pmu::load("ticks=1")?;
    let guest = Workload::start(&format!("{} 3000 0 100", Workload::copy_command("guest")))?;
    let _workload = Workload::usual()?;
    pmu.set("guest_pid", guest.pid)?;
    // A sync point every 2 KiB.
    let agent = start(&[&STREAM[..], &["--hw-trace-event", "intel_pt/psb_period=0/u"]].concat())?;
    for offset in [1i64 << 50, -1 << 33] {
        pmu.set("guest_offset", offset)?;
        assert_sound(&wait_for_more(&agent, "compute", 30.0)?);
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_new_threads_do_not_take_over_each_other_s_events() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let script = "read _; workload 500 0 1 1 & workload 500 0 1 1; wait";
    let mut parent = Command::new("taskset");
    parent.args(["2", "sh", "-c", script]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut parent = Running(parent.spawn()?);
    let agent = start(&[&STREAM[..], &["--hw-trace-pid", &parent.0.id().to_string()]].concat())?;
    drop(parent.0.stdin.take());
    parent.wait()?;
    agent.scrape_until("trace", |it| it.value("runlag_hwtrace_bytes_total") > 0.0)?;
    assert_eq!(fs::read_to_string("/sys/module/replay_pmu/parameters/swapped_steps")?, "0\n");
    Ok(())
}
