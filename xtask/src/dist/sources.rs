//! The source that the LGPL asks for beside a binary that contains glibc: the library's, and ours.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use runlag_testkit::guest::debian::Archive;
use xshell::{Shell, cmd};

use super::{Payload, VERSION, cargo, tar};
use crate::build::Architecture;

/// The Debian package that has the C library for static linking.
pub fn glibc_package(architecture: Architecture) -> &'static str {
    match architecture {
        Architecture::Amd64 => "libc6-dev",
        Architecture::Arm64 => "libc6-dev-arm64-cross",
    }
}

/// The version of Debian's source package that it was built from.
pub fn glibc_version(sh: &Shell, architecture: Architecture) -> Result<String> {
    let (package, format) =
        (glibc_package(architecture), "${source:Package} (= ${source:Version}), ${Built-Using}");
    let sources = cmd!(sh, "dpkg-query --show --showformat {format} {package}").quiet().read()?;
    let version =
        sources.split(", ").find_map(|it| it.strip_prefix("glibc (= ")?.strip_suffix(')'));
    Ok(version.with_context(|| format!("{package} does not name its glibc: {sources}"))?.into())
}

/// Gives the files' names in `out`.
pub fn pack(sh: &Shell, payloads: &[Payload], work: &Path, out: &Path) -> Result<Vec<String>> {
    let (archive, folder) = (Archive::of_sources(sh)?, sh.create_dir(work.join("sources"))?);
    for version in BTreeSet::from_iter(payloads.iter().map(|payload| &payload.glibc)) {
        archive.download_source(&format!("glibc={version}"), &folder).with_context(|| {
            format!("Debian no longer has the source of glibc {version}; upgrade it on this host")
        })?;
    }
    pack_own(sh, &work.join("source"), &folder.join(format!("runlag-{VERSION}-source.tar")))?;
    let mut names = Vec::new();
    for file in sh.read_dir(&folder)? {
        sh.copy_file(&file, out)?;
        names.push(file.file_name().unwrap_or_default().to_string_lossy().into());
    }
    Ok(names)
}

/// The files that git tracks, and the libraries, so that it builds without a network.
fn pack_own(sh: &Shell, work: &Path, archive: &Path) -> Result<()> {
    let tree = sh.create_dir(work.join(format!("runlag-{VERSION}")))?;
    let files = cmd!(sh, "git ls-files -z").quiet().read()?;
    let files = files.split_terminator('\0');
    cmd!(sh, "cp --no-dereference --parents {files...} {tree}").quiet().run()?;
    let _inside = sh.push_dir(&tree);
    let settings = cargo(sh).args(["vendor", "--locked"]).ignore_stderr().read()?;
    sh.write_file(".cargo/config.toml", sh.read_file(".cargo/config.toml")? + "\n" + &settings)?;
    tar(sh, work, archive)?;
    Ok(cmd!(sh, "gzip --no-name {archive}").quiet().run()?)
}
