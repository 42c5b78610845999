//! What more threads and more trace do.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use runlag_testkit::tools;

use super::inputs::Input;
use crate::measure::{side_by_side, summarise, table_head};

const PROTOCOLS: [(&str, &str); 2] = [("PT", "pt"), ("ETMv4", "etm4")];

pub fn threads(runlag: &Path) -> Result<()> {
    for (title, protocol) in PROTOCOLS {
        table_head(1, &[title, "MB", "One thread ms", "Two threads ms", "Ratio"]);
        let mut inputs = Input::all(protocol)?;
        inputs.push(long(protocol)?);
        let mut ratios = vec![];
        for input in inputs {
            let commands = [1, 2].map(|threads| input.decode(runlag, threads, &["--stats"]));
            let [one, two] = side_by_side(commands)?.map(|timing| timing.wall * 1e3);
            let (label, megabytes, ratio) = (&input.label, input.megabytes()?, one / two);
            println!("| {label} | {megabytes:.1} | {one:.0} | {two:.0} | {ratio:.2}× |");
            ratios.push(ratio);
        }
        summarise(&format!("{title} on two threads"), &ratios);
    }
    Ok(())
}

/// The database's run goes on with more inserts, which bring no new code.
fn long(protocol: &str) -> Result<Input> {
    let input = Input::generated(protocol, "sqlite", Some(40_000_000))?;
    Ok(Input { label: "sqlite, long".into(), ..input })
}

pub fn memory(runlag: &Path) -> Result<()> {
    tools::apt_install(&["time"])?;
    table_head(1, &["Peak resident MiB", "MB", "`--stats`", "`--functions`", "`--calls`"]);
    for (title, protocol) in PROTOCOLS {
        for input in [Input::generated(protocol, "sqlite", None)?, long(protocol)?] {
            print!("| {title}, {} | {:.1} |", input.label, input.megabytes()?);
            for option in ["--stats", "--functions", "--calls"] {
                print!(" {:.0} |", peak_mebibytes(&input.decode(runlag, 2, &[option]))?);
            }
            println!();
        }
    }
    Ok(())
}

/// Asks GNU time, because a child's own peak starts from that of this large process.
fn peak_mebibytes(command: &Command) -> Result<f64> {
    let mut timed = Command::new("/usr/bin/time");
    timed.arg("--format=%M").arg(command.get_program()).args(command.get_args());
    let output = timed.stdout(Stdio::null()).output()?;
    let messages = String::from_utf8(output.stderr)?;
    ensure!(output.status.success(), "{command:?}: {messages}");
    Ok(messages.lines().last().context("time printed nothing")?.parse::<f64>()? / 1024.0)
}
