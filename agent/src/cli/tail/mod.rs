//! `runlag tail`: live timehist rows, in time order.

mod calls;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use runlag_api::Selection;
use runlag_api::protocol::{Request, Span};
use runlag_capture::{Event, Switch};
use runlag_sched::print::{Labels, Layout};
use runlag_sched::{Line, Row, State, Task};
use runlag_text::escape;
use rustc_hash::FxHashMap;

use super::interrupt::Interrupt;
use super::selection::SelectionArgs;
use super::source::{EventStream, Source};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Stop after this long, such as 5s
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    source: Source,
    /// Print a JSON object per row
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    calls: calls::Args,
}

pub fn run(args: Args) -> Result<()> {
    let interrupt = Interrupt::catch(Duration::from_secs(1))?;
    let mut selection = Selection::from(args.selection);
    args.source.resolve(&mut selection)?;
    if args.calls.calls {
        let Args { calls, duration, source, json, .. } = args;
        return calls::run(calls, selection, duration, &source, json, &interrupt);
    }
    args.calls.check_unused()?;
    let layout = Layout {
        json: args.json,
        state: true,
        cgroup: true,
        marks_unknown: true,
        ..Layout::default()
    };
    let request = Request::new(Span::Coming(args.duration), Some(selection));
    args.source.with_events(request, |stream| print(stream, &layout, &interrupt))
}

fn print(mut stream: EventStream, layout: &Layout, interrupt: &Interrupt) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let mut cgroups = FxHashMap::default();
    let mut text = Vec::new();
    layout.header(&mut text);
    while !interrupt.has_come()
        && let Some(batch) = stream.next_batch()?
    {
        if batch.resets_cgroups {
            cgroups.clear();
        }
        let named = batch.cgroups.into_iter().filter_map(|(id, path)| Some((id, path?)));
        cgroups.extend(named.map(|(id, path)| (id, escape(&path).into_owned())));
        for event in &batch.events {
            match *event {
                Event::Switch(ref switch) => {
                    let cgroup = cgroups.get(&switch.cgroup).map(String::as_str);
                    layout.row(&mut text, &row(switch), Labels { cgroup, ..Labels::default() });
                }
                Event::Lost { time, cpu, count } => {
                    layout.line(&mut text, &Line::Lost { time, cpu, count }, Labels::default());
                }
                Event::Migration(_) => {}
            }
        }
        stdout.write_all(&text)?;
        text.clear();
    }
    Ok(())
}

fn row(switch: &Switch) -> Row {
    let Switch { time, cpu, task, slice, .. } = *switch;
    Row {
        time,
        cpu,
        task: Task::new(task.tid, Some(task.pid), &task.comm),
        state: State(switch.state.letter()),
        wait: slice.and_then(|slice| slice.arrival.wait),
        delay: slice.and_then(|slice| slice.arrival.delay),
        run: slice.map(|slice| time.saturating_sub(slice.since)),
        ..Row::default()
    }
}
