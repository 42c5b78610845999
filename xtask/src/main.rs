//! Builds, runs and tests runlag, installing what each task needs.

mod build;
mod dist;
mod ebpf;
mod report;
mod rust;
mod soak;
mod test;
mod vm;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;
use runlag_testkit::{paths, tools};
use xshell::{Cmd, Shell};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the agent, and start it as root
    Run {
        /// Flags for `runlag agent`
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<OsString>,
    },
    /// Install what the tests need, and run them all, here and in guests
    Test(vm::Scope),
    /// Run the live tests in guests
    Vm(vm::Options),
    /// Build the static binaries, the Debian packages and the container image
    Dist(dist::Options),
    /// Rebuild the committed eBPF object
    Ebpf {
        /// Change nothing: lint the source, and compare what it builds with the object
        #[arg(long)]
        check: bool,
    },
    /// Measure runlag beside its peers
    Bench {
        /// Only the suites whose name contains this
        filter: Option<String>,
    },
    /// Put the release binary under every load at once, and check that nothing grows
    Soak {
        #[arg(default_value = "30m")]
        duration: String,
    },
}

/// Prints no backtrace, so that the names of failed tests come last.
fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(paths::workspace());
    match Task::parse() {
        Task::Run { flags } => {
            let mut agent = Command::from(cargo_as_root(&sh, "run --release --package runlag")?);
            // Replaces this process, so that signals reach the agent.
            Err(agent.args(["--", "agent"]).args(flags).current_dir(".").exec().into())
        }
        Task::Test(scope) => test::run(&sh, scope),
        Task::Vm(options) => vm::run(&sh, &options),
        Task::Dist(options) => dist::run(&sh, &options),
        Task::Ebpf { check: true } => ebpf::check(&sh),
        Task::Ebpf { check: false } => ebpf::update(&sh),
        Task::Soak { duration } => soak::run(&sh, &duration),
        Task::Bench { filter } => {
            rust::cargo(&sh).args(["build", "--release", "--package", "runlag"]).run()?;
            Ok(cargo_as_root(&sh, "run --release --package runlag-bench")?
                .arg("--")
                .args(filter)
                .run()?)
        }
    }
}

/// A cargo command that builds as the user, and runs what it built as root.
fn cargo_as_root<'a>(sh: &'a Shell, action: &str) -> Result<Cmd<'a>> {
    let cargo = rust::cargo(sh).args(action.split(' '));
    let runner = "target.'cfg(unix)'.runner = 'sudo --preserve-env'";
    Ok(if tools::is_root()? { cargo } else { cargo.args(["--config", runner]) })
}
