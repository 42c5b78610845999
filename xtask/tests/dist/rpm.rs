//! The rpm, as `rpm` sees it and installs it in a root of its own.

use std::path::{Path, PathBuf};

use anyhow::Result;
use runlag_testkit::tools;
use xshell::cmd;

use crate::{VERSION, dist, package, scratch};

pub fn rpm_package() -> PathBuf {
    dist().join(format!("runlag-{VERSION}-1.x86_64.rpm"))
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_rpm_verifies_and_installs_in_an_empty_root() -> Result<()> {
    let ((sh, folder), package) = (scratch()?, rpm_package());
    let rpm = || sh.cmd("rpm").arg("--root").arg(folder.path()).arg("--dbpath=/var/lib/rpm");
    assert!(rpm().arg("--checksig").arg(&package).read()?.ends_with("digests OK"));
    rpm().arg("--install").arg(&package).run()?;
    assert_eq!(rpm().args(["--verify", "runlag"]).read()?, "");
    assert_eq!(cmd!(sh, "usr/bin/runlag --version").read()?, format!("runlag {VERSION}"));

    sh.write_file("usr/lib/sysusers.d/runlag.conf", "changed")?;
    assert!(rpm().args(["--verify", "runlag"]).ignore_stdout().run().is_err());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_rpm_makes_the_user_and_keeps_the_settings_and_the_choice_to_disable() -> Result<()> {
    tools::apt_install(&["systemd"])?;
    let ((sh, folder), package) = (scratch()?, rpm_package());
    for (program, place) in
        [("sh", "bin"), ("systemctl", "usr/bin"), ("systemd-sysusers", "usr/bin")]
    {
        let program = Path::new("/bin").join(program);
        sh.copy_file(&program, sh.create_dir(place)?)?;
        tools::copy_libraries(&sh, &program, folder.path())?;
    }
    // systemd's tools need /proc, which the namespace takes away again.
    let with_proc = "mkdir -p proc && mount -t proc none proc && exec \"$@\"";
    let root = folder.path();
    let rpm = || cmd!(sh, "unshare --mount sh -c {with_proc} sh rpm --root {root} --dbpath=/db");
    let link = root.join("etc/systemd/system/multi-user.target.wants/runlag.service");

    rpm().arg("--install").arg(&package).run()?;
    assert!(sh.read_file("etc/passwd")?.starts_with("runlag:") && link.is_symlink());
    rpm().args(["--erase", "runlag"]).run()?;
    assert!(!link.is_symlink() && !sh.path_exists("usr/bin/runlag"));

    rpm().arg("--install").arg(&package).run()?;
    std::fs::remove_file(&link)?;
    sh.write_file("etc/runlag/runlag.toml", "max-series = 900")?;
    rpm().arg("--reinstall").arg(&package).run()?;
    assert_eq!(sh.read_file("etc/runlag/runlag.toml")?, "max-series = 900");
    assert!(!link.is_symlink());
    Ok(())
}

#[test]
#[ignore = "needs Debian's tools: cargo xtask test"]
fn neither_packages_metadata_has_a_placeholder_an_address_or_a_site() -> Result<()> {
    let ((sh, folder), deb, rpm) = (scratch()?, package(), rpm_package());
    let database = folder.path();
    cmd!(sh, "dpkg-deb --raw-extract {deb} root").run()?;
    for text in [
        sh.read_file("root/DEBIAN/control")?,
        sh.read_file("root/usr/share/doc/runlag/copyright")?,
        cmd!(sh, "zcat root/usr/share/doc/runlag/changelog.gz").read()?,
        cmd!(sh, "rpm --dbpath={database} --query --info --provides --package {rpm}").read()?,
    ] {
        assert!(text.contains(VERSION), "{text}");
        for unwanted in ["@", "%{", "://", "example", "Unspecified"] {
            assert!(!text.contains(unwanted), "{unwanted} in {text}");
        }
    }
    Ok(())
}
