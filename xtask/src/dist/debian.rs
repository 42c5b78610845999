//! The Debian package.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{Payload, VERSION, install, write_gzipped};

const MAINTAINER: &str = "The runlag authors <runlag@example.org>";

/// Each file of deploy/, with its mode and its place.
const FILES: [(&str, &str, &str); 10] = [
    ("systemd/runlag.service", "644", "usr/lib/systemd/system/runlag.service"),
    ("systemd/sysusers.conf", "644", "usr/lib/sysusers.d/runlag.conf"),
    ("systemd/runlag.toml", "644", "etc/runlag/runlag.toml"),
    ("systemd/tiers/metrics.conf", "644", "usr/share/runlag/tiers/metrics.conf"),
    ("systemd/tiers/trace.conf", "644", "usr/share/runlag/tiers/trace.conf"),
    ("debian/lintian-overrides", "644", "usr/share/lintian/overrides/runlag"),
    ("debian/conffiles", "644", "DEBIAN/conffiles"),
    ("debian/postinst", "755", "DEBIAN/postinst"),
    ("debian/prerm", "755", "DEBIAN/prerm"),
    ("debian/postrm", "755", "DEBIAN/postrm"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/runlag"),
    ("fish", "usr/share/fish/vendor_completions.d/runlag.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_runlag"),
];

/// Gives the package's name in `out`.
pub fn pack(sh: &Shell, payload: &Payload, out: &Path) -> Result<String> {
    let root = payload.copy(sh, "debian")?;
    for (source, mode, place) in FILES {
        install(sh, mode, Path::new("deploy").join(source), &root.join(place))?;
    }
    add_documents(sh, payload, &root)?;

    let (template, architecture) = (sh.read_file("deploy/debian/control")?, payload.architecture);
    let _inside = sh.push_dir(&root);
    let usage = cmd!(sh, "du --summarize --apparent-size -k usr").read()?;
    let control = template
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture.name())
        .replace("@MAINTAINER@", &maintainer(sh))
        .replace("@SIZE@", usage.split('\t').next().context("du printed nothing")?);
    sh.write_file("DEBIAN/control", control)?;
    let files = cmd!(sh, "find usr -type f").read()?;
    let mut files = Vec::from_iter(files.lines());
    files.sort_unstable();
    sh.write_file("DEBIAN/md5sums", cmd!(sh, "md5sum {files...}").read()? + "\n")?;

    let name = format!("runlag_{VERSION}_{}.deb", architecture.name());
    cmd!(sh, "dpkg-deb --root-owner-group -Zxz --build . {out}/{name}").quiet().run()?;
    Ok(name)
}

/// From the variables that Debian's own tools read.
fn maintainer(sh: &Shell) -> String {
    let given = sh.var("DEBFULLNAME").ok().zip(sh.var("DEBEMAIL").ok());
    given.map_or(MAINTAINER.into(), |(name, address)| format!("{name} <{address}>"))
}

fn add_documents(sh: &Shell, payload: &Payload, root: &Path) -> Result<()> {
    for (shell, place) in COMPLETIONS {
        let script = payload.runlag(sh)?.args(["completions", shell]).output()?;
        sh.write_file(root.join(place), script.stdout)?;
    }
    let folder = sh.create_dir(root.join("usr/share/man/man1"))?;
    payload.runlag(sh)?.arg("manual").arg(&folder).run()?;
    cmd!(sh, "gzip --best --no-name --recursive {folder}").quiet().run()?;

    let folder = root.join("usr/share/doc/runlag");
    cmd!(sh, "cp --recursive --no-preserve=mode docs {folder}/manual").quiet().run()?;
    let date = format!("@{}", sh.var("SOURCE_DATE_EPOCH")?);
    let date = cmd!(sh, "date --utc --rfc-email --date {date}").read()?;
    let entry = format!(
        "runlag ({VERSION}) unstable; urgency=medium\n\n  * See NEWS.gz.\n\n -- {}  {date}\n",
        maintainer(sh)
    );
    write_gzipped(sh, &folder.join("changelog.gz"), &entry)?;
    write_gzipped(sh, &folder.join("NEWS.gz"), &sh.read_file("CHANGELOG.md")?)
}
