//! `runlag blame`: where the selected tasks' delay came from, largest first.

mod recording;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use runlag_api::blame::{BlameAnswer, BlameQuery, DEFAULT_PERIOD};
use runlag_api::{Selection, Unmatched};
use runlag_blame::{By, Period, Profile};
use runlag_sched::Seconds;

use super::lookup::Lookup;
use super::moment::{PeriodArgs, default_is};
use super::output_file::temporary_for;
use super::selection::SelectionArgs;
use super::symbol_files::SymbolArgs;
use crate::formats::blame::{flame_graph, folded, json, pprof, text};
use crate::support::path::shown;

#[derive(clap::Args)]
#[command(mut_arg("since", default_is("15m")))]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// The other direction: whom this cgroup delayed; may be repeated
    #[arg(long, value_name = "CGROUP")]
    blocker: Vec<OsString>,
    #[command(flatten)]
    period: PeriodArgs,
    /// How far to tell blockers apart
    #[arg(long, default_value = "comm")]
    by: Grouping,
    /// Read a recording by `runlag record` or `perf sched record`; - is standard input
    #[arg(short, long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["since", "until", "blocker", "state_dir", "socket", "url"])]
    input: Option<PathBuf>,
    #[command(flatten)]
    lookup: Lookup,
    #[command(flatten)]
    symbols: SymbolArgs,
    /// Print a JSON object per row
    #[arg(long)]
    json: bool,
    /// Print folded stacks, in microseconds
    #[arg(long, conflicts_with = "json")]
    folded: bool,
    /// Write a pprof profile
    #[arg(long, value_name = "FILE")]
    pprof: Option<PathBuf>,
    /// Write a flame graph, as one HTML file that needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Grouping {
    Cgroup,
    Comm,
    Function,
}

pub fn run(args: Args) -> Result<()> {
    let selection = Selection::from(args.selection.clone());
    if let Some(path) = &args.input {
        let mut unmatched = Unmatched::new(&selection);
        let (profile, ending) = recording::read(path, &selection, &mut unmatched)?;
        report_unmatched(unmatched.messages("in the recording"), &profile)?;
        let Period { start_ns, end_ns, .. } = profile.period;
        let period =
            format!("The recording runs from {} to {}.", Seconds(start_ns), Seconds(end_ns));
        return print(&args, &profile, &period).and(ending);
    }
    let period = args.period.resolve(Some(DEFAULT_PERIOD))?;
    let since = period.since.unwrap_or(SystemTime::UNIX_EPOCH);
    let until = period.until.unwrap_or_else(SystemTime::now);
    let query = BlameQuery { since, until, selection, blockers: args.blocker.clone() };
    let BlameAnswer { mut profile, unnamed_ns, warnings, mut unmatched, .. } =
        args.lookup.blame(query)?;
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    if profile.period.covered_ns == 0 {
        bail!(text::no_coverage(since, until));
    }
    report_unmatched(args.lookup.unmatched_messages(&mut unmatched), &profile)?;
    profile.name_functions(&args.symbols.names(profile.unnamed_functions())?);
    let asked = until.duration_since(since).unwrap_or_default();
    print(&args, &profile, &text::coverage(profile.period, asked, unnamed_ns))
}

/// Selectors that match nothing are an error, unless others have given an answer.
fn report_unmatched(messages: Vec<String>, profile: &Profile) -> Result<()> {
    super::lookup::report_unmatched(&messages, profile.delays().next().is_some())
}

fn print(args: &Args, profile: &Profile, coverage: &str) -> Result<()> {
    let (entries, period) = (profile.entries(), profile.period);
    let stacks = Vec::from_iter(entries.iter().map(|it| (&it.stack[..], it.delay_ns as f64)));
    let notes = runlag_symbols::Runtime::notes(&stacks);
    let coverage = &[notes, vec![coverage.into()]].concat().join("\n");
    let verdict = text::verdict(&entries, period.covered_ns, !args.blocker.is_empty());
    if let Some(path) = &args.pprof {
        write_file(path, |file| pprof::write(file, period, &entries))?;
    }
    if let Some(path) = &args.html {
        write_file(path, |file| flame_graph::write(file, &verdict, coverage, &entries))?;
    }
    let by = match args.by {
        Grouping::Cgroup => By::Cgroup,
        Grouping::Comm => By::Comm,
        Grouping::Function => By::Function,
    };
    let (rows, mut out) = (runlag_blame::rows(&entries, by), BufWriter::new(io::stdout().lock()));
    if args.json {
        json::write(&mut out, &rows, by, period)?;
    } else if args.folded {
        folded::write(&mut out, &entries)?;
    } else {
        writeln!(out, "{verdict}\n")?;
        text::write_table(&mut out, &rows, by)?;
        writeln!(out, "{coverage}")?;
    }
    out.flush()?;
    if args.json || args.folded {
        coverage.lines().for_each(|line| log::info!("{line}"));
    }
    Ok(())
}

fn write_file(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    let save = || {
        let draft = temporary_for(path)?;
        write(draft.as_file())?;
        anyhow::Ok(draft.persist(path).map(drop)?)
    };
    save().with_context(|| format!("cannot write {}", shown(path)))
}
