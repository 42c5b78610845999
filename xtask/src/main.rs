//! Builds, runs and tests runlag, installing what each task needs.

mod ebpf;
mod rust;

use anyhow::Result;
use clap::Parser;
use runlag_testkit::{paths, tools};
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the tests need, and run them all
    Test {
        /// Run the slow cases too
        #[arg(long)]
        full: bool,
    },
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
}

fn main() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(paths::workspace());
    match Task::parse() {
        Task::Test { full } => {
            tools::perf()?;
            let skip: &[&str] = if full { &[] } else { &["--skip", "slow_"] };
            Ok(cmd!(sh, "cargo test --workspace -- --include-ignored {skip...}").run()?)
        }
        Task::Ebpf { check: true } => ebpf::check(&sh),
        Task::Ebpf { check: false } => ebpf::update(&sh),
        Task::Bench { filter } => {
            cmd!(sh, "cargo build --release -p runlag -p runlag-bench").run()?;
            Ok(cmd!(sh, "cargo run --release -q -p runlag-bench -- {filter...}").run()?)
        }
    }
}
