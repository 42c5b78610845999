//! Pods' names in the metrics and in commands. The tests play the kubelet's and the runtime's parts.

use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::agent::{Agent, eventually, free_port};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::kubernetes::Cluster;
use runlag_testkit::metrics::Metrics;
use runlag_testkit::workload::{ENDLESS, Process, named, nap_on};
use rustix::process::Signal;
use serde_json::json;

use super::container::{self, NODE};
use super::install;
use crate::scene::{RUNLAG, Rows, alone, glance, hog_the_cpu, json_lines, ms, start, stdout};

const PODS: &str = "/api/v1/namespaces/shop/pods";

/// A runtime, and the folders that it and the kubelet make for a pod and a container.
type Layout = (&'static str, &'static str, &'static str);

const LAYOUTS: [Layout; 6] = [
    ("containerd", "podUID", "ID"),
    ("cri-o", "podUID", "crio-ID"),
    ("docker", "podUID", "ID"),
    ("containerd", "kubepods-burstable-podUID.slice", "cri-containerd-ID.scope"),
    ("cri-o", "kubepods-besteffort-podUID.slice", "crio-ID.scope"),
    ("docker", "kubepods-podUID.slice", "docker-ID.scope"),
];

struct Pod {
    name: String,
    uid: String,
    task: Process,
    container: Cgroup,
    cgroup: Cgroup,
}

impl Pod {
    /// Has one container, `web`, whose task naps on CPU 1.
    fn new(
        cluster: &Cluster,
        top: &Cgroup,
        name: &str,
        node: &str,
        layout: Layout,
    ) -> Result<Self> {
        let spec = json!({ "nodeName": node, "containers": [{ "name": "web", "image": "none" }] });
        let made = cluster.ask(
            "POST",
            PODS,
            Some(json!({ "metadata": { "name": name }, "spec": spec })),
        )?;
        let uid = made["metadata"]["uid"].as_str().context("no uid")?.to_owned();
        let (id, (runtime, pod_folder, container_folder)) =
            (uid.replace('-', "").repeat(2), layout);
        let status = json!({ "name": "web", "containerID": format!("{runtime}://{id}") });
        let status = json!({ "status": { "containerStatuses": [status] } });
        cluster.ask("PATCH", &format!("{PODS}/{name}/status"), Some(status))?;

        let spelt =
            if pod_folder.ends_with(".slice") { uid.replace('-', "_") } else { uid.clone() };
        let cgroup = top.child(pod_folder.replace("UID", &spelt))?;
        let container = cgroup.child(container_folder.replace("ID", &id))?;
        let task = named("server").on(1).within(&container).spawn(nap_on)?;
        Ok(Self { name: name.into(), uid, task, container, cgroup })
    }

    fn is_named(&self, metrics: &Metrics) -> bool {
        let Self { name, uid, cgroup: Cgroup { path, .. }, .. } = self;
        let labels =
            format!(r#"unit="",namespace="shop",pod="{name}",pod_uid="{uid}",container="""#);
        metrics.0.contains_key(&format!(r#"runlag_cgroup_info{{cgroup="{path}",{labels}}}"#))
    }
}

fn failure(command: &mut Command) -> String {
    stdout(command).unwrap_err().to_string()
}

fn containers_are_named_at_their_own_level(
    cluster: &Cluster,
    credentials: &Agent,
    pods: &[Pod],
) -> Result<()> {
    let folder = credentials.folder.path().to_str().context("no text")?;
    let flags = ["--node-name", NODE, "--kube-api", &cluster.url(), "--kube-credentials", folder];
    let agent = start(&[&flags[..], &["--cgroup-level", "container"]].concat())?;
    let is_named = |metrics: &Metrics, pod: &Pod| {
        let end = format!(r#"pod="{}",pod_uid="{}",container="web"}}"#, pod.name, pod.uid);
        metrics.0.keys().any(|it| it.contains(&pod.container.path) && it.ends_with(&end))
    };
    agent.scrape_until("the containers", |it| pods.iter().all(|pod| is_named(it, pod))).map(drop)
}

fn commands_select_by_pod(agent: &Agent, pods: &[Pod]) -> Result<()> {
    let only = |rows: Rows, wanted: &[Pod]| {
        wanted.iter().for_each(|pod| _ = rows.of(pod.task.pid()));
        assert!(rows.all.iter().all(|row| wanted.iter().any(|pod| pod.task.pid() == row.pid)));
    };
    only(glance(agent, &["--pod", "shop/api-3"])?, &pods[3..4]);
    only(glance(agent, &["--pod", "shop/api-*"])?, pods);
    let past = ["--last", "300ms", "--json", "--pod", "shop/api-0"];
    only(Rows::parse(&stdout(agent.command("timehist").args(past))?)?, &pods[..1]);
    let error = failure(agent.command("tail").args(["--pod", "shop/api"]));
    assert!(error.contains("no pod shop/api; did you mean shop/api-0?"), "{error}");
    Ok(())
}

#[test]
#[ignore = "needs root and Kubernetes: cargo xtask test"]
fn host_only_pods_are_named_through_an_outage_and_after_they_are_gone() -> Result<()> {
    let _alone = alone();
    let Some(mut cluster) = Cluster::start()? else { return Ok(()) };
    cluster.ask("POST", "/api/v1/namespaces", Some(json!({ "metadata": { "name": "shop" } })))?;
    let top = Cgroup::favoured()?;
    let create = |cluster: &Cluster, at: usize| {
        Pod::new(cluster, &top, &format!("api-{at}"), NODE, LAYOUTS[at])
    };
    // Some reach the agent through its list, and the rest through its watch.
    let mut pods = (0..3).map(|at| create(&cluster, at)).collect::<Result<Vec<_>>>()?;
    let spec = install(&cluster, json!({ "tier": "stacks", "port": free_port()? }))?;
    let mut agent = container::run(&cluster, &spec, tempfile::tempdir()?)?;
    agent.scrape_until("the list", |it| pods.iter().all(|pod| pod.is_named(it)))?;
    let stranger = Pod::new(&cluster, &top, "stranger", "node-2", LAYOUTS[0])?;
    pods.extend([create(&cluster, 3)?, create(&cluster, 4)?]);
    let metrics = agent.scrape_until("the watch", |it| pods.iter().all(|pod| pod.is_named(it)))?;
    let unnamed = format!(r#"pod="",pod_uid="{}""#, stranger.uid);
    assert!(metrics.0.keys().any(|series| series.contains(&unnamed)));

    cluster.stop_api_server();
    let metrics = agent.scrape_until("the outage", |it| it.value("runlag_pod_watch_up") == 0.0)?;
    assert!(pods.iter().all(|pod| pod.is_named(&metrics)));
    assert!(metrics.value("runlag_pod_watch_failures_total") >= 1.0);
    commands_select_by_pod_during_an_outage(&agent)?;
    cluster.start_api_server()?;
    pods.push(create(&cluster, 5)?);
    agent.scrape_until("the recovery", |it| pods[5].is_named(it))?;

    commands_select_by_pod(&agent, &pods)?;
    containers_are_named_at_their_own_level(&cluster, &agent, &pods)?;

    // A real-time hog would need a budget in its cgroup. Weights are per cgroup only under v1.
    let _ = std::fs::write(pods[0].cgroup.folder.join("cpu.shares"), "2");
    let spin_at = |priority, span| {
        rustix::process::setpriority_process(None, priority).unwrap();
        hog_the_cpu(span);
    };
    let _victim =
        named("victim").on(1).within(&pods[0].container).spawn(|| spin_at(19, ENDLESS))?;
    let _hog = named("hog").on(1).within(&pods[1].container).spawn(|| spin_at(-20, ms(1000)))?;
    let is_whole = |it: &serde_json::Value| {
        it["is_ongoing"] == false && it["delay_ns"].as_u64() > Some(300_000_000)
    };
    eventually("an incident", || {
        Ok(json_lines(agent.command("incidents").args(["--pod", "shop/api-0"]))?
            .into_iter()
            .find(is_whole))
    })?;
    cluster.ask("DELETE", &format!("{PODS}?gracePeriodSeconds=0"), None)?;
    agent.process.stop(Signal::KILL)?;
    let agent = container::run(&cluster, &spec, agent.folder)?;
    let question = ["--pod", "shop/api-0", "--since", "30m"];
    let mut from_store = Command::new(RUNLAG);
    from_store.args(["explain", "--state-dir"]).arg(agent.folder.path().join("state"));
    for mut explain in [agent.command("explain"), from_store] {
        let text = stdout(explain.args(question))?;
        let verdict = text.lines().next().context("no verdict")?;
        let parts =
            ["in pod shop/api-0 (web) waited", "in pod shop/api-1 (web), which", "hog_the_cpu"];
        assert!(parts.iter().all(|part| verdict.contains(part)), "{text}");
    }
    Ok(())
}

fn commands_select_by_pod_during_an_outage(agent: &Agent) -> Result<()> {
    assert!(!glance(agent, &["--pod", "shop/api-0"])?.all.is_empty());
    assert!(
        failure(agent.command("tail").args(["--pod", "shop/new"])).contains("cannot watch pods")
    );
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_without_names_the_reason_is_given_and_the_metrics_go_on() -> Result<()> {
    let _alone = alone();
    let unwatched = start(&[])?;
    for command in ["tail", "explain"] {
        assert!(failure(unwatched.command(command).args(["--pod", "a/b"])).contains("--node-name"));
    }
    let api = format!("https://127.0.0.1:{}", free_port()?);
    let agent = start(&["--node-name", NODE, "--kube-api", &api, "--kube-credentials", "nowhere"])?;
    let metrics =
        agent.scrape_until("two tries", |it| it.value("runlag_pod_watch_failures_total") > 1.0)?;
    assert!(metrics.total("runlag_context_switches_total") > 0.0);
    assert_eq!(agent.log()?.matches("nowhere/token").count(), 1, "{}", agent.log()?);
    Ok(())
}
