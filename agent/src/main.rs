//! The `runlag` command.

mod commands;
mod exit;
mod sched;

use std::process::ExitCode;

use clap::Parser;

/// Why was my task waiting, and what was the CPU executing meanwhile?
#[derive(Parser)]
#[command(name = "runlag", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    exit::report(Cli::parse().command.run())
}
