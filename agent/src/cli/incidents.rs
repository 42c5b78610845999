//! `runlag incidents`: the long delays that were kept.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use runlag_api::query::Wanted;
use runlag_incident::{LISTING_HEADER, ShortDuration};

use super::lookup::{Found, Lookup};
use super::moment::PeriodArgs;
use super::selection::SelectionArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    period: PeriodArgs,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    lookup: Lookup,
    /// Print a JSON object per incident
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let Found { incidents, coverage, unmatched, threshold_ns } =
        args.lookup.find(Wanted::Incidents, args.period.resolve(None)?, args.selection.into())?;
    let mut out = BufWriter::new(io::stdout().lock());
    if !incidents.is_empty() && !args.json {
        writeln!(out, "{LISTING_HEADER}")?;
    }
    for incident in &incidents {
        let line = if args.json { serde_json::to_string(incident)? } else { incident.listing() };
        writeln!(out, "{line}")?;
    }
    out.flush()?;
    unmatched.iter().for_each(|message| log::warn!("{message}"));
    if incidents.is_empty() && unmatched.is_empty() {
        let threshold =
            threshold_ns.map(|it| format!(" (delays of {} or more)", ShortDuration(it)));
        log::info!(
            "no incidents{} are kept for this selection; `runlag explain` also knows of shorter delays",
            threshold.unwrap_or_default()
        );
    }
    coverage.iter().for_each(|note| log::info!("note: {note}"));
    Ok(())
}
