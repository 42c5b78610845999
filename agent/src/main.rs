//! The `runlag` command.

mod cli;
mod daemon;
mod formats;
mod services;
mod support;

fn main() -> std::process::ExitCode {
    support::logging::start();
    cli::run()
}
