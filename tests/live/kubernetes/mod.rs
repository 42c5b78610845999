//! The Helm chart and the watch of pods, against a real API server.

mod chart;
mod container;
mod pods;

use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::kubernetes::Cluster;
use runlag_testkit::paths;
use serde_json::{Value, json};

use crate::scene::stdout;

fn helm_install(cluster: &Cluster, values: &Value) -> Result<(Command, tempfile::NamedTempFile)> {
    let file = tempfile::NamedTempFile::new()?;
    serde_json::to_writer(&file, values)?;
    let mut helm = cluster.helm();
    helm.args(["upgrade", "--install", "runlag", "--namespace=watchers", "--create-namespace"])
        .arg(paths::workspace().join("deploy/helm/runlag"))
        .args(["--reset-values", "--set=image.repository=registry.example/runlag", "--values"])
        .arg(file.path());
    Ok((helm, file))
}

/// Installs or upgrades the chart, and gives its pods' spec as the API server holds it.
fn install(cluster: &Cluster, values: Value) -> Result<Value> {
    stdout(&mut helm_install(cluster, &values)?.0)?;
    let set = cluster.ask("GET", "/apis/apps/v1/namespaces/watchers/daemonsets/runlag", None)?;
    Ok(set["spec"]["template"]["spec"].clone())
}

/// A Secret's keys and their values in base64.
fn secret(cluster: &Cluster, name: &str) -> Result<Value> {
    let path = format!("/api/v1/namespaces/watchers/secrets/{name}");
    Ok(cluster.ask("GET", &path, None)?["data"].take())
}

/// A token of the chart's service account.
fn token(cluster: &Cluster) -> Result<String> {
    let path = "/api/v1/namespaces/watchers/serviceaccounts/runlag/token";
    let answer = cluster.ask("POST", path, Some(json!({ "spec": {} })))?;
    Ok(answer["status"]["token"].as_str().context("no token")?.into())
}
