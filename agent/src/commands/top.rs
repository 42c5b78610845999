//! `runlag top`: who waits, and who causes it.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::exit::Usage;
use crate::live::Source;
use crate::live::selection::Selection;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Quit after this long, such as 30s
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    source: Source,
}

pub fn run(mut args: Args) -> Result<()> {
    ensure!(
        io::stdout().is_terminal(),
        Usage("top needs a terminal; for text, use `runlag latency --last 10s`".into())
    );
    let warning = args.source.resolve(&mut args.selection)?.into_iter().next();
    crate::top::run(args.source, args.selection, args.duration, warning)
}
