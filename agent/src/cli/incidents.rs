//! `runlag incidents`: the long delays that were kept.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use runlag_api::query::Wanted;
use runlag_capture::Cause;
use runlag_host::cgroup::is_within;
use runlag_incident::{Incident, LISTING_HEADER, SLOW_CALL, ShortDuration, TaskInfo};
use runlag_sched::Name;
use runlag_text::{fits, unescape};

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
    #[arg(long, value_delimiter = ',', value_parser = cause_names())]
    cause: Vec<String>,
    /// Only incidents whose main blocker is in this cgroup or pod, or has this name; may be a
    /// pattern, and may be repeated
    #[arg(long, value_name = "CGROUP|POD|NAME")]
    blocker: Vec<OsString>,
}

fn cause_names() -> PossibleValuesParser {
    PossibleValuesParser::new(Cause::ALL.map(Cause::name).into_iter().chain([SLOW_CALL]))
}

impl Filter {
    fn picks(&self, incident: &Incident) -> bool {
        let has_cause = |name: &String| incident.cause_name() == Some(name);
        let has_blocker = |typed: &OsString| {
            incident.main_blocker().is_some_and(|it| is_meant(&it.task, typed.as_bytes()))
        };
        (self.cause.is_empty() || self.cause.iter().any(has_cause))
            && (self.blocker.is_empty() || self.blocker.iter().any(has_blocker))
    }
}

fn is_meant(task: &TaskInfo, typed: &[u8]) -> bool {
    let [cgroup, pod, comm] =
        [&task.cgroup, &task.pod, &task.comm].map(|it| it.as_deref().map(unescape));
    cgroup.is_some_and(|path| is_within(&path, typed))
        || pod.is_some_and(|pod| fits(&pod, typed))
        || comm.is_some_and(|comm| Name::new(&comm).matches(typed))
}

pub fn run(args: Args) -> Result<()> {
    let Found { mut incidents, coverage, unmatched, threshold_ns } =
        args.lookup.find(Wanted::Incidents, args.period.resolve(None)?, args.selection.into())?;
    let selected = incidents.len();
    incidents.retain(|incident| args.filter.picks(incident));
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
    if incidents.is_empty() && selected > 0 {
        log::info!(
            "no incident matched --cause or --blocker; without them the list has {selected}"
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
