//! `cargo xtask test`.
//!
//! Live tests mostly wait, and the rest mostly compute. So the two run side by side, and the
//! computing yields.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use runlag_testkit::binary;
use runlag_testkit::guest::Kernel;
use runlag_testkit::tools::as_root;
use xshell::{Cmd, Shell, cmd};

use crate::build::{self, Built};
use crate::vm::{self, LIVE, Options, Scope};

pub fn run(sh: &Shell, scope: Scope) -> Result<()> {
    let built = build::for_host(sh, false, scope.release)?;
    let _under_test = sh.push_env(binary::VARIABLE, &built.runlag);
    let skip: &[&str] = if scope.full { &[] } else { &["--skip", "slow_"] };
    let options = Options { scope, filter: Vec::new() };
    let (arm64, x86): (Vec<_>, Vec<_>) =
        Kernel::ALL.into_iter().partition(|kernel| kernel.is_arm64);
    let outcomes = std::thread::scope(|threads| {
        let (background, built) = (sh.clone(), &built);
        let computing = threads.spawn(move || {
            // Applies to this thread, and to what it starts.
            rustix::process::setpriority_process(None, 19)?;
            anyhow::Ok((
                build::for_arm64(&background, scope.release),
                others(&background, built, skip),
            ))
        });
        let script = format!("{LIVE}\nlive \"$@\"");
        let live = as_root(sh, "sh").and_then(|shell| {
            let shell = shell.args(["-c", &script, "sh"]).arg(&built.live);
            Ok(shell.args(["--skip", "guest_only"]).args(skip).secret().run()?)
        });
        let mut outcomes = vec![live];
        outcomes.extend(x86.into_iter().map(|kernel| vm::boot(kernel, built, &options)));
        let (for_arm64, others) = computing.join().expect("the other tests' thread panicked")?;
        outcomes.push(others);
        let boot_all =
            |built: Built| arm64.iter().try_for_each(|&it| vm::boot(it, &built, &options));
        outcomes.push(for_arm64.and_then(boot_all));
        anyhow::Ok(outcomes)
    });
    crate::verdict(outcomes?)
}

/// Their output is printed as each ends, lest it mingle with the live tests'.
fn others(sh: &Shell, built: &Built, skip: &[&str]) -> Result<()> {
    let mut failed = Vec::new();
    let mut run = |name: &Path, test: Cmd| {
        let output = test.ignore_status().output()?;
        let title = format!("\n{}\n", name.display());
        io::stdout().write_all(&[title.as_bytes(), &output.stderr, &output.stdout].concat())?;
        failed.extend((!output.status.success()).then(|| name.display().to_string()));
        anyhow::Ok(())
    };
    for (program, package) in &built.others {
        let _inside = sh.push_dir(package);
        run(program, as_root(sh, program)?.arg("--include-ignored").args(skip))?;
    }
    run(Path::new("documentation"), cmd!(sh, "cargo test --quiet --workspace --doc"))?;
    ensure!(failed.is_empty(), "tests failed in {}", failed.join(", "));
    Ok(())
}
