//! Runs the agent as a kubelet would run the chart's pod, with namespaces in place of a runtime.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::agent::Agent;
use runlag_testkit::kubernetes::Cluster;
use serde_json::Value;
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::scene::RUNLAG;

pub const NODE: &str = "node-1";

/// The volumes are in the working directory.
const MOUNT: &str = "
    set -e
    mount -t tmpfs none /run && mount -t tmpfs none /var/lib
    mkdir -p state /var/lib/runlag /run/runlag /run/secrets/kubernetes.io/serviceaccount
    mount --bind state /var/lib/runlag && mount --bind . /run/runlag
    cp token ca.crt /run/secrets/kubernetes.io/serviceaccount
    cp -r secrets/. /run
    exec \"$@\"";

fn texts(list: &Value) -> Result<impl Iterator<Item = &str>> {
    Ok(list.as_array().context("no list")?.iter().filter_map(Value::as_str))
}

/// Each Secret's files, in a folder that is named as its mount in /run.
fn write_secrets(cluster: &Cluster, pod: &Value, secrets: &Path) -> Result<()> {
    fs::create_dir_all(secrets)?;
    for mount in pod["containers"][0]["volumeMounts"].as_array().context("no mounts")? {
        let mut volumes = pod["volumes"].as_array().context("no volumes")?.iter();
        let volume = volumes.find(|it| it["name"] == mount["name"]).context("no such volume")?;
        let Some(name) = volume["secret"]["secretName"].as_str() else { continue };
        let path = Path::new(mount["mountPath"].as_str().context("no path")?);
        let (sh, folder) = (Shell::new()?, secrets.join(path.strip_prefix("/run")?));
        for (key, text) in super::secret(cluster, name)?.as_object().context("no data")? {
            let decode = cmd!(sh, "base64 --decode").stdin(text.as_str().context("no text")?);
            sh.write_file(folder.join(key), decode.output()?.stdout)?;
        }
    }
    Ok(())
}

/// `folder` may be that of an earlier agent, whose store it then holds.
pub fn run(cluster: &Cluster, pod: &Value, folder: TempDir) -> Result<Agent> {
    fs::write(folder.path().join("token"), super::token(cluster)?)?;
    fs::copy(cluster.authority(), folder.path().join("ca.crt"))?;
    let _ = symlink("runlag.sock", folder.path().join("socket"));

    let container = &pod["containers"][0];
    write_secrets(cluster, pod, &folder.path().join("secrets"))?;
    let added = texts(&container["securityContext"]["capabilities"]["add"])?;
    let capabilities: String = added.map(|name| format!(",+{}", name.to_lowercase())).collect();
    let expand = |arg: &str| arg.replace("$(POD_IP)", "127.0.0.1").replace("$(NODE_NAME)", NODE);
    let mut command = Command::new("unshare");
    command.args(["--mount", "--cgroup"]);
    if pod["hostPID"] != true {
        command.args(["--pid", "--kill-child", "--mount-proc"]);
    }
    command.args(["sh", "-c", MOUNT, "sh", "setpriv", "--no-new-privs"]);
    command.arg(format!("--bounding-set=-all{capabilities}")).arg(RUNLAG);
    command.args(texts(&container["args"])?.map(expand));
    command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.env("KUBERNETES_SERVICE_PORT", cluster.port.to_string());
    Agent::launch(RUNLAG.path(), folder, &mut command)
}
