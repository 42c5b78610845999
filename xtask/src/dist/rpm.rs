//! The rpm package.

use std::fs;
use std::path::Path;

use anyhow::Result;
use runlag_testkit::tools;
use xshell::{Shell, cmd};

use super::{DOCUMENTS, Payload, VERSION, maintainer, service};

/// Gives the package's name in `out`.
pub fn pack(sh: &Shell, payload: &Payload, out: &Path) -> Result<String> {
    tools::apt_install(&["rpm"])?;
    let root = payload.copy(sh, "rpm")?;
    // There they are installed even with `--excludedocs`.
    fs::rename(root.join(DOCUMENTS), sh.create_dir(root.join("usr/share/licenses/runlag"))?)?;
    service::add(sh, payload, &root, "site-functions")?;

    let (top, machine) = (root.with_extension("rpmbuild"), payload.architecture.machine());
    let mut macros = vec![
        format!("_topdir {}", top.display()),
        format!("_dbpath {}/database", top.display()),
        format!("runlag_root {}", root.display()),
        format!("runlag_version {VERSION}"),
        format!("runlag_glibc {}", payload.glibc.split('-').next().unwrap_or_default()),
        format!("runlag_library_licences {}", payload.notices.library_licences),
    ];
    if let Some(maintainer) = maintainer(sh) {
        macros.push(format!("packager {maintainer}"));
    }
    let macros = macros.iter().flat_map(|definition| ["--define", definition]);
    cmd!(sh, "rpmbuild --quiet -bb --target {machine}-linux {macros...} deploy/rpm/runlag.spec")
        .quiet()
        .run()?;
    let name = format!("runlag-{VERSION}-1.{machine}.rpm");
    sh.copy_file(top.join("RPMS").join(machine).join(&name), out)?;
    Ok(name)
}
