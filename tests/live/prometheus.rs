//! A real Prometheus scrapes the agent, evaluates the shipped rules and answers the dashboard.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::thread::sleep;

use anyhow::{Context, Result};
use runlag_testkit::agent::{Running, eventually, free_port, http_get};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, spin_on};
use runlag_testkit::{paths, tools};
use serde_json::Value;

use crate::scene::{alone, ms, start, stdout};

/// The first value of a query, once it has one that is a number.
fn answer(prometheus: &str, query: &str) -> Result<f64> {
    let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
    eventually(query, || {
        let Ok((200, body)) = http_get(prometheus, &format!("/api/v1/query?query={encoded}"))
        else {
            return Ok(None);
        };
        let answer: Value = serde_json::from_str(&body)?;
        let value = answer["data"]["result"][0]["value"][1].as_str();
        Ok(value.map(str::parse::<f64>).transpose()?.filter(|value| value.is_finite()))
    })
}

#[test]
#[ignore = "needs root and Prometheus: cargo xtask test"]
fn host_only_a_clean_page_gives_a_p99_the_rules_and_every_panel() -> Result<()> {
    tools::apt_install(&["prometheus"])?;
    let (_alone, agent) = (alone(), start(&[])?);
    let parent = Cgroup::scratch()?;
    let home = parent.child("a \"quoted\\\" name\t")?;
    let _rivals = [(); 2].map(|()| named("rival").on(1).within(&home).spawn(spin_on).unwrap());
    let (folder, deploy) = (agent.folder.path(), paths::workspace().join("deploy"));

    sleep(ms(100));
    fs::write(folder.join("page"), http_get(&agent.address, "/metrics")?.1)?;
    let mut promtool = Command::new("promtool");
    assert_eq!(
        stdout(promtool.args(["check", "metrics"]).stdin(File::open(folder.join("page"))?))?,
        ""
    );

    let configuration = serde_json::json!({
        "global": { "scrape_interval": "500ms", "evaluation_interval": "1s" },
        "rule_files": [deploy.join("prometheus/rules.yaml")],
        "scrape_configs": [{ "job_name": "runlag", "static_configs": [{ "targets": [agent.address] }] }],
    });
    fs::write(folder.join("prometheus.yml"), configuration.to_string())?;
    let address = format!("127.0.0.1:{}", free_port()?);
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
    ]);
    let _server = Running(server.arg(&address).current_dir(folder).stderr(Stdio::null()).spawn()?);

    // The two rivals wait a time slice for each other.
    let p99 = "histogram_quantile(0.99, rate(runlag_sched_delay_seconds_bucket[1m]))";
    for query in [p99, "fleet:runlag_sched_delay_seconds:p99_5m"] {
        assert!((200e-6..1.0).contains(&answer(&address, query)?), "{query}");
    }
    let dashboard: Value = serde_json::from_slice(&fs::read(deploy.join("grafana/runlag.json"))?)?;
    for panel in dashboard["panels"].as_array().context("no panels")? {
        for target in panel["targets"].as_array().context("no queries")? {
            let query = target["expr"].as_str().context("no expression")?;
            answer(&address, &query.replace("$instance", ".*").replace("$__rate_interval", "1m"))?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs Prometheus: cargo xtask test"]
fn host_only_the_alerts_fire_as_their_tests_say() -> Result<()> {
    tools::apt_install(&["prometheus"])?;
    let tests = paths::workspace().join("deploy/prometheus/rules.test.yaml");
    assert!(
        stdout(Command::new("promtool").args(["test", "rules"]).arg(tests))?.contains("SUCCESS")
    );
    Ok(())
}
