//! `runlag incidents`: the long delays that were kept.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use runlag_api::query::{NewIncident, Query, Wanted};
use runlag_api::{IncidentFilter, client};
use runlag_incident::{Incident, LISTING_HEADER, ShortDuration};

use super::interrupt::Interrupt;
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
    /// After the list, print each new incident as the agent makes it
    #[arg(short, long, conflicts_with_all = ["until", "state_dir", "url"])]
    follow: bool,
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
    let query = Query { filter, ..query };
    let mut printer = Printer { is_json: args.json, needs_header: !args.json };
    if !args.follow {
        return list(&args.lookup, query, &mut printer).map(drop);
    }
    // Before the list, so that no incident falls between the two.
    let coming = client::follow(args.lookup.running_agent("--follow")?, query.clone())?;
    let listed = list(&args.lookup, query, &mut printer)?;
    let interrupt = Interrupt::catch(Duration::from_secs(2))?;
    for reply in coming.take_while(|_| !interrupt.has_come()) {
        let NewIncident { incident, missed } = reply?;
        if missed > 0 {
            log::warn!("the output was blocked, so {missed} incidents are left out");
        }
        if let Some(incident) = incident.filter(|new| !listed.iter().any(|it| covers(it, new))) {
            printer.print(&[incident])?;
        }
    }
    Ok(())
}

/// Whether `listed` is the same incident as `new`, and no earlier version of it.
fn covers(listed: &Incident, new: &Incident) -> bool {
    let version = |it: &Incident| (it.delay().is_none_or(|delay| !delay.is_ongoing), it.time_ns);
    listed.id == new.id && version(listed) >= version(new)
}

struct Printer {
    is_json: bool,
    needs_header: bool,
}

impl Printer {
    fn print(&mut self, incidents: &[Incident]) -> Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        for incident in incidents {
            if std::mem::take(&mut self.needs_header) {
                writeln!(out, "{LISTING_HEADER}")?;
            }
            let line =
                if self.is_json { serde_json::to_string(incident)? } else { incident.listing() };
            writeln!(out, "{line}")?;
        }
        Ok(out.flush()?)
    }
}

/// Prints the incidents that are kept, and gives them.
fn list(lookup: &Lookup, query: Query, printer: &mut Printer) -> Result<Vec<Incident>> {
    let Found { incidents, filtered_out, coverage, unmatched, threshold_ns } =
        lookup.find(query)?;
    printer.print(&incidents)?;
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
    Ok(incidents)
}
