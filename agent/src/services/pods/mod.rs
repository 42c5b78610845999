//! The names of this node's pods and containers.

mod api;

mod watch;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Result, ensure};
use runlag_host::{PodDirectory, PodPattern};
use runlag_sync::lock;

#[derive(clap::Args, Debug)]
pub struct KubeSettings {
    /// Name pods, by watching those that Kubernetes has put on the node of this name
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub node_name: Option<String>,

    /// The API server [default: the one that Kubernetes gives each pod]
    #[arg(long, value_name = "URL", value_parser = api::address)]
    kube_api: Option<String>,

    /// A folder with the API server's ca.crt and a token for it
    #[arg(long, value_name = "DIR")]
    #[arg(default_value = "/var/run/secrets/kubernetes.io/serviceaccount")]
    kube_credentials: PathBuf,
}

/// Anything else could widen the field selector that it goes into.
fn node_name(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    if text.is_empty() || !text.chars().all(is_allowed) {
        return Err("expected a name as `kubectl get nodes` lists it".into());
    }
    Ok(text.into())
}

/// What the watch shares with the rest of the agent.
#[derive(Default)]
pub struct Pods {
    directory: Mutex<PodDirectory>,
    pub is_watched: bool,
    pub is_up: AtomicBool,
    pub failures: AtomicU64,
}

impl Pods {
    /// Watches on a thread of its own, if the settings name a node.
    pub fn start(settings: &KubeSettings) -> Result<Arc<Self>> {
        let Some(node) = &settings.node_name else {
            ensure!(settings.kube_api.is_none(), "kube-api needs node-name");
            return Ok(Arc::default());
        };
        let api = api::Api {
            address: settings.kube_api.clone(),
            credentials: settings.kube_credentials.clone(),
            node: node.clone(),
        };
        let pods = Arc::new(Self { is_watched: true, ..Self::default() });
        let shared = pods.clone();
        std::thread::Builder::new()
            .name("runlag-pods".into())
            .spawn(move || watch::run(&api, &shared))?;
        Ok(pods)
    }

    /// The uids of the pods that match. Fails, with the reason, if a pattern matches none.
    pub fn find(&self, patterns: &[PodPattern]) -> Result<Vec<String>> {
        let directory = self.directory();
        if let Err(error) = directory.check(patterns) {
            self.check_watch()?;
            return Err(error.into());
        }
        Ok(directory.find(patterns))
    }

    /// Fails if a pod may be unknown only because pods are not being watched.
    pub fn check_watch(&self) -> Result<()> {
        ensure!(self.is_watched, "the agent knows no pods' names; start it with --node-name");
        ensure!(
            self.is_up.load(Relaxed),
            "the agent does not know that pod, and cannot watch pods now; its log says why"
        );
        Ok(())
    }

    pub fn directory(&self) -> MutexGuard<'_, PodDirectory> {
        lock(&self.directory)
    }
}
