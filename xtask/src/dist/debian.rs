//! The Debian package.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{DOCUMENTS, Payload, VERSION, install, maintainer, service, write_gzipped};

const AUTHORS: &str = "The runlag authors";

/// Each file of deploy/debian, with its mode and its place.
const FILES: [(&str, &str, &str); 5] = [
    ("lintian-overrides", "644", "usr/share/lintian/overrides/runlag"),
    ("conffiles", "644", "DEBIAN/conffiles"),
    ("postinst", "755", "DEBIAN/postinst"),
    ("prerm", "755", "DEBIAN/prerm"),
    ("postrm", "755", "DEBIAN/postrm"),
];

/// Gives the package's name in `out`.
pub fn pack(sh: &Shell, payload: &Payload, out: &Path) -> Result<String> {
    let root = payload.copy(sh, "debian")?;
    for (source, mode, place) in FILES {
        install(sh, mode, Path::new("deploy/debian").join(source), &root.join(place))?;
    }
    service::add(sh, payload, &root, "vendor-completions")?;
    // The project has no address. A changelog needs the brackets even so.
    let maintainer = maintainer(sh);
    add_changelog(sh, &root, maintainer.as_deref().unwrap_or(&format!("{AUTHORS} <>")))?;

    let (template, architecture) = (sh.read_file("deploy/debian/control")?, payload.architecture);
    let _inside = sh.push_dir(&root);
    let usage = cmd!(sh, "du --summarize --apparent-size -k usr").read()?;
    let control = template
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture.name())
        .replace("@MAINTAINER@", maintainer.as_deref().unwrap_or(AUTHORS))
        .replace("@GLIBC@", &payload.glibc)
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

fn add_changelog(sh: &Shell, root: &Path, maintainer: &str) -> Result<()> {
    let date = format!("@{}", sh.var("SOURCE_DATE_EPOCH")?);
    let date = cmd!(sh, "date --utc --rfc-email --date {date}").read()?;
    let entry = format!(
        "runlag ({VERSION}) unstable; urgency=medium\n\n  * See NEWS.gz.\n\n -- {maintainer}  {date}\n"
    );
    write_gzipped(sh, &root.join(DOCUMENTS).join("changelog.gz"), &entry)
}
