//! The image and the Helm chart on a real node: a guest with the control plane, kubelet and containerd.

use std::time::Duration;

use anyhow::Result;
use runlag_testkit::guest::{Guest, Kernel};
use runlag_testkit::{kubernetes, paths};
use xshell::cmd;

use crate::{VERSION, dist, runlag, scratch};

const STEPS: &str =
    concat!(include_str!("checks.sh"), include_str!("node.sh"), include_str!("cluster.sh"));
const PROGRAMS: &str =
    "etcd helm kube-apiserver kube-controller-manager kube-scheduler kubectl kubelet";

#[test]
#[ignore = "needs a guest: cargo xtask test --full"]
fn slow_the_chart_runs_under_a_kubelet_and_explains_a_pods_delay() -> Result<()> {
    let Some(programs) = kubernetes::programs()? else { return Ok(()) };
    let ((sh, folder), kernel) = (scratch()?, Kernel::V6_12);
    let (helm, chart) = (programs.join("helm"), paths::workspace().join("deploy/helm/runlag"));
    cmd!(sh, "{helm} package {chart}").run()?;
    let files = [
        dist().join(format!("runlag-{VERSION}.oci.tar")),
        folder.path().join(format!("runlag-{VERSION}.tgz")),
        runlag(),
        kernel.module("drivers/net/veth")?,
        kernel.module("fs/overlayfs/overlay")?,
    ];
    let packages = ["apparmor", "containerd", "containernetworking-plugins", "openssl"];
    let guest = Guest::new(kernel).cpus(3).timeout(Duration::from_secs(2400));
    let files = PROGRAMS.split(' ').map(|name| programs.join(name)).chain(files);
    let guest = files.fold(guest.with_systemd(&packages)?, Guest::program);
    let script = format!(
        "version={VERSION}\n{STEPS}
         start_node; install_chart; use_metrics_tier; use_stacks_tier
         find_the_neighbour_without_exec; remove_chart"
    );
    println!("{}", guest.run(&script)?.console);
    Ok(())
}
