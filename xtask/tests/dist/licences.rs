//! The licences that travel with the binary, and the source that they ask for.

use anyhow::{Context, Result};
use xshell::cmd;

use crate::rpm::rpm_package;
use crate::{VERSION, XTASK, dist, package, runlag, scratch};

#[test]
#[ignore = "needs Debian's tools: cargo xtask test"]
fn every_form_carries_the_whole_lgpl() -> Result<()> {
    let ((sh, _folder), deb, rpm) = (scratch()?, package(), rpm_package());
    cmd!(sh, "dpkg-deb --extract {deb} .").run()?;
    let archive = cmd!(sh, "rpm2archive --nocompression -").stdin(sh.read_binary_file(rpm)?);
    cmd!(sh, "tar -x ./usr/share/licenses").stdin(archive.output()?.stdout).run()?;
    let lgpl = sh.read_file("/usr/share/common-licenses/LGPL-2.1")?;
    let beside = sh.read_file(dist().join(format!("runlag-{VERSION}-linux-amd64.LICENSES.txt")))?;
    assert!(beside.contains(&lgpl) && beside.contains("\nserde v"));
    for folder in ["usr/share/doc/runlag", "usr/share/licenses/runlag"] {
        assert!(sh.read_file(format!("{folder}/LICENSE-glibc"))?.contains(&lgpl));
        assert!(beside.contains(&sh.read_file(format!("{folder}/copyright"))?));
    }
    Ok(())
}

#[test]
#[ignore = "needs Debian's tools: cargo xtask test --full"]
fn slow_the_source_that_the_notice_names_is_there_and_complete() -> Result<()> {
    let ((sh, folder), runlag) = (scratch()?, runlag());
    let out = folder.path();
    let dist = cmd!(sh, "{XTASK} dist --binary {runlag} --out {out}");
    dist.env("DPKG_DEB_COMPRESSOR_LEVEL", "0").run()?;
    let sums = cmd!(sh, "sha256sum --check --strict SHA256SUMS").read()?;
    let notice = sh.read_file(format!("runlag-{VERSION}-linux-amd64.LICENSES.txt"))?;
    let named = |end| notice.split_whitespace().find(|word| word.ends_with(end)).context(end);
    let (glibc, own) = (named(".dsc")?, named("-source.tar.gz")?);
    assert!(sums.contains(glibc) && sums.contains(own), "{sums}");

    cmd!(sh, "dpkg-source --extract {glibc} glibc").ignore_stdout().run()?;
    assert!(sh.path_exists("glibc/malloc/malloc.c"));
    cmd!(sh, "tar -xf {own}").run()?;
    sh.change_dir(format!("runlag-{VERSION}"));
    assert!(sh.path_exists("docs/licences.md"));
    let cargo = std::path::Path::new(env!("CARGO"));
    let tree = cmd!(sh, "{cargo} tree --frozen").env("RUSTC", cargo.with_file_name("rustc"));
    assert!(tree.env("CARGO_HOME", out.join("no-registry")).read()?.contains("serde v"));
    Ok(())
}
