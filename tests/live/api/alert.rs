//! From a neighbour to its function, through real Prometheus, Alertmanager and Chromium.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;

use anyhow::{Context, Result};
use runlag_testkit::agent::{Running, eventually, free_port, http_get};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{ENDLESS, keep_on, named, spin};
use runlag_testkit::{paths, tools};
use serde_json::{Value, json};

use super::browser::{Browser, ENTER};
use super::{Neighbour, TOKEN, hostile_child, start_in};
use crate::scene::{alone, ms};

/// Starts Prometheus or Alertmanager, whose flags agree this far, and gives its address.
fn serve(program: &str, folder: &Path, config: Value, flag: &str) -> Result<(Running, String)> {
    let (file, address) = (format!("{program}.yml"), format!("127.0.0.1:{}", free_port()?));
    fs::write(folder.join(&file), config.to_string())?;
    let mut server = Command::new(program);
    server.args(["--config.file", &file, "--web.listen-address", &address]).args(flag.split(' '));
    let server = Running(server.current_dir(folder).stderr(Stdio::null()).spawn()?);
    eventually(program, || Ok(http_get(&address, "/-/ready").ok().filter(|it| it.0 == 200)))?;
    Ok((server, address))
}

/// The alerts of a notification, if one has come.
fn receive(webhook: &TcpListener) -> Result<Vec<Value>> {
    let Ok((mut sender, _)) = webhook.accept() else { return Ok(Vec::new()) };
    let mut request = BufReader::new(&sender);
    let head = request.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    head.for_each(drop);
    let notification = serde_json::Deserializer::from_reader(request).into_iter::<Value>().next();
    sender.write_all(b"HTTP/1.0 200 OK\r\n\r\n")?;
    Ok(serde_json::from_value(notification.context("no notification")??["alerts"].take())?)
}

#[test]
#[ignore = "needs root, Prometheus, Alertmanager and Chromium: cargo xtask test --full"]
fn slow_host_only_a_notification_names_the_neighbour_and_links_to_its_function() -> Result<()> {
    tools::apt_install(&["prometheus", "prometheus-alertmanager"])?;
    let (_alone, browser) = (alone(), Browser::start()?);
    let agent = start_in(tempfile::tempdir()?, &[])?;
    let (parent, neighbour) = (Cgroup::scratch()?, Neighbour::start()?);
    let (home, victim) = hostile_child(&parent)?;
    let serve_requests = || {
        keep_on(ENDLESS, || {
            sleep(ms(1));
            spin(ms(1) / 20);
        });
    };
    // So many wait at once that seconds give the rate that the rule wants of five minutes.
    let workers = (0..16).map(|_| named("server").on(1).within(&home).spawn(serve_requests));
    let _workers = workers.collect::<Result<Vec<_>>>()?;
    eventually("the pair's series", || {
        let metrics = http_get(&agent.address, "/metrics")?.1;
        let pair = |line: &str| {
            let neighbours_parent = neighbour.path.split('/').nth(1).unwrap_or_default();
            line.starts_with("runlag_cgroup_delay_blocker_seconds_total")
                && line.contains(&format!("cgroup=\"{}/", parent.path))
                && line.contains(&format!("blocker=\"/{neighbours_parent}/"))
        };
        Ok(metrics.lines().any(pair).then_some(()))
    })?;

    let (folder, webhook) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?);
    webhook.set_nonblocking(true)?;
    let hook = json!({ "url": format!("http://{}/", webhook.local_addr()?) });
    let routing = json!({
        "route": { "receiver": "test", "group_by": ["..."], "group_wait": "0s" },
        "receivers": [{ "name": "test", "webhook_configs": [hook] }],
    });
    let flags = "--storage.path=alerts --cluster.listen-address=";
    let (_alertmanager, alertmanager) =
        serve("prometheus-alertmanager", folder.path(), routing, flags)?;

    let rules = fs::read_to_string(paths::workspace().join("deploy/prometheus/rules.yaml"))?;
    fs::write(folder.path().join("rules.yaml"), rules.replace("for: 10m", "for: 2s"))?;
    let template = agent.api_url()?.replace("127.0.0.1", "{host}");
    let rule = json!({ "record": "runlag:page:url", "expr": "vector(1)", "labels": { "template": template } });
    let link = json!({ "groups": [{ "name": "runlag.link", "rules": [rule] }] });
    fs::write(folder.path().join("link.yaml"), link.to_string())?;
    let at = |address: &str| json!([{ "targets": [address] }]);
    let config = json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": ["link.yaml", "rules.yaml"],
        "alerting": { "alertmanagers": [{ "static_configs": at(&alertmanager) }] },
        "scrape_configs": [{ "job_name": "runlag", "static_configs": at(&agent.address) }],
    });
    let _prometheus = serve("prometheus", folder.path(), config, "--storage.tsdb.path=data")?;

    let alert = eventually("the notification", || {
        Ok(receive(&webhook)?.into_iter().find(|alert| {
            let labels = &alert["labels"];
            labels["alertname"] == "RunlagNoisyNeighbour" && labels["cgroup"] == victim
        }))
    })?;
    println!("{:#}", alert["annotations"]);
    assert_eq!(alert["annotations"]["neighbour"], neighbour.path);
    browser.open(alert["annotations"]["link"].as_str().context("no link")?)?;
    browser.load(|| browser.press(&format!("{TOKEN}{ENTER}")))?;
    let verdict = browser.text("#verdict")?;
    println!("{verdict}");
    assert!(verdict.starts_with(&format!("{victim} (server) waited")), "{verdict}");
    let blocker = browser.text("#blockers tbody tr:first-child")?;
    assert!(blocker.contains(&neighbour.path) && blocker.contains("hog_the_cpu"), "{blocker}");
    Ok(())
}
