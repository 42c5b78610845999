//! Each output of `runlag decode`, beside the perf command that users run for it.

use std::path::Path;

use anyhow::Result;
use runlag_tracegen::peers;

use super::inputs::Input;
use crate::measure::{side_by_side, summarise, table_head};

/// runlag's option, and perf's arguments.
type Pair = (&'static str, &'static [&'static str]);

const FUNCTIONS: Pair = ("--functions", &["report", "--stdio"]);
const CALLS: Pair = ("--calls", &["script", "--call-trace"]);
const BRANCHES: Pair = ("--itrace=b", &["script", "--itrace=b"]);

/// perf takes minutes to print a whole input, so these programs are stopped after so many blocks.
const SHORT_PROGRAMS: [&str; 3] = ["cc1", "lua", "jq"];
const SHORT_BLOCKS: i32 = 2_000_000;

pub fn pt_beside_perf(runlag: &Path) -> Result<()> {
    compare(runlag, "PT", &Input::all("pt")?, FUNCTIONS)?;
    compare(runlag, "PT", &short("pt")?, CALLS)?;
    compare(runlag, "PT", &short("pt")?, BRANCHES)
}

pub fn coresight_beside_perf(runlag: &Path) -> Result<()> {
    compare(runlag, "ETE", &short("ete")?, FUNCTIONS)?;
    compare(runlag, "ETE", &short("ete")?, CALLS)
}

fn short(protocol: &str) -> Result<Vec<Input>> {
    let generate = |program| Input::generated(protocol, program, Some(SHORT_BLOCKS));
    SHORT_PROGRAMS.into_iter().map(generate).collect()
}

fn compare(runlag: &Path, title: &str, inputs: &[Input], (option, perf): Pair) -> Result<()> {
    let [theirs, ours] = [format!("`perf {}` ms", perf.join(" ")), format!("`{option}` ms")];
    table_head(1, &[title, "MB", &theirs, &ours, "Ratio"]);
    let mut ratios = vec![];
    for input in inputs {
        let commands = [input.decode(runlag, 1, &[option]), peers::perf(&input.folder, perf)?];
        let [ours, theirs] = side_by_side(commands)?.map(|timing| timing.cpu * 1e3);
        let (label, megabytes, ratio) = (&input.label, input.megabytes()?, theirs / ours);
        println!("| {label} | {megabytes:.1} | {theirs:.0} | {ours:.0} | {ratio:.1}× |");
        ratios.push(ratio);
    }
    summarise(&format!("{title} `{option}` against perf"), &ratios);
    Ok(())
}
