//! Times whole processes.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use wait4::Wait4;

/// A command runs again until it has had this many runs or this many seconds.
const RUNS: usize = 7;
const SECONDS: f64 = 1.0;

/// The median of several runs, in seconds.
#[derive(Clone, Copy)]
pub struct Timing {
    /// User and system time.
    pub cpu: f64,
    pub wall: f64,
}

/// Runs the commands in turn, with their output discarded.
pub fn side_by_side<const N: usize>(mut commands: [Command; N]) -> Result<[Timing; N]> {
    let mut runs = [const { Vec::<Timing>::new() }; N];
    for _ in 0..RUNS {
        for (command, runs) in commands.iter_mut().zip(&mut runs) {
            if runs.iter().map(|run| run.wall).sum::<f64>() < SECONDS {
                runs.push(once(command)?);
            }
        }
    }
    Ok(runs.map(|runs| Timing {
        cpu: median(runs.iter().map(|run| run.cpu)),
        wall: median(runs.iter().map(|run| run.wall)),
    }))
}

pub fn once(command: &mut Command) -> Result<Timing> {
    let start = Instant::now();
    let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let usage = child.with_context(|| format!("starting {command:?}"))?.wait4()?;
    let wall = start.elapsed().as_secs_f64();
    ensure!(usage.status.success(), "{command:?}: {}", usage.status);
    Ok(Timing { cpu: (usage.rusage.utime + usage.rusage.stime).as_secs_f64(), wall })
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Prints the head of a Markdown table whose first `text_columns` are text and the rest figures.
pub fn table_head(text_columns: usize, titles: &[&str]) {
    println!("| {} |", titles.join(" | "));
    println!("|{}{}", "---|".repeat(text_columns), "--:|".repeat(titles.len() - text_columns));
}

/// Prints what a column of ratios comes to.
pub fn summarise(what: &str, ratios: &[f64]) {
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let worst = ratios.iter().copied().fold(f64::INFINITY, f64::min);
    println!("\n{what}: geometric mean {mean:.1}×, worst {worst:.1}×.\n");
}
