//! A real Prometheus scrapes the agent, evaluates the shipped rules and answers the dashboard.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};
use runlag_testkit::agent::{Running, eventually, free_port, http_get};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, spin_on};
use runlag_testkit::{paths, tools};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::scene::{alone, start, stdout};

/// The labels that a scrape adds for the agent's own pod, and its `honor_labels`.
const SCRAPES: [(&[&str], bool); 5] = [
    (&[], false),
    (&["namespace", "pod", "container"], false),
    (&["namespace", "pod", "container"], true),
    (&["namespace"], false),
    (&["pod"], false),
];

struct Prometheus {
    address: String,
    _server: Running,
    _folder: TempDir,
}

impl Prometheus {
    /// Scrapes `target` in each of the ways of [`SCRAPES`], with its index as the `instance`.
    /// Alerts do not wait their ten minutes.
    fn start(target: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let rules = fs::read_to_string(paths::workspace().join("deploy/prometheus/rules.yaml"))?;
        fs::write(folder.path().join("rules.yaml"), rules.replace("for: 10m", "for: 0s"))?;
        let scrapes = SCRAPES.iter().enumerate().map(|(index, (names, honor_labels))| {
            let mut labels = json!({ "instance": index.to_string() });
            for name in *names {
                labels[name] = json!("of-the-agent");
            }
            json!({
                "job_name": format!("runlag-{index}"),
                "honor_labels": honor_labels,
                "static_configs": [{ "targets": [target], "labels": labels }],
            })
        });
        let configuration = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": ["rules.yaml"],
            "scrape_configs": Vec::from_iter(scrapes),
        });
        fs::write(folder.path().join("prometheus.yml"), configuration.to_string())?;
        let address = format!("127.0.0.1:{}", free_port()?);
        let mut server = Command::new("prometheus");
        server.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        server.args(["--web.listen-address", &address]).current_dir(&folder).stderr(Stdio::null());
        let prometheus = Self { _server: Running(server.spawn()?), address, _folder: folder };

        eventually("Prometheus to start", || {
            Ok(http_get(&prometheus.address, "/-/ready").ok().filter(|(status, _)| *status == 200))
        })?;
        // A rate needs two scrapes, and then each group of rules has to be evaluated on them.
        let scraped =
            format!("count(count_over_time(runlag_build_info[5m]) >= 2) == {}", SCRAPES.len());
        eventually("two scrapes", || Ok(prometheus.query(&scraped)?.pop()))?;
        for _ in 0..3 {
            let before = prometheus.evaluation_times()?;
            eventually("the rules' evaluation", || {
                let now = prometheus.evaluation_times()?;
                Ok(now.iter().zip(&before).all(|(now, before)| now != before).then_some(()))
            })?;
        }
        Ok(prometheus)
    }

    fn get(&self, path: &str) -> Result<Value> {
        let (status, body) = http_get(&self.address, &format!("/api/v1/{path}"))?;
        ensure!(status == 200, "{body}");
        Ok(serde_json::from_str::<Value>(&body)?["data"].take())
    }

    fn evaluation_times(&self) -> Result<Vec<Value>> {
        let rules = self.get("rules")?;
        let groups = rules["groups"].as_array().context("no groups of rules")?;
        Ok(groups.iter().map(|group| group["lastEvaluation"].clone()).collect())
    }

    /// Each series' labels and value.
    fn query(&self, query: &str) -> Result<Vec<(Value, f64)>> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer = self.get(&format!("query?query={encoded}"))?;
        let series = answer["result"].as_array().context("no result")?.iter().map(|series| {
            let value = series["value"][1].as_str().context("no value")?;
            Ok((series["metric"].clone(), value.parse()?))
        });
        series.collect()
    }
}

/// The dashboard's queries, for the scrape with this index.
fn panel_queries(instance: usize) -> Result<Vec<String>> {
    let dashboard = fs::read(paths::workspace().join("deploy/grafana/runlag.json"))?;
    let dashboard: Value = serde_json::from_slice(&dashboard)?;
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().context("no panels")? {
        for target in panel["targets"].as_array().context("no queries")? {
            let query = target["expr"].as_str().context("no expression")?;
            let query = query.replace("$instance", &instance.to_string()).replace("$cgroup", ".*");
            queries.push(query.replace("$__rate_interval", "5m"));
        }
    }
    Ok(queries)
}

#[test]
#[ignore = "needs root and Prometheus: cargo xtask test"]
fn host_only_the_metrics_pass_promtool_and_give_a_p99_and_every_panel() -> Result<()> {
    tools::apt_install(&["prometheus"])?;
    let (_alone, agent) = (alone(), start(&[])?);
    let parent = Cgroup::scratch()?;
    let home = parent.child("a \"quoted\\\" name\t")?;
    let _rivals = [(); 2].map(|()| named("rival").on(1).within(&home).spawn(spin_on).unwrap());
    let prometheus = Prometheus::start(&agent.address)?;

    let metrics = agent.folder.path().join("metrics");
    fs::write(&metrics, http_get(&agent.address, "/metrics")?.1)?;
    let mut promtool = Command::new("promtool");
    assert_eq!(stdout(promtool.args(["check", "metrics"]).stdin(File::open(metrics)?))?, "");

    // The two rivals wait a time slice for each other.
    let p99 = prometheus.query("fleet:runlag_sched_delay_seconds:p99_5m")?;
    assert!(matches!(p99[..], [(_, 200e-6..1.0)]), "{p99:?}");
    for instance in 0..SCRAPES.len() {
        for query in panel_queries(instance)? {
            let series = prometheus.query(&query)?;
            assert!(series.iter().any(|(_, value)| value.is_finite()), "{query}");
        }
    }
    Ok(())
}

/// Serves the metrics of a pod and of a service that are both delayed and throttled. The counters
/// run fast, so that two scrapes give the rates of five minutes.
fn serve_victims(listener: &TcpListener) -> Result<()> {
    const INFO: &str = r#"runlag_build_info{version="0"} 1
runlag_cgroup_info{cgroup="/pod",unit="",namespace="shop",pod="api-1",pod_uid="u",container="app"} 1
runlag_cgroup_info{cgroup="/service",unit="a.service",namespace="",pod="",pod_uid="",container=""} 1
"#;
    for (scrape, client) in listener.incoming().enumerate() {
        let (mut client, mut body) = (client?, INFO.to_owned());
        BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
        for cgroup in ["/pod", "/service"] {
            for series in [
                "run_seconds_total{",
                "sched_delay_seconds_sum{",
                "delay_after_wakeup_seconds_total{",
                "delay_blocker_seconds_total{blocker=\"/pod\",",
                "delay_cause_seconds_total{cause=\"throttled\",",
            ] {
                body += &format!("runlag_cgroup_{series}cgroup=\"{cgroup}\"}} {}\n", scrape * 300);
            }
        }
        // Prometheus may have given up on this scrape.
        let _ = write!(client, "HTTP/1.0 200 OK\r\n\r\n{body}");
    }
    Ok(())
}

#[test]
#[ignore = "needs Prometheus: cargo xtask test"]
fn host_only_alerts_and_panels_name_the_victim_whatever_labels_the_scrape_adds() -> Result<()> {
    tools::apt_install(&["prometheus"])?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let target = listener.local_addr()?.to_string();
    thread::spawn(move || serve_victims(&listener));
    let prometheus = Prometheus::start(&target)?;

    let victims = ["/pod shop api-1", "/service - -"].map(String::from);
    for (instance, scrape) in SCRAPES.iter().enumerate() {
        let mut queries = panel_queries(instance)?;
        queries.retain(|query| query.contains("runlag_cgroup_info"));
        assert_eq!(queries.len(), 2);
        queries.extend(["RunlagNoisyNeighbour", "RunlagThrottled"].map(|alert| {
            format!(r#"ALERTS{{alertname="{alert}", alertstate="firing", instance="{instance}"}}"#)
        }));
        let neighbours = format!(
            r#"cgroup:runlag_cgroup_delay_blocker_seconds:rate5m{{instance="{instance}"}}"#
        );
        let pods = prometheus
            .query(&neighbours)?
            .into_iter()
            .map(|(labels, _)| labels["blocker_pod"].clone());
        assert_eq!(Vec::from_iter(pods), ["api-1", "api-1"], "{scrape:?}");
        for query in queries {
            let named = prometheus.query(&query)?.into_iter().map(|(labels, _)| {
                ["cgroup", "namespace", "pod"]
                    .map(|it| labels[it].as_str().unwrap_or("-"))
                    .join(" ")
            });
            assert_eq!(BTreeSet::from_iter(named), victims.clone().into(), "{scrape:?}: {query}");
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
