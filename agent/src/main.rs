//! The `runlag` command.

mod allowance;
mod catch;
mod commands;
mod crypto;
mod daemon;
mod draft;
mod exit;
mod hwtrace;
mod incidents;
mod interrupt;
mod live;
mod logging;
mod metrics;
mod perfetto;
mod pods;
mod sched;
mod settings;
mod similar;
mod tier;
mod top;
mod trace;
mod workload;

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
    logging::start();
    exit::report(Cli::parse().command.run())
}
