//! The `trace` tier: an agent that is not root times another user's calls.

use runlag_testkit::credentials::as_user;
use rustix::thread::CapabilitySet as Caps;

use super::*;
use crate::scene::RUNLAG;
use crate::tiers::{STACKS, Sysctl, USER, assert_holds, assert_lacks, start_as};

const TRACE: Caps = STACKS.union(Caps::IPC_LOCK);

/// The two rings are as large as those of eight CPUs by default.
fn stream_as(user: u32, held: Caps) -> Result<Agent> {
    let flags =
        "--tier trace --hw-trace stream --hw-trace-function compute --hw-trace-buffer 16MiB";
    start_as(user, held, &Vec::from_iter(flags.split(' ')))
}

fn times_calls_and_keeps(user: u32, paranoia: &str, kept: Caps) -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (_setting, _workload) = (Sysctl::set("perf_event_paranoid", paranoia)?, Workload::usual()?);
    let agent = stream_as(user, TRACE | Caps::SYS_ADMIN)?;
    assert_holds(&agent, kept)?;
    assert_sound(&wait_for_more(&agent, "compute", 5.0)?);
    assert!(agent.log()?.contains("runlag: tier trace\n"), "{}", agent.log()?);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_the_tiers_capabilities_are_enough() -> Result<()> {
    times_calls_and_keeps(USER, "2", TRACE)
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_they_are_enough_for_root_in_a_container_too() -> Result<()> {
    times_calls_and_keeps(0, "2", TRACE)
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_sys_admin_is_kept_where_perf_events_are_banned() -> Result<()> {
    times_calls_and_keeps(USER, "3", TRACE | Caps::SYS_ADMIN)
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_the_rings_need_ipc_lock_and_the_code_sys_ptrace() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let (_allowed, _workload) = (Sysctl::set("perf_event_paranoid", "2")?, Workload::usual()?);
    let failure = stream_as(USER, STACKS).err().context("it started")?.to_string();
    assert!(
        failure.contains("trace needs CAP_IPC_LOCK") && failure.contains("cannot"),
        "{failure}"
    );

    let agent = stream_as(USER, TRACE - Caps::SYS_PTRACE)?;
    let metrics = agent.scrape_until("trace", |it| it.value("runlag_hwtrace_bytes_total") > 1e4)?;
    assert!(errors(&metrics, "no_code") > 0.0, "{:?}", metrics.0);
    assert_eq!(timed(&metrics, "compute"), 0.0);
    assert_lacks(&agent, "trace needs CAP_SYS_PTRACE")
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_doctor_finds_the_tier_and_that_the_kernels_code_needs_sys_rawio() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let _allowed = Sysctl::set("perf_event_paranoid", "2")?;
    let doctor = || stdout(Command::new(RUNLAG).args(["doctor", "--socket", "/none"]));
    for (held, kernel_code) in [(TRACE, "warn"), (TRACE | Caps::SYS_RAWIO, "ok  ")] {
        let report = as_user(USER, held, doctor)?;
        assert!(report.contains("ok    tier           trace\n"), "{report}");
        assert!(report.contains(&format!("{kernel_code}  trace_kernel")), "{report}");
    }
    Ok(())
}
