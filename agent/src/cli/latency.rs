//! `runlag latency`: each task's scheduling delays.

use anyhow::Result;
use runlag_sched::latency::{Latency, SortKey};
use runlag_sched::print;
use runlag_schedfile::Options;

use super::input::InputArgs;
use super::output::Output;

// `-p` and `--CPU` are as in perf.
#[derive(clap::Args)]
#[command(mut_arg("pid", |pid| pid.short(None)), mut_arg("cpu", |cpu| cpu.alias("CPU")))]
#[command(mut_arg("min_delay", |delay| delay.help("Count only delays this long or longer, such as 500us")))]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// Sort by these keys, greatest first: avg, max, switch, runtime, pid, p50, p90, p95, p99
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = sort_key)]
    #[arg(default_value = "avg,max,switch,runtime")]
    sort: Vec<SortKey>,
    /// Print a line for each thread, instead of one for each task name
    #[arg(short, long)]
    pids: bool,
}

fn sort_key(name: &str) -> Result<SortKey, &'static str> {
    Ok(match name.trim() {
        "avg" => SortKey::Average,
        "max" => SortKey::Max,
        "switch" => SortKey::Count,
        "runtime" => SortKey::Runtime,
        "pid" => SortKey::Tid,
        name => (runlag_sched::latency::PERCENTILES.iter())
            .position(|percent| name == format!("p{percent}"))
            .map(SortKey::Percentile)
            .ok_or("expected avg, max, switch, runtime, pid, p50, p90, p95 or p99")?,
    })
}

pub fn run(args: Args) -> Result<()> {
    let mut input = args.input.open(Options { runtimes: true, ..Options::default() }, false)?;
    let mut latency = Latency::new(input.window, input.filter.clone());
    let mut events = Vec::new();
    while input.read(&mut events) {
        for event in &events {
            latency.process(event);
        }
    }
    if input.has_data() {
        input.require_durations()?;
        let report = latency.report(!args.pids, &args.sort);
        let mut out = Output::new()?;
        if args.json {
            print::latency_json(&mut out.buffer, &report);
        } else {
            print::latency_text(&mut out.buffer, &report);
        }
        out.flush()?;
    }
    input.finish()
}
