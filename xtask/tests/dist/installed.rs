//! The package's life on Debian, under systemd.

use anyhow::Result;
use runlag_testkit::guest::{Guest, Kernel};
use xshell::cmd;

use crate::{VERSION, package, scratch};

const STEPS: &str = concat!(include_str!("checks.sh"), include_str!("installed.sh"));

#[test]
#[ignore = "needs a guest: cargo xtask test --full"]
fn slow_the_package_is_installed_used_upgraded_and_purged() -> Result<()> {
    let ((sh, folder), package) = (scratch()?, package());
    cmd!(sh, "dpkg-deb --raw-extract {package} next").run()?;
    cmd!(sh, "sed -i 's/^Version: .*/&+1/' next/DEBIAN/control").run()?;
    cmd!(sh, "dpkg-deb -Znone --build next next.deb").run()?;
    let guest = Guest::new(Kernel::V6_12).with_systemd(&[])?.with_replay_pmu()?;
    let guest = guest.program(package).program(folder.path().join("next.deb"));
    let script = format!(
        "{STEPS}
         install_package /opt/bin/runlag_{VERSION}_amd64.deb
         use_it; report_it; restart_it; change_tiers; upgrade_it; remove_it"
    );
    println!("{}", guest.run(&script)?.console);
    Ok(())
}

#[test]
#[ignore = "needs a guest: cargo xtask test --full"]
fn slow_the_unit_works_on_the_oldest_kernel() -> Result<()> {
    let guest = Guest::new(Kernel::V5_10).with_systemd(&[])?.program(package());
    let script = format!("{STEPS}\ninstall_package /opt/bin/runlag_{VERSION}_amd64.deb; use_it");
    println!("{}", guest.run(&script)?.console);
    Ok(())
}
