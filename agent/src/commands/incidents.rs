//! `runlag incidents`: the long delays that were kept.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Result;

use crate::incidents::lookup::{Found, Lookup};
use crate::incidents::narrate::{LISTING_HEADER, Short};
use crate::incidents::query::Wanted;
use crate::live::selection::Selection;

#[derive(clap::Args)]
pub struct Args {
    /// Only those of the time just past, such as 30m
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    lookup: Lookup,
    /// Print a JSON object per incident
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let Found { stories, coverage, unmatched, threshold_ns } =
        args.lookup.find(Wanted::Incidents, args.since, args.selection)?;
    let mut out = BufWriter::new(io::stdout().lock());
    if !stories.is_empty() && !args.json {
        writeln!(out, "{LISTING_HEADER}")?;
    }
    for story in &stories {
        let line = if args.json { serde_json::to_string(story)? } else { story.listing() };
        writeln!(out, "{line}")?;
    }
    out.flush()?;
    unmatched.iter().for_each(|message| log::warn!("{message}"));
    if stories.is_empty() && unmatched.is_empty() {
        let threshold = threshold_ns.map(|it| format!(" (delays of {} or more)", Short(it)));
        log::info!(
            "no incidents{} are kept for this selection; `runlag explain` also knows of shorter delays",
            threshold.unwrap_or_default()
        );
    }
    coverage.iter().for_each(|note| log::info!("note: {note}"));
    Ok(())
}
