//! `runlag incidents`: the long delays that were kept.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use runlag_api::IncidentFilter;
use runlag_api::query::{Query, Wanted};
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
    filter: Filter,
    #[command(flatten)]
    lookup: Lookup,
    /// Print a JSON object per incident
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Filter {
    /// Only incidents with one of these main causes
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(IncidentFilter::cause_names()))]
    cause: Vec<String>,
    /// Only incidents whose main blocker is in this cgroup or pod, or has this name; may be a
    /// pattern, and may be repeated
    #[arg(long, value_name = "CGROUP|POD|NAME")]
    blocker: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let filter = IncidentFilter { causes: args.filter.cause, blockers: args.filter.blocker };
    let query = Query::new(Wanted::Incidents, args.period.resolve(None)?, args.selection.into());
    let Found { incidents, filtered_out, coverage, unmatched, threshold_ns } =
        args.lookup.find(Query { filter, ..query })?;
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
    if incidents.is_empty() && filtered_out > 0 {
        log::info!(
            "no incident matched --cause or --blocker; without them the list has {filtered_out}"
        );
    } else if incidents.is_empty() && unmatched.is_empty() {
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
