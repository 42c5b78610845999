//! Every command in each of its forms of output, on a small input and on a large one.
//!
//! The inputs differ from those that the other suites use, and that the code was tuned on.

mod inputs;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use runlag_testkit::agent::Agent;

use crate::decoders::Input;
use crate::measure::{side_by_side, table_head};

const ON_SWITCHES: &[&str] = &[
    "timehist",
    "timehist --json",
    "timehist -wMnV --state",
    "timehist -s",
    "timehist -s --json",
    "timehist -I -s",
    "latency",
    "latency --json",
    "explain",
    "explain --json",
    "export -o out",
];
const ON_TRACE: &[&str] = &[
    "decode --stats",
    "decode --functions",
    "decode --functions --json",
    "decode --calls",
    "decode --calls --json",
    "decode --ranges",
    "decode --ranges --json",
    "decode --itrace=b",
    "decode --itrace=b --json",
    "decode --itrace=i1000i",
    "dump",
    "export -o out",
];
const ON_A_STORE: &[&str] = &[
    "incidents",
    "incidents --json",
    "explain 1",
    "explain",
    "explain --json",
    "explain --since 24h",
    "explain --since 24h --pod shop/api-1",
    "export 1 -o out",
];
const ON_AN_AGENT: &[&str] = &[
    "timehist --last 1m",
    "timehist --last 1m --json",
    "latency --last 1m",
    "record --last 1m -o out",
    "explain",
    "tail --duration 1ms",
    "doctor",
];

pub fn run(runlag: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let time = |what: &str, commands: &[&str], flag: &str, inputs: [&Path; 2]| {
        table_head(1, &[what, "Small, ms", "Large, ms"]);
        for words in commands {
            let [small, large] = side_by_side(inputs.map(|input| {
                let mut command = Command::new(runlag);
                command.args(words.split(' ')).arg(flag).arg(input).current_dir(folder);
                command
            }))?;
            println!("| `{words}` | {:.0} | {:.0} |", small.wall * 1e3, large.wall * 1e3);
        }
        println!();
        anyhow::Ok(())
    };

    let (few, many) = (folder.join("few.data"), folder.join("many.data"));
    let switches = [inputs::record(runlag, &few, 1)?, inputs::record(runlag, &many, 200)?];
    time(
        &format!("{} and {} switches", switches[0], switches[1]),
        ON_SWITCHES,
        "-i",
        [&few, &many],
    )?;

    for protocol in ["pt", "ete"] {
        let short = Input::generated(protocol, "jq", Some(100_000))?;
        let long = Input::generated(protocol, "jq", None)?;
        let what =
            format!("{:.2} and {:.1} MB of {protocol}", short.megabytes()?, long.megabytes()?);
        time(&what, ON_TRACE, "-i", [&short.recording, &long.recording])?;
    }

    let (young, full) = (folder.join("young"), folder.join("full"));
    inputs::store(&young, &few, [5, 10, 10])?;
    inputs::store(&full, &few, [1000, 24 * 60, 130])?;
    let what = "5 incidents and 10 minutes; 1,000 and a day of 130 cgroups";
    time(what, ON_A_STORE, "--state-dir", [&young, &full])?;

    let sizes = ["256KiB", "64MiB"].map(|size| Agent::start(runlag, &["--recorder-memory", size]));
    let [small, large] = sizes;
    let (small, large) = (small?, large?);
    inputs::switch_about(120)?;
    let what = "Full flight recorders of 256 KiB and 64 MiB";
    time(what, ON_AN_AGENT, "--socket", [&small.socket(), &large.socket()])
}
