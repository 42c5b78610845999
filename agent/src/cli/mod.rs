//! The command line: one module per command, and those that several commands share.

mod agent;
mod blame;
mod catch;
mod decode;
mod doctor;
mod dump;
mod explain;
mod export;
mod incidents;
mod latency;
mod manual;
mod record;
mod tail;
mod timehist;
mod top;

mod debuginfod;
mod exit;
mod input;
mod interrupt;
mod lookup;
mod moment;
mod output;
mod output_file;
mod progress;
mod remote;
mod selection;
mod source;
mod symbol_files;
mod total_delay;
mod traced_calls;

use std::process::ExitCode;

use clap::Parser;

/// Why was my task waiting, and what was the CPU executing meanwhile?
#[derive(Parser)]
#[command(name = "runlag", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

pub fn run() -> ExitCode {
    exit::report(Cli::parse().command.run())
}

#[derive(clap::Subcommand)]
enum Command {
    /// Trace the scheduler, and serve metrics and live events
    Agent(crate::daemon::settings::Layered),
    /// Show each task's wait, delay and run time as it leaves a CPU
    Tail(tail::Args),
    /// Watch which tasks wait for a CPU, and which tasks delay them
    Top(top::Args),
    /// Add up all delay over a period, by the cgroup, task and function that caused it
    Blame(blame::Args),
    /// List the long delays and slow calls that were saved as incidents
    Incidents(incidents::Args),
    /// Show why a task waited: which tasks had the CPU, and what they were running
    Explain(explain::Args),
    /// Wait for one slow call of a function, and show where its time went
    Catch(catch::Args),
    /// Show each time slice with the wait before it, as `perf sched timehist` does
    Timehist(timehist::Args),
    /// Show each task's scheduling delays, as `perf sched latency` does, with percentiles
    Latency(latency::Args),
    /// Write scheduler events to a perf.data file: from now on, or the last seconds
    Record(record::Args),
    /// Show what the CPU executed, from recorded Intel PT or CoreSight trace
    Decode(decode::Args),
    /// Show each packet of a hardware trace
    Dump(dump::Args),
    /// Write a recording or an incident as a Perfetto timeline
    Export(export::Args),
    /// Check what this host supports, and how to fix what is missing
    Doctor(doctor::Args),
    /// Print a script that completes runlag's commands and flags in a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Timehist(args) => timehist::run(args),
            Self::Latency(args) => latency::run(args),
            Self::Record(args) => record::run(&args),
            Self::Decode(args) => decode::run(&args),
            Self::Dump(args) => dump::run(&args),
            Self::Agent(args) => agent::run(&args),
            Self::Tail(args) => tail::run(args),
            Self::Incidents(args) => incidents::run(args),
            Self::Blame(args) => blame::run(args),
            Self::Explain(args) => explain::run(args),
            Self::Export(args) => export::run(&args),
            Self::Top(args) => top::run(args),
            Self::Catch(args) => catch::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Completions { shell } => manual::print_completions(shell),
            Self::Manual { folder } => manual::write_pages(&folder),
        }
    }
}
