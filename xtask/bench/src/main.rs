//! Benchmarks runlag beside its peers, in one run, as ratios.

mod commands;
mod decoders;
mod live;
mod measure;
mod timehist;

mod agent;
mod api;
mod blame;
mod blame_simulation;
mod hooks;
mod scale;
mod stacks;

use std::path::Path;

use anyhow::{Result, ensure};

/// A suite's name, and a function that takes the release binary and prints its figures.
type Suite = (&'static str, fn(&Path) -> Result<()>);

const SUITES: &[Suite] = &[
    ("hooks", hooks::run),
    ("agent", agent::run),
    ("scale", scale::run),
    ("blame-cost", blame::costs),
    ("blame-answers", blame::answers),
    ("blame-simulation", blame_simulation::run),
    ("api", api::run),
    ("stacks-cost", stacks::run),
    ("stacks-first-sight", stacks::first_sight),
    ("decode-pt-libipt", decoders::beside_libipt),
    ("decode-pt-packets", decoders::beside_iptr),
    ("decode-pt-perf", decoders::pt_beside_perf),
    ("decode-coresight-opencsd", decoders::beside_opencsd),
    ("decode-coresight-perf", decoders::coresight_beside_perf),
    ("decode-threads", decoders::threads),
    ("decode-memory", decoders::memory),
    ("live-decode", live::beside_offline),
    ("live-guest", live::in_guest),
    ("timehist-perf", timehist::beside_perf),
    ("timehist-memory", timehist::memory),
    ("timehist-last", timehist::last_second),
    ("commands", commands::run),
];

fn main() -> Result<()> {
    let filter = std::env::args().nth(1).unwrap_or_default();
    let runlag = std::env::current_exe()?.with_file_name("runlag");
    let chosen: Vec<_> = SUITES.iter().filter(|(name, _)| name.contains(&filter)).collect();
    ensure!(!chosen.is_empty(), "no suite's name contains {filter:?}");
    for (name, run) in chosen {
        println!("\n## {name}\n");
        run(&runlag)?;
    }
    Ok(())
}
