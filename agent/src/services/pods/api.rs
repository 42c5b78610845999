//! The two requests that the agent makes of Kubernetes: list this node's pods, and watch them.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use runlag_host::Pod;
use runlag_text::escape;
use serde::Deserialize;

use crate::support::pem;

/// For connecting, for a list, and for the server to end a watch when it should.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Of one response, which is parsed as it arrives.
const MAX_BYTES: u64 = 256 << 20;

pub fn address(text: &str) -> Result<String, String> {
    let url = text.parse::<ureq::http::Uri>().ok();
    url.filter(|url| url.scheme_str() == Some("https"))
        .map(|_| text.trim_end_matches('/').into())
        .ok_or_else(|| "expected an HTTPS address, such as https://10.96.0.1:443".into())
}

pub struct Api {
    pub address: Option<String>,
    pub credentials: PathBuf,
    pub node: String,
}

#[derive(Deserialize)]
pub struct List {
    pub metadata: Metadata,
    pub items: Vec<Object>,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
pub enum Change {
    Added(Object),
    Modified(Object),
    Deleted(Object),
    /// Only moves the version on.
    Bookmark(Object),
    Error(Refusal),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

#[derive(Deserialize)]
pub struct Object {
    pub metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub resource_version: String,
    uid: String,
    namespace: String,
    name: String,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Annotations {
    /// A static pod's cgroup has this uid, and not that of its mirror in the API.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror_of: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
    ephemeral_container_statuses: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
    /// `RUNTIME://ID`.
    #[serde(rename = "containerID", default)]
    id: String,
}

impl From<Object> for Pod {
    fn from(Object { metadata, status }: Object) -> Self {
        let text = |name: &str| escape(name.as_bytes()).into_owned();
        let containers: BTreeMap<_, _> = (status.container_statuses.iter())
            .chain(&status.init_container_statuses)
            .chain(&status.ephemeral_container_statuses)
            .filter_map(|it| Some((it.id.split_once("://")?.1.into(), text(&it.name))))
            .collect();
        // Only a hash, which has no dashes, so that no pod can claim an ordinary pod's cgroup.
        let mirror_of = metadata.annotations.mirror_of.filter(|uid| !uid.contains('-'));
        let name = text(&format!("{}/{}", metadata.namespace, metadata.name));
        Self { uid: mirror_of.unwrap_or(metadata.uid), name, containers }
    }
}

impl Api {
    /// Version 0 is answered from the server's cache, which spares etcd when a fleet starts.
    pub fn list(&self) -> Result<List> {
        let body = self.get(&[("resourceVersion", "0")], Duration::ZERO)?;
        serde_json::from_reader(body).context("cannot read the list of pods")
    }

    /// What happens after `version`, until the server ends the watch after `span`.
    pub fn watch(
        &self,
        version: &str,
        span: Duration,
    ) -> Result<impl Iterator<Item = Result<Change>> + use<>> {
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &span.as_secs().to_string()),
        ];
        let changes = serde_json::Deserializer::from_reader(self.get(&query, span)?).into_iter();
        Ok(changes.map(|change| change.context("the connection to the API server was lost")))
    }

    /// Reads the credentials each time, because the kubelet renews them.
    fn get(&self, query: &[(&str, &str)], span: Duration) -> Result<impl Read + use<>> {
        let address = self.address.clone().or_else(address_inside_a_pod);
        let address = address.context(
            "the agent is not in a pod, so it cannot find the API server; set --kube-api",
        )?;
        let token = pem::read_text(&self.credentials.join("token"))?;
        let authorities = pem::certificates(&self.credentials.join("ca.crt"))?;
        let client = pem::http_client()
            .tls_config(pem::client_tls(&authorities).build())
            .timeout_connect(Some(TIMEOUT))
            .timeout_global(Some(span + TIMEOUT));
        let response = (client.build().new_agent().get(format!("{address}/api/v1/pods")))
            .header("Authorization", format!("Bearer {}", token.trim()))
            .header("Accept", "application/json")
            .query("fieldSelector", format!("spec.nodeName={}", self.node))
            .query_pairs(query.iter().copied())
            .call()
            .with_context(|| format!("cannot reach {address}"))?;
        let status = response.status();
        let body = response.into_body().into_with_config().limit(MAX_BYTES).reader();
        let body = BufReader::new(body);
        if !status.is_success() {
            let refusal: Refusal = serde_json::from_reader(body.take(1 << 16)).unwrap_or_default();
            bail!("{address} answered {status}: {}", escape(refusal.message.as_bytes()));
        }
        Ok(body)
    }
}

fn address_inside_a_pod() -> Option<String> {
    let [host, port] = ["HOST", "PORT"].map(|it| std::env::var(format!("KUBERNETES_SERVICE_{it}")));
    let (host, port) = (host.ok()?, port.ok()?);
    Some(match host.parse::<Ipv6Addr>() {
        Ok(_) => format!("https://[{host}]:{port}"),
        Err(_) => format!("https://{host}:{port}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uid_with_mirror(mirror: &str) -> String {
        let annotations = serde_json::json!({ "kubernetes.io/config.mirror": mirror });
        let object =
            serde_json::json!({ "metadata": { "uid": "own", "annotations": annotations } });
        Pod::from(serde_json::from_value::<Object>(object).unwrap()).uid
    }

    #[test]
    fn a_mirror_stands_for_a_static_pod_but_for_no_other() {
        assert_eq!(uid_with_mirror(&"5e".repeat(16)), "5e".repeat(16));
        assert_eq!(uid_with_mirror("0a1b2c3d-1111-2222-3333-444455556666"), "own");
    }

    #[test]
    fn an_expired_version_is_a_change_like_any_other() {
        let line = r#"{"type":"ERROR","object":{"kind":"Status","status":"Failure","code":410}}"#;
        assert!(matches!(serde_json::from_str(line), Ok(Change::Error(Refusal { code: 410, .. }))));
    }
}
