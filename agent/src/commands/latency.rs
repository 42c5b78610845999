//! `runlag latency`: each task's scheduling delays.

use anyhow::Result;
use runlag_sched::latency::{Latency, SortKey};
use runlag_sched::print;
use runlag_schedfile::Options;

use crate::sched::input::InputArgs;
use crate::sched::output::Output;

// `-p` and `--CPU` are as in perf.
#[derive(clap::Args)]
#[command(mut_arg("pid", |pid| pid.short(None)), mut_arg("cpu", |cpu| cpu.alias("CPU")))]
#[command(mut_arg("min_delay", |delay| delay.help("Only delays of at least this, such as 500us")))]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// One JSON object per line
    #[arg(long)]
    json: bool,
    /// Sort by these keys, greatest first: avg, max, switch, runtime, pid, p50, p90, p95, p99
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = sort_key)]
    #[arg(default_value = "avg,max,switch,runtime")]
    sort: Vec<SortKey>,
    /// A line for each thread, rather than for each name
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
        events.iter().for_each(|event| latency.process(event));
    }
    if input.has_data() {
        let report = latency.report(!args.pids, &args.sort);
        let mut out = Output::new()?;
        match args.json {
            true => print::latency_json(&mut out.buffer, &report),
            false => print::latency_text(&mut out.buffer, &report),
        }
        out.flush()?;
    }
    input.finish()
}
