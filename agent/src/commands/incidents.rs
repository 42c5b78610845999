//! `runlag incidents`: the long delays that were kept.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Result;

use crate::incidents::lookup::Lookup;
use crate::incidents::narrate::Short;
use crate::incidents::query::Wanted;
use crate::incidents::story::Story;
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
        writeln!(
            out,
            "{:>5}  {:<20} {:>10}  {:<13}  {:<28}  CGROUP",
            "ID", "TIME", "DELAY", "CAUSE", "TASK"
        )?;
    }
    for story in &stories {
        writeln!(out, "{}", if args.json { serde_json::to_string(story)? } else { line(story) })?;
    }
    Ok(out.flush()?)
}

fn line(story: &Story) -> String {
    let known = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
    format!(
        "{:>5}  {:<20} {:>10}  {:<13}  {:<28}  {}",
        known(&story.id),
        known(&story.time.map(|time| humantime::format_rfc3339_seconds(time).to_string())),
        format!("{}{}", if story.is_ongoing { ">" } else { "" }, Short(story.delay_ns)),
        known(&story.cause),
        story.task,
        known(&story.task.cgroup),
    )
}
