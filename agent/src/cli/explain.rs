//! `runlag explain`: who waited, for whom, running what.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use runlag_api::query::{DEFAULT_WORST_PERIOD, Query, Wanted};
use runlag_api::{Selection, Unmatched};
use runlag_incident::{DelayDetails, Incident, TaskInfo, attribution};
use runlag_sched::timeline::Timeline;
use runlag_schedfile::Options;

use super::exit::Usage;
use super::input::file::FileInput;
use super::lookup::{Found, Lookup, report_unmatched};
use super::moment::{PeriodArgs, default_is};
use super::selection::SelectionArgs;
use super::symbol_files::SymbolArgs;
use super::total_delay;
use crate::formats::incident::{Explanation, no_incident};

#[derive(clap::Args)]
#[command(mut_arg("since", default_is("1h")))]
pub struct Args {
    /// An incident, as `runlag incidents` lists it [default: the selected tasks' worst delay]
    #[arg(conflicts_with_all = ["PeriodArgs", "input", "SelectionArgs"])]
    id: Option<u64>,
    #[command(flatten)]
    period: PeriodArgs,
    /// Look in a recording by `runlag record` or `perf sched record`; - is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["PeriodArgs", "state_dir", "socket", "url"])]
    input: Option<PathBuf>,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    lookup: Lookup,
    #[command(flatten)]
    symbols: SymbolArgs,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let selection = Selection::from(args.selection);
    if let Some(path) = &args.input {
        let mut unmatched = Unmatched::new(&selection);
        let (worst, ending) = worst_in(path, &selection, &mut unmatched)?;
        if let Some(worst) = &worst {
            print(worst, &[], args.json)?;
        }
        ending?;
        report_unmatched(&unmatched.messages("in the recording"), worst.is_some())?;
        return worst.map(drop).context("the recording holds no delay of the selected tasks");
    }
    let period = args.period.resolve(Some(DEFAULT_WORST_PERIOD))?;
    let wanted = args.id.map_or(Wanted::Worst, Wanted::Incident);
    let Found { mut incidents, coverage, unmatched, .. } =
        args.lookup.find(Query::new(wanted, period, selection.clone()))?;
    if let Some(incident) = incidents.first_mut() {
        incident.name_functions(&args.symbols.names(incident.unnamed_functions())?);
        report_unmatched(&unmatched, true)?;
        print(incident, &coverage, args.json)?;
        if wanted == Wanted::Worst
            && !args.json
            && let Some(note) = total_delay::note(&args.lookup, incident, selection, period)
        {
            writeln!(io::stdout(), "\n{note}")?;
        }
        return Ok(());
    }
    coverage.iter().for_each(|note| log::info!("note: {note}"));
    report_unmatched(&unmatched, false)?;
    match args.id {
        Some(id) => bail!(no_incident(id)),
        None => bail!("the selected tasks have no known delay {period}; try an earlier --since"),
    }
}

fn print(incident: &Incident, coverage: &[String], is_json: bool) -> Result<()> {
    let (explanation, mut out) = (Explanation { incident, coverage }, io::stdout().lock());
    if is_json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&explanation)?)?);
    }
    Ok(write!(out, "{explanation}")?)
}

/// The worst delay before the end or a fault, and which of those it was.
fn worst_in(
    path: &Path,
    selection: &Selection,
    unmatched: &mut Unmatched,
) -> Result<(Option<Incident>, Result<()>)> {
    if selection.needs_cgroups() {
        bail!(Usage(
            "--cgroup, --unit and --pod cannot go with -i: a recording has no cgroups".into()
        ));
    }
    let mut file = FileInput::open(Some(path), Options::default(), false)?;
    let (mut timeline, mut events, mut worst) = (Timeline::default(), Vec::new(), None::<Incident>);
    loop {
        match file.read(&mut events) {
            Ok(true) => {}
            end => return Ok((worst, end.map(drop))),
        }
        unmatched.see_events(&events);
        for event in &events {
            if let Some(delay) = timeline.observe(event)
                && worst.as_ref().is_none_or(|worst| delay.length() > worst.duration_ns)
                && selection.picks_task(&delay.task, delay.cpu, Some(delay.length()))
            {
                let blame = timeline.blame(&delay);
                let cause = attribution::main_cause_without_cgroups(delay.length(), &blame);
                let details = DelayDetails { cause, ..DelayDetails::default() };
                worst = Some(Incident::of_delay(&delay, &blame, details, |task, _| {
                    TaskInfo::new(task, None)
                }));
            }
        }
    }
}
