//! `runlag timehist`: a row for each time slice, and their sums.

mod stacks;

use anyhow::{Result, bail};
use runlag_sched::print::{Labels, Layout};
use runlag_sched::{Filter, Line, NumberList, Timehist, TimehistOptions};
use runlag_schedfile::Options;

use self::stacks::{StackArgs, StackNames};
use super::exit::Usage;
use super::input::InputArgs;
use super::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// Print only the summary: totals for each task and CPU
    #[arg(short, long, conflicts_with_all = ["wakeups", "next"])]
    summary: bool,
    /// Print the rows, then the summary
    #[arg(short = 'S', long)]
    with_summary: bool,
    /// Show wakeups
    #[arg(short, long)]
    wakeups: bool,
    /// Show migrations
    #[arg(short = 'M', long)]
    migrations: bool,
    /// Show the task that runs next
    #[arg(short, long)]
    next: bool,
    /// Show the state in which each task left its CPU. The summary then splits waits by state
    #[arg(long)]
    state: bool,
    /// Mark each row's CPU in a column of its own
    #[arg(short = 'V', long)]
    cpu_visual: bool,
    /// Show only idle periods, and sum them by the task that ran before each
    #[arg(short = 'I', long)]
    idle_hist: bool,
    /// Show how much of each delay passed before a migration
    #[arg(short = 'P', long)]
    pre_migrations: bool,
    /// Show priorities
    #[arg(long)]
    show_prio: bool,
    /// Show only these kernel priorities, such as 0-99,120; 120 is nice 0
    #[arg(long, value_name = "LIST")]
    prio: Option<NumberList>,
    #[command(flatten)]
    stacks: StackArgs,
}

pub fn run(args: Args) -> Result<()> {
    if args.prio.as_ref().and_then(NumberList::max) > Some(139) {
        bail!(Usage("--prio takes the kernel's priorities, 0 to 139".into()));
    }
    let prints_rows = !args.summary;
    let stack_depth = args.stacks.depth()?;
    let stack_depth = if prints_rows || args.idle_hist { stack_depth } else { None };
    let mut input = args.input.open(
        Options { stack_depth, symfs: args.stacks.symfs.as_deref(), ..Options::default() },
        prints_rows,
    )?;
    let mut stacks = args.stacks.names(input.recording());
    let mut layout = Layout {
        json: args.json,
        state: args.state,
        next: args.next,
        prio: args.show_prio,
        pre_migration: args.pre_migrations,
        wakeups: args.wakeups,
        cpu_visual: args.cpu_visual.then(|| input.cpus()),
        // The text stays perf's.
        cgroup: args.json && input.recording().is_none(),
        stack: stacks.is_some(),
        ..Layout::default()
    };
    let mut timehist = Timehist::new(TimehistOptions {
        window: input.window,
        filter: Filter { prios: args.prio, ..input.filter.clone() },
        wakeups: args.wakeups,
        migrations: args.migrations,
        idle_only: args.idle_hist,
        summary: args.summary || args.with_summary,
    });
    let mut out = Output::new()?;
    if prints_rows {
        layout.header(&mut out.buffer);
    }
    let (mut events, mut has_lines) = (Vec::new(), false);
    while input.read(&mut events) {
        // perf cannot read such a file, so no script expects its 0.000 there.
        layout.marks_unknown = input.coverage().is_per_task();
        for event in &events {
            timehist.process(event, |line| {
                has_lines = true;
                let labels = match line {
                    Line::Lost { .. } => Labels::default(),
                    _ if !prints_rows => return,
                    Line::Row(row) => Labels {
                        cgroup: input.cgroup(row.cgroup),
                        stack: functions(&mut stacks, row.stack),
                    },
                    _ => Labels::default(),
                };
                layout.line(&mut out.buffer, &line, labels);
            });
        }
        // Without events, the next read may wait for a pipe.
        if out.is_full() || events.is_empty() && has_lines {
            out.flush()?;
        }
    }
    if input.has_data() {
        let durations = input.require_durations();
        match durations {
            Err(error) if args.summary => return Err(error),
            Err(ref error) => log::warn!("{error:#}"),
            Ok(()) => {}
        }
        if (args.summary || args.with_summary) && durations.is_ok() {
            let mut summary = timehist.summary(input.cpus());
            summary.restrict_to(input.coverage());
            if let Some(recording) = input.recording() {
                summary.silent_cpus_are_idle = recording.has_runtimes();
            }
            let mut stack = |number| functions(&mut stacks, number).to_vec();
            layout.summary(&mut out.buffer, &summary, input.cpus(), &mut stack);
        }
        out.flush()?;
        if !has_lines {
            log::warn!("no row matches");
        }
    }
    input.finish()
}

fn functions(stacks: &mut Option<StackNames>, number: u32) -> &[String] {
    stacks.as_mut().map_or(&[], |stacks| stacks.get(number))
}
