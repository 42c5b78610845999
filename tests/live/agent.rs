//! The agent's HTTP side, up to a real Prometheus.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::{Running, eventually, http_get};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::tools;
use runlag_testkit::workload::{named, spin_on};

use crate::scene::{alone, assert_near, ms, start, stdout, usual};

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
    let hog = named("hog").on(1).within(&home).spawn(spin_on)?;
    sleep(ms(1000));
    let metrics = agent.scrape()?;
    let run = metrics.of_cgroup("runlag_cgroup_run_seconds_total", &home.path).unwrap();
    assert_near("run", run, hog.kernel_run()? as f64 / 1e9, 0.25);
    let buckets =
        metrics.0.keys().filter(|series| series.contains("cgroup_sched_delay_seconds_bucket"));
    assert_eq!(buckets.count(), 2, "only +Inf, for our cgroup and for other");
    Ok(())
}

#[test]
#[ignore = "needs root and Prometheus: cargo xtask test"]
fn host_only_prometheus_scrapes_a_clean_page_and_answers_a_p99_query() -> Result<()> {
    tools::apt_install(&["prometheus"])?;
    let (_alone, agent) = (alone(), usual()?);
    let parent = Cgroup::scratch()?;
    let home = parent.child("a \"quoted\\\" name\t")?;
    let _rivals = [(); 2].map(|()| named("rival").on(1).within(&home).spawn(spin_on).unwrap());
    let folder = agent.folder.path();

    sleep(ms(100));
    fs::write(folder.join("page"), http_get(&agent.address, "/metrics")?.1)?;
    let mut promtool = Command::new("promtool");
    assert_eq!(
        stdout(promtool.args(["check", "metrics"]).stdin(File::open(folder.join("page"))?))?,
        ""
    );

    let job = format!(
        "scrape_configs: [{{job_name: runlag, scrape_interval: 500ms, \
         static_configs: [{{targets: ['{}']}}]}}]",
        agent.address
    );
    fs::write(folder.join("prometheus.yml"), job)?;
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
    ]);
    let _server = Running(server.arg(&address).current_dir(folder).stderr(Stdio::null()).spawn()?);

    let query =
        "/api/v1/query?query=histogram_quantile(0.99,rate(runlag_sched_delay_seconds_bucket[1m]))";
    let p99 = eventually("Prometheus to answer", || {
        let Ok((200, body)) = http_get(&address, query) else { return Ok(None) };
        let answer: serde_json::Value = serde_json::from_str(&body)?;
        let value = answer["data"]["result"][0]["value"][1].as_str();
        Ok(value.map(str::parse::<f64>).transpose()?.filter(|p99| p99.is_finite()))
    })?;
    // The two rivals wait a time slice for each other.
    assert!((200e-6..1.0).contains(&p99), "{p99}");
    Ok(())
}
