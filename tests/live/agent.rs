//! The agent's HTTP side.

use std::net::TcpStream;
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::http_get;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::steal;
use runlag_testkit::workload::{named, spin_on};

use crate::scene::{alone, ms, start, usual};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn health_is_served_beside_silent_connections() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let _silent = [(); 20].map(|()| TcpStream::connect(&agent.address).unwrap());
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/metrics?x=1", 200), ("/x", 404)]
    {
        assert_eq!(http_get(&agent.address, path)?.0, status, "{path}");
    }
    let metrics = agent.scrape()?;
    assert!(metrics.value("process_cpu_seconds_total") > 0.0);
    assert!(metrics.value("process_resident_memory_bytes") > 1e6);
    assert!(metrics.value("runlag_bpf_map_bytes") > 1e6);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_five_second_sleep_lands_in_its_bucket() -> Result<()> {
    let (_alone, agent) = (alone(), start(&["--buckets", "1us,2s,4900ms,5500ms"])?);
    named("sleeper").spawn(|| sleep(ms(5000)))?.finish()?;
    let metrics = agent.scrape()?;
    let up_to =
        |le| metrics.value(&format!(r#"runlag_wait_seconds_bucket{{state="sleeping",le="{le}"}}"#));
    assert!(up_to("5.5") > up_to("4.9"));
    assert!(metrics.value(r#"runlag_wait_seconds_sum{state="sleeping"}"#) > 5.0);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_hog_is_charged_as_it_runs_and_settings_choose_the_series() -> Result<()> {
    let _alone = alone();
    let home = Cgroup::scratch()?;
    let agent = start(&["--cgroup-buckets", "none", "--cgroup-include", "/runlag-test-*"])?;
    let stolen_before = steal::total()?;
    let hog = named("hog").on(1).within(&home).spawn(spin_on)?;
    sleep(ms(1000));
    let (least, metrics, most) = (hog.kernel_run()?, agent.scrape()?, hog.kernel_run()?);
    let run = metrics.of_cgroup("runlag_cgroup_run_seconds_total", &home.path).unwrap();
    // The kernel's figure leaves steal time out, and is brought up to date at each tick.
    let (stolen, two_ticks) = ((steal::total()? - stolen_before).as_secs_f64(), 0.02);
    let bounds = least as f64 / 1e9 - two_ticks..=most as f64 / 1e9 + two_ticks + stolen;
    assert!(bounds.contains(&run), "{run} is outside {bounds:?}");
    let buckets =
        metrics.0.keys().filter(|series| series.contains("cgroup_sched_delay_seconds_bucket"));
    assert_eq!(buckets.count(), 2, "only +Inf, for our cgroup and for other");
    Ok(())
}
