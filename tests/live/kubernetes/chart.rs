//! What the chart installs.

use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::agent::{eventually, free_port, http_get};
use runlag_testkit::kubernetes::Cluster;
use runlag_testkit::{paths, tools};
use serde_json::{Value, json};

use super::{container, helm_install, install, secret, token};
use crate::scene::{RUNLAG, alone, stdout};

const OPERATOR: &str = "/apis/monitoring.coreos.com/v1/namespaces/watchers";

/// Stands in for one of the Prometheus Operator's definitions, without its schema.
fn define(cluster: &Cluster, kind: &str) -> Result<()> {
    let plural = kind.to_lowercase() + "s";
    let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    let definition = json!({
        "metadata": { "name": format!("{plural}.monitoring.coreos.com") },
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": { "kind": kind, "plural": plural },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": { "openAPIV3Schema": schema } }],
        },
    });
    cluster.ask(
        "POST",
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        Some(definition),
    )?;
    eventually(kind, || Ok(cluster.ask("GET", &format!("{OPERATOR}/{plural}"), None).ok()))
        .map(drop)
}

fn each_tier_starts_and_answers_its_probes(cluster: &Cluster) -> Result<()> {
    for tier in ["metrics", "stacks", "trace"] {
        let settings = json!({ "max-series": 1_000_000, "cgroup_buckets": [], "buckets": ["1ms", "1s"], "cgroup-exclude": ["/a: b", "/c"] });
        let pod =
            install(cluster, json!({ "tier": tier, "port": free_port()?, "settings": settings }))?;
        assert_eq!(pod["hostPID"] == true, tier != "metrics");
        let agent = container::run(cluster, &pod, tempfile::tempdir()?)?;
        let container = &pod["containers"][0];
        assert_eq!(agent.address, format!("127.0.0.1:{}", container["ports"][0]["containerPort"]));
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
            let path = container[probe]["httpGet"]["path"].as_str().context(probe)?;
            assert_eq!(http_get(&agent.address, path)?.0, 200);
        }
        let metrics =
            agent.scrape_until("the watch", |it| it.value("runlag_pod_watch_up") == 1.0)?;
        let buckets = metrics.0.keys().filter(|it| it.starts_with("runlag_run_seconds_bucket"));
        assert_eq!(buckets.count(), 3);
        let log = agent.log()?;
        assert!(log.contains(&format!("runlag: tier {tier}")) && !log.contains("warning"), "{log}");
    }
    Ok(())
}

fn the_api_answers_with_secrets_that_upgrades_keep(cluster: &Cluster) -> Result<()> {
    let port = free_port()?;
    let api = json!({ "enabled": true, "address": "127.0.0.1", "port": port });
    let mut values = json!({ "port": free_port()?, "reports": { "enabled": true }, "api": api });
    let secrets = || ["runlag-api-token", "runlag-api-tls"].map(|it| secret(cluster, it).ok());
    assert_eq!(secrets(), [None, None]);
    let agent = container::run(cluster, &install(cluster, values.clone())?, tempfile::tempdir()?)?;
    assert!(agent.scrape()?.0.contains_key("runlag_reports_total"));
    let files = agent.folder.path().join("secrets");
    let mut incidents = Command::new(RUNLAG);
    incidents.args(["incidents", "--url", &format!("https://localhost:{port}"), "--ca"]);
    incidents.arg(files.join("api-tls/ca.crt"));
    stdout(incidents.env("RUNLAG_TOKEN", std::fs::read_to_string(files.join("api-token/token"))?))?;
    drop(agent);

    let [token, certificate] = secrets();
    values["tier"] = "stacks".into();
    install(cluster, values.clone())?;
    assert_eq!(secrets(), [token.clone(), certificate.clone()]);
    values["api"]["dnsNames"] = json!(["*.nodes.internal"]);
    install(cluster, values.clone())?;
    let [same_token, new_certificate] = secrets();
    assert!(same_token == token && new_certificate.is_some() && new_certificate != certificate);

    values["api"]["tokenSecretName"] = "own-token".into();
    values["api"]["tlsSecretName"] = "own-tls".into();
    let volumes = install(cluster, values)?["volumes"].to_string();
    assert!(volumes.contains("own-token") && volumes.contains("own-tls"), "{volumes}");
    assert_eq!(secrets(), [None, None]);
    Ok(())
}

fn the_account_can_only_list_and_watch_pods(cluster: &Cluster) -> Result<()> {
    let token = token(cluster)?;
    let status = |method, path| cluster.request(&token, method, path, None).map(|it| it.0);
    assert_eq!(status("GET", "/api/v1/pods")?, 200);
    for (method, path) in [
        ("GET", "/api/v1/namespaces/watchers/secrets"),
        ("GET", "/api/v1/nodes"),
        ("GET", "/api/v1/namespaces/watchers/pods/any/log"),
        ("DELETE", "/api/v1/namespaces/watchers/pods/any"),
    ] {
        assert_eq!(status(method, path)?, 403, "{path}");
    }
    let pod = install(cluster, json!({ "podNames": false }))?;
    assert_eq!(pod["automountServiceAccountToken"], false);
    eventually("the role to go", || Ok((status("GET", "/api/v1/pods")? == 403).then_some(())))
}

fn the_options_are_accepted_and_carry_the_tested_rules(cluster: &Cluster) -> Result<()> {
    ["PodMonitor", "PrometheusRule"].iter().try_for_each(|kind| define(cluster, kind))?;
    let on = json!({ "enabled": true, "labels": { "release": "metrics" } });
    let pod = install(
        cluster,
        json!({
            "tls": { "secretName": "runlag-tls", "verifyClients": true },
            "extraCapabilities": ["SYS_ADMIN"],
            "api": { "enabled": true, "address": "::", "hostPort": true, "clientCaSecretName": "ca" },
            "networkPolicy": { "enabled": true, "apiFrom": [{ "podSelector": {} }] },
            "podMonitor": on,
            "prometheusRule": { "enabled": true, "pageUrl": "https://{node}:17866" },
        }),
    )?;
    let container = &pod["containers"][0];
    assert_eq!(container["livenessProbe"]["httpGet"]["scheme"], "HTTPS");
    assert!(container["args"].to_string().contains("--tls-client-ca=/run/tls/ca.crt"));
    let policies = "/apis/networking.k8s.io/v1/namespaces/watchers/networkpolicies/runlag";
    let ingress = cluster.ask("GET", policies, None)?["spec"]["ingress"].take();
    assert_eq!([0, 1].map(|rule| &ingress[rule]["ports"][0]["port"]), [17865, 17866]);
    assert!(container["args"].to_string().contains("--api-listen=[::]:17866"));
    assert_eq!(container["ports"][1]["hostPort"], 17866);
    let monitor = cluster.ask("GET", &format!("{OPERATOR}/podmonitors/runlag"), None)?;
    assert_eq!(monitor["metadata"]["labels"]["release"], "metrics");
    assert_eq!(monitor["spec"]["podMetricsEndpoints"][0]["port"], container["ports"][0]["name"]);

    tools::apt_install(&["prometheus"])?;
    let mut rules = cluster.ask("GET", &format!("{OPERATOR}/prometheusrules/runlag"), None)?;
    // The rules' tests bring templates of their own.
    let link = rules["spec"]["groups"].as_array_mut().context("no groups")?.remove(0);
    let labels = json!({ "template": "https://{node}:17866" });
    let rule = json!({ "record": "runlag:page:url", "expr": "vector(1)", "labels": labels });
    assert_eq!(link["rules"], json!([rule]));
    let (folder, tests) = (tempfile::tempdir()?, "rules.test.yaml");
    std::fs::write(folder.path().join("rules.yaml"), rules["spec"].to_string())?;
    std::fs::copy(
        paths::workspace().join("deploy/prometheus").join(tests),
        folder.path().join(tests),
    )?;
    stdout(Command::new("promtool").args(["test", "rules", tests]).current_dir(&folder)).map(drop)
}

fn it_suits_selinux_and_avoids_virtual_nodes(cluster: &Cluster) -> Result<()> {
    let selinux = |pod: &Value| pod["containers"][0]["securityContext"]["seLinuxOptions"].clone();
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let terms =
        |pod: &Value| pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"].clone();
    let not_in = |key, value| json!({ "key": key, "operator": "NotIn", "values": [value] });
    let fargate = not_in("eks.amazonaws.com/compute-type", "fargate");
    let kubelet = not_in("type", "virtual-kubelet");

    let pod = install(cluster, json!({}))?;
    assert_eq!(selinux(&pod), json!({ "type": "spc_t" }));
    assert_eq!(terms(&pod), json!([{ "matchExpressions": [fargate, kubelet] }]));

    let zones = [not_in("zone", "a"), not_in("zone", "b")];
    let own = zones.each_ref().map(|zone| json!({ "matchExpressions": [zone] }));
    let affinity = json!({ "nodeAffinity": { required: { "nodeSelectorTerms": own } } });
    let pod = install(cluster, json!({ "affinity": affinity, "seLinuxOptions": null }))?;
    assert_eq!(selinux(&pod), Value::Null);
    assert_eq!(
        terms(&pod),
        json!(zones.map(|zone| json!({ "matchExpressions": [zone, fargate, kubelet] })))
    );
    Ok(())
}

fn mistakes_are_named(cluster: &Cluster) -> Result<()> {
    let mistakes: [(Value, &str); 6] = [
        (json!({ "api": { "enabled": true, "port": 17865 } }), "api.port and port must differ"),
        (json!({ "prometheusRule": { "pageUrl": "{node}:17866" } }), "pageUrl"),
        (json!({ "tier": "all" }), "stacks"),
        (json!({ "podMoniter": { "enabled": true } }), "podMoniter"),
        (
            json!({ "settings": { "store_size": "1GiB" } }),
            "settings.store_size is set by the chart",
        ),
        (json!({ "tls": { "verifyClients": true } }), "needs tls.secretName"),
    ];
    for (values, expected) in mistakes {
        let error = stdout(&mut helm_install(cluster, &values)?.0).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}

#[test]
#[ignore = "needs root and Kubernetes: cargo xtask test"]
fn host_only_the_chart_installs_runs_and_grants_little() -> Result<()> {
    let _alone = alone();
    let Some(cluster) = Cluster::start()? else { return Ok(()) };
    let image = install(&cluster, json!({}))?["containers"][0]["image"].clone();
    let version = stdout(Command::new(RUNLAG).arg("--version"))?;
    assert_eq!(image, format!("registry.example/{}", version.trim().replace(' ', ":")));
    each_tier_starts_and_answers_its_probes(&cluster)?;
    the_api_answers_with_secrets_that_upgrades_keep(&cluster)?;
    the_account_can_only_list_and_watch_pods(&cluster)?;
    the_options_are_accepted_and_carry_the_tested_rules(&cluster)?;
    it_suits_selinux_and_avoids_virtual_nodes(&cluster)?;
    mistakes_are_named(&cluster)
}
