//! `cargo xtask test`.
//!
//! The live tests have the host to themselves. The other tests, and the build for arm64, then get the
//! CPU time that the guests leave.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use runlag_testkit::binary;
use runlag_testkit::guest::Kernel;
use runlag_testkit::tools::as_root;
use xshell::{Cmd, Shell};

use crate::build::{self, Built};
use crate::report::Report;
use crate::vm::{self, LIVE_FLAGS, Options, Scope};

pub fn run(sh: &Shell, scope: Scope) -> Result<()> {
    let built = build::for_host(sh, false, scope.release)?;
    let _under_test = sh.push_env(binary::VARIABLE, &built.runlag);
    let options = Options { scope, filter: Vec::new() };
    let mut report = Report::default();
    live_on_host(sh, &built, scope, &mut report)?;
    std::thread::scope(|threads| {
        let (background, built) = (sh.clone(), &built);
        let (sender, arm64_build) = std::sync::mpsc::channel();
        let computing = threads.spawn(move || {
            // Applies to this thread, and to what it starts.
            rustix::process::setpriority_process(None, 19)?;
            let _ = sender.send(build::for_arm64(&background, scope.release));
            others(&background, built, scope)
        });
        let (arm64, x86): (Vec<_>, Vec<_>) =
            Kernel::ALL.into_iter().partition(|kernel| kernel.is_arm64);
        for kernel in x86 {
            vm::boot(kernel, built, &options, &mut report);
        }
        let outcome = arm64_build.recv()?.map(|built| {
            for kernel in arm64 {
                vm::boot(kernel, &built, &options, &mut report);
            }
        });
        report.add_error("the arm64 build", outcome);
        report.merge(computing.join().expect("the other tests' thread panicked")?);
        anyhow::Ok(())
    })?;
    let listed = sh.cmd(&built.live).args(["--list", "--ignored"]).args(scope.skip()).read()?;
    report.require(listed.lines().filter_map(|line| line.strip_suffix(": test")));
    report.finish()
}

fn live_on_host(sh: &Shell, built: &Built, scope: Scope, report: &mut Report) -> Result<()> {
    let tests = as_root(sh, &built.live)?.args(LIVE_FLAGS).args(["--skip", "guest_only"]);
    let mut tests = Command::from(tests.args(scope.skip())).stdout(Stdio::piped()).spawn()?;
    let mut output = String::new();
    for line in BufReader::new(tests.stdout.take().context("no pipe")?).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?));
        print!("{line}");
        output += &line;
    }
    report.add("host", &output, tests.wait()?.success());
    Ok(())
}

/// Their output is printed as each ends, so that it does not mix with the live tests'.
fn others(sh: &Shell, built: &Built, scope: Scope) -> Result<Report> {
    let mut report = Report::default();
    let mut run = |name: &Path, test: Cmd| {
        let name = name.file_name().unwrap_or_default().to_string_lossy();
        let output = test.ignore_status().output()?;
        let [stderr, stdout] =
            [&output.stderr, &output.stdout].map(|it| String::from_utf8_lossy(it));
        print!("\n{name}\n{stderr}{stdout}");
        report.add(&name, &stdout, output.status.success());
        anyhow::Ok(())
    };
    for (program, package) in &built.others {
        let _inside = sh.push_dir(package);
        run(program, as_root(sh, program)?.arg("--include-ignored").args(scope.skip()))?;
    }
    run(
        Path::new("documentation"),
        crate::rust::cargo(sh).args(["test", "--quiet", "--workspace", "--doc"]),
    )?;
    Ok(report)
}
