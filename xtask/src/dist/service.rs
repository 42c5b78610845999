//! What the Debian package and the rpm both add to the binary: the service and the manuals.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::{DOCUMENTS, Payload, install, write_gzipped};

/// Each file of deploy/, with its place.
const FILES: [(&str, &str); 6] = [
    ("systemd/runlag.service", "usr/lib/systemd/system/runlag.service"),
    ("systemd/sysusers.conf", "usr/lib/sysusers.d/runlag.conf"),
    ("systemd/runlag.toml", "etc/runlag/runlag.toml"),
    ("systemd/tiers/metrics.conf", "usr/share/runlag/tiers/metrics.conf"),
    ("systemd/tiers/trace.conf", "usr/share/runlag/tiers/trace.conf"),
    ("logrotate/runlag", "etc/logrotate.d/runlag"),
];

/// Adds to `root`. Distributions differ in which folder of zsh's takes completions.
pub fn add(sh: &Shell, payload: &Payload, root: &Path, zsh_folder: &str) -> Result<()> {
    for (source, place) in FILES {
        install(sh, "644", Path::new("deploy").join(source), &root.join(place))?;
    }
    for (shell, place) in [
        ("bash", PathBuf::from("bash-completion/completions/runlag")),
        ("fish", PathBuf::from("fish/vendor_completions.d/runlag.fish")),
        ("zsh", Path::new("zsh").join(zsh_folder).join("_runlag")),
    ] {
        let script = payload.runlag(sh)?.args(["completions", shell]).output()?;
        sh.write_file(root.join("usr/share").join(place), script.stdout)?;
    }
    let folder = sh.create_dir(root.join("usr/share/man/man1"))?;
    payload.runlag(sh)?.arg("manual").arg(&folder).run()?;
    cmd!(sh, "gzip --best --no-name --recursive {folder}").quiet().run()?;

    let folder = sh.create_dir(root.join(DOCUMENTS))?;
    cmd!(sh, "cp --recursive --no-preserve=mode docs {folder}/manual").quiet().run()?;
    write_gzipped(sh, &folder.join("NEWS.gz"), &sh.read_file("CHANGELOG.md")?)
}
