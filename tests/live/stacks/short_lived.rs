//! Processes that are gone before the agent looks.

use std::fs;
use std::process::Command;

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::tools;
use runlag_testkit::workload::{named, spin_on};

use super::{Stacks, has_calls, is_whole};
use crate::scene::{alone, start, stdout};

const SOURCE: &str = "
#include <time.h>
__attribute__((noinline)) long WORK(void) {
    while (clock() < 10000) for (volatile int round = 0; round < 100000; round++) {}
    return 0;
}
int main(void) { return WORK() != 0; }
";

/// The two programs have their functions at the same addresses. The second is run in a root folder of
/// its own, at the first one's path, and has no `.eh_frame_hdr`.
#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_processes_that_live_10_ms_have_their_own_functions() -> Result<()> {
    tools::apt_install(&["gcc", "libc6-dev"])?;
    let (_alone, folder, home) = (alone(), tempfile::tempdir()?, Cgroup::scratch()?);
    let (root, program) = (folder.path().join("root"), folder.path().join("brief"));
    let inside = root.join(program.strip_prefix("/")?);
    fs::create_dir_all(inside.parent().unwrap())?;
    fs::copy("/bin/sh", root.join("sh"))?;
    tools::copy_libraries(&xshell::Shell::new()?, "/bin/sh".as_ref(), &root)?;
    fs::write(folder.path().join("brief.c"), SOURCE)?;
    for (flags, path) in [("-DWORK=outside", &program), ("-DWORK=inside -static", &inside)] {
        let mut cc = Command::new("cc");
        stdout(
            cc.current_dir(&folder).args(["-O2", "brief.c", "-o"]).arg(path).args(flags.split(' ')),
        )?;
    }
    let agent = start(&["--sample-rate", "199"])?;
    let _victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    let mut shells = Vec::new();
    for root in ["/".as_ref(), root.as_path()] {
        let script = format!(
            "for a in 1 2 3 4 5; do for b in 1 2 3 4 5 6; do {}; done; done; echo; read end",
            program.display()
        );
        let mut shell = Command::new("taskset");
        shell.args(["-c", "1", "chroot"]).arg(root).arg(if shells.is_empty() {
            "sh"
        } else {
            "/sh"
        });
        shell
            .args(["-c", &script])
            .stdin(std::process::Stdio::piped())
            .stdout(std::process::Stdio::piped());
        let mut shell = runlag_testkit::agent::Running(shell.spawn()?);
        std::io::Read::read_exact(shell.0.stdout.as_mut().unwrap(), &mut [0])?;
        shells.push(shell);
    }
    let stacks = Stacks::read(&agent, &home.path, |comm| comm == "brief")?;
    let shares = ["outside", "inside"]
        .map(|name| stacks.share(|it| is_whole(it) && has_calls(it, &["main", name])));
    assert!(
        shares[0] > 0.25 && shares[1] > 0.25 && shares[0] + shares[1] > 0.8,
        "{shares:?} {stacks:#?}"
    );
    Ok(())
}
