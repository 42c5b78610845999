//! `runlag explain`: who waited, for whom, running what.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use runlag_sched::blame::Timeline;
use runlag_schedfile::Options;

use crate::exit::Usage;
use crate::incidents::lookup::{Lookup, no_incident};
use crate::incidents::query::Wanted;
use crate::incidents::story::{Story, Who};
use crate::live::selection::Selection;
use crate::sched::file::FileInput;

#[derive(clap::Args)]
pub struct Args {
    /// An incident, as `runlag incidents` lists it [default: the selected tasks' worst delay]
    #[arg(conflicts_with_all = ["since", "input", "Selection"])]
    id: Option<u64>,
    /// How far back to look for the worst delay
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration, default_value = "1h")]
    since: Duration,
    /// Look in a recording by `runlag record` or `perf sched record`; - is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["since", "state_dir", "socket"])]
    input: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    lookup: Lookup,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let print = |story: &Story| -> Result<()> {
        let text = if args.json { serde_json::to_string(story)? + "\n" } else { story.to_string() };
        Ok(io::stdout().write_all(text.as_bytes())?)
    };
    if let Some(path) = &args.input {
        let (worst, ending) = worst_in(path, &args.selection)?;
        worst.as_ref().map(print).transpose()?;
        ending?;
        return worst.map(drop).context("the recording holds no delay of the selected tasks");
    }
    let missing = match args.id {
        Some(id) => no_incident(id),
        None => format!(
            "no delay of the selected tasks is on record in the last {}; widen --since or the selection",
            humantime::format_duration(args.since)
        ),
    };
    let wanted = args.id.map_or(Wanted::Worst, Wanted::Incident);
    print(args.lookup.find(wanted, Some(args.since), args.selection)?.first().context(missing)?)
}

/// The worst delay before the end or a fault, and which of those it was.
fn worst_in(path: &Path, selection: &Selection) -> Result<(Option<Story>, Result<()>)> {
    if selection.needs_cgroups() {
        bail!(Usage("--cgroup and --pod cannot go with -i: a recording names neither".into()));
    }
    let mut file = FileInput::open(Some(path), Options::default(), false)?;
    let (mut timeline, mut events, mut worst) = (Timeline::default(), Vec::new(), None::<Story>);
    loop {
        match file.read(&mut events) {
            Ok(true) => {}
            end => return Ok((worst, end.map(drop))),
        }
        for event in &events {
            if let Some(delay) = timeline.observe(event)
                && worst.as_ref().is_none_or(|worst| delay.length() > worst.delay_ns)
                && selection.picks_stay(&delay.task, delay.cpu, Some(delay.length()))
            {
                let mut story =
                    Story::new(&delay, &timeline.blame(&delay), |task, _| Who::new(task, None));
                // The other causes need cgroups, which a recording does not have.
                story.cause = (story.idle_ns * 2 > story.delay_ns).then(|| "idle_cpu".into());
                worst = Some(story);
            }
        }
    }
}
