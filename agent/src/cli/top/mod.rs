//! `runlag top`: who waits, and who causes it.

mod aggregator;
mod app;
mod draw;
mod heat;
mod message;
mod occupancy;
mod source;
mod table;
mod terminal;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, ensure};
use runlag_api::Selection;

use super::exit::Usage;
use super::selection::SelectionArgs;
use super::source::Source;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Quit after this long, such as 30s
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    source: Source,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(
        io::stdout().is_terminal(),
        Usage("top needs a terminal; for text, use `runlag latency --last 10s`".into())
    );
    let mut selection = Selection::from(args.selection);
    let warning = args.source.resolve(&mut selection)?.into_iter().next();
    terminal::run(args.source, selection, args.duration, warning)
}
