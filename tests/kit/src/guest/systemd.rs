//! A guest with a real Debian 12, in memory, in which systemd runs the script as a service.

use anyhow::Result;

use super::{Guest, debian};
use crate::tools;

impl Guest {
    /// Only for x86-64. Programs are in /opt/bin alone, and use Debian's libraries.
    pub fn with_systemd(self, more_packages: &[&str]) -> Result<Self> {
        tools::apt_install(&["mmdebstrap"])?;
        let packages = [&["systemd", "busybox"], more_packages].concat();
        let folder = tools::cached(&format!("debian-12-{}", packages.join("-")), |sh| {
            let mirror = debian::mirror(sh, "Debian")?;
            let slim = ["doc", "info", "locale", "zoneinfo"]
                .map(|part| format!("--dpkgopt=path-exclude=/usr/share/{part}/*"));
            Ok(tools::as_root(sh, "mmdebstrap")?
                .args(["--quiet", "--variant=essential", "--include", &packages.join(",")])
                .args(slim)
                .args(["--customize-hook", "rm $1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"])
                .args(["bookworm", "debian.tar", &mirror])
                .run()?)
        })?;
        Ok(Self { debian: Some(folder.join("debian.tar")), ..self })
    }
}
