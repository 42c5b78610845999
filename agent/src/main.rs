//! The `runlag` command.

mod cli;
mod daemon;
mod formats;
mod services;
mod support;

fn main() -> std::process::ExitCode {
    support::logging::start();
    let status = cli::run();
    support::logging::flush();
    status
}
