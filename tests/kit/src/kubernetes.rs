//! A real kube-apiserver and its etcd, on loopback. There is no kubelet, so no pod ever runs.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::agent::{Running, eventually, free_port};
use crate::tools;

const ADMIN: &str = "admin-token";

pub struct Cluster {
    pub port: u16,
    api_server: Option<Running>,
    _etcd: Running,
    etcd_url: String,
    programs: PathBuf,
    folder: TempDir,
}

/// The folder of Kubernetes's programs, which Debian lacks.
///
/// `None` reports the calling test as skipped; in CI that is a failure.
pub fn programs() -> Result<Option<PathBuf>> {
    if Command::new("micromamba").arg("--version").output().is_err() {
        crate::skip::report("micromamba is not installed");
        return Ok(None);
    }
    tools::apt_install(&["curl", "openssl"])?;
    let packages = ["etcd", "kubernetes-client", "kubernetes-helm", "kubernetes-server"];
    let folder = tools::cached(&packages.join("-"), |sh| {
        Ok(cmd!(sh, "micromamba create -qy -p ./env -c conda-forge {packages...}").run()?)
    })?;
    Ok(Some(folder.join("env/bin")))
}

impl Cluster {
    pub fn start() -> Result<Option<Self>> {
        let Some(programs) = programs()? else { return Ok(None) };
        let (folder, sh) = (tempfile::tempdir()?, Shell::new()?);
        sh.change_dir(&folder);
        sh.write_file("tokens.csv", format!("{ADMIN},admin,1,system:masters\n"))?;
        cmd!(sh, "openssl genrsa -out accounts.key 2048").quiet().ignore_stderr().run()?;
        let [etcd_url, peer_url] =
            [free_port()?, free_port()?].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = Command::new(programs.join("etcd"));
        etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url])
            .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
            .arg(format!("--initial-cluster=default={peer_url}"));
        let _etcd = Running(etcd.current_dir(&folder).stderr(Stdio::null()).spawn()?);
        let port = free_port()?;
        let mut cluster = Self { port, api_server: None, _etcd, etcd_url, programs, folder };
        cluster.start_api_server()?;
        Ok(Some(cluster))
    }

    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn start_api_server(&mut self) -> Result<()> {
        let log = self.folder.path().join("log");
        let mut server = Command::new(self.programs.join("kube-apiserver"));
        server.arg(format!("--etcd-servers={}", self.etcd_url));
        server.arg(format!("--secure-port={}", self.port)).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--cert-dir=.",
            "--authorization-mode=RBAC",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://127.0.0.1",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            // No controller makes the namespaces' default accounts.
            "--disable-admission-plugins=ServiceAccount",
        ]);
        let mut server =
            Running(server.current_dir(&self.folder).stderr(File::create(&log)?).spawn()?);
        eventually("the API server", || {
            if server.0.try_wait()?.is_some() {
                bail!("the API server ended: {}", fs::read_to_string(&log)?);
            }
            Ok(self
                .request(ADMIN, "GET", "/readyz", None)
                .ok()
                .filter(|(status, _)| *status == 200))
        })?;
        self.api_server = Some(server);
        Ok(())
    }

    /// The server's own certificate, followed by its authority's.
    pub fn authority(&self) -> PathBuf {
        self.folder.path().join("apiserver.crt")
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// The status and the body.
    pub fn request(
        &self,
        token: &str,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(u16, String)> {
        let (sh, authority, url) = (Shell::new()?, self.authority(), self.url() + path);
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let body = body.iter().flat_map(|body| ["--data-binary".into(), body.to_string()]);
        let answer = cmd!(sh, "curl -s --noproxy '*' --cacert {authority} -X {method} {url}")
            .args(["-H", &format!("Authorization: Bearer {token}"), "-w", "\n%{http_code}"])
            .args(["-H", &format!("Content-Type: application/{kind}")])
            .args(body)
            .read()?;
        let (body, status) = answer.rsplit_once('\n').context("no status")?;
        Ok((status.parse()?, body.into()))
    }

    /// An administrator's request, which must succeed.
    pub fn ask(&self, method: &str, path: &str, body: Option<Value>) -> Result<Value> {
        let (status, answer) = self.request(ADMIN, method, path, body.as_ref())?;
        ensure!(status < 300, "{method} {path}: {answer}");
        Ok(serde_json::from_str(&answer)?)
    }

    /// `helm`, as an administrator of this cluster and of no other.
    pub fn helm(&self) -> Command {
        let mut helm = Command::new(self.programs.join("helm"));
        helm.env_clear().env("HOME", self.folder.path());
        helm.args(["--kube-apiserver", &self.url(), "--kube-token", ADMIN, "--kube-ca-file"]);
        helm.arg(self.authority());
        helm
    }
}
