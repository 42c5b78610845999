//! The shipped alert, on what the agent exports while Redis runs beside xz.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::named;
use runlag_testkit::{paths, tools};
use serde_json::json;

use crate::blame::blame;
use crate::programs::{self, Redis, xz};
use crate::scene::{alone, ms, start, stdout};

#[test]
#[ignore = "needs root, Redis and Prometheus: cargo xtask test"]
fn host_only_the_alert_fires_for_redis_alone_and_xz_is_the_worst_neighbour() -> Result<()> {
    tools::apt_install(&["prometheus"]).and_then(|()| programs::install())?;
    let (_alone, agent) = (alone(), start(&[])?);
    let [home, batch] = [(); 2].map(|()| Cgroup::favoured().unwrap());
    let redis = Redis::start(named("redis").on(1).within(&home))?;
    // Asking `blame` brings the blocker series up to the present.
    let scrape = || anyhow::Ok((blame(&agent, &[]).and_then(|_| agent.scrape())?, Instant::now()));
    for threads in [1, 8] {
        // As if on another host, the client waits for nobody.
        let load = redis.load(named("load").on(0).real_time(1), 1)?;
        let xz = xz(named("xz").on(1).within(&batch), threads)?;
        std::thread::sleep(ms(500));
        let (before, start) = scrape()?;
        std::thread::sleep(ms(1500));
        let (after, end) = scrape()?;
        drop((load, xz));

        // The scene goes on at the measured rates for the alert's quarter of an hour.
        let scale = 60.0 / (end - start).as_secs_f64();
        let series =
            after.0.iter().filter(|(name, _)| !name.contains("_bucket")).map(|(name, value)| {
                let step = if name.contains("_total") {
                    value - before.0.get(name).unwrap_or(&0.0)
                } else {
                    0.0
                };
                json!({ "series": name, "values": format!("{value:.9}+{:.9}x20", step * scale) })
            });
        let only = |query: &str, label: &str, cgroup: &Cgroup| {
            json!({
                "expr": format!("group by ({label}) ({query})"),
                "eval_time": "15m",
                "exp_samples": [{ "labels": format!("{{{label}=\"{}\"}}", cgroup.path), "value": 1 }],
            })
        };
        // Other programs on the host are delayed by the scene too.
        let ours = format!(r#"cgroup=~"{}|{}""#, home.path, batch.path);
        let alerts =
            format!(r#"ALERTS{{alertname="RunlagNoisyNeighbour",alertstate="firing",{ours}}}"#);
        let neighbours = format!(
            r#"cgroup:runlag_cgroup_delay_blocker_seconds:rate5m{{cgroup="{}"}}"#,
            home.path
        );
        let inflicted = format!("rate(runlag_cgroup_delay_inflicted_seconds_total{{{ours}}}[5m])");
        let tests = json!({
            "rule_files": [paths::workspace().join("deploy/prometheus/rules.yaml")],
            "tests": [{
                "interval": "1m",
                "input_series": Vec::from_iter(series),
                "promql_expr_test": [
                    only(&alerts, "cgroup", &home),
                    only(&format!("topk(1, {neighbours})"), "blocker", &batch),
                    only(&format!("topk(1, {inflicted})"), "cgroup", &batch),
                ],
            }],
        });
        for name in ["run", "delay_after_wakeup", "delay_inflicted"] {
            let name = format!("runlag_cgroup_{name}_seconds_total");
            let grown = [&home, &batch].map(|it| {
                after.of_cgroup(&name, &it.path).unwrap()
                    - before.of_cgroup(&name, &it.path).unwrap()
            });
            println!("xz -T{threads}: {name} of Redis and xz: {grown:.3?}");
        }
        let file = agent.folder.path().join("tests.yaml");
        std::fs::write(&file, tests.to_string())?;
        assert!(
            stdout(Command::new("promtool").args(["test", "rules"]).arg(file))?.contains("SUCCESS")
        );
    }
    Ok(())
}
