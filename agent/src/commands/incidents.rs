//! `runlag incidents`: the long delays that were kept.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Result;

use crate::incidents::lookup::Lookup;
use crate::incidents::narrate::LISTING_HEADER;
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
    let stories = args.lookup.find(Wanted::Incidents, args.since, args.selection)?;
    let mut out = BufWriter::new(io::stdout().lock());
    if stories.is_empty() {
        log::info!("no incidents; `runlag explain` also knows of shorter delays");
    } else if !args.json {
        writeln!(out, "{LISTING_HEADER}")?;
    }
    for story in &stories {
        writeln!(
            out,
            "{}",
            if args.json { serde_json::to_string(story)? } else { story.listing() }
        )?;
    }
    Ok(out.flush()?)
}
