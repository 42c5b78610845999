//! Runs one check on many scenarios.

use std::path::Path;
use std::sync::Mutex;
use std::{env, thread};

use anyhow::{Result, ensure};

use crate::recording::Recording;
use crate::scenarios::Scenario;

/// Generates each scenario into a temporary folder, gives it to `check`, and reports every failure.
///
/// `TRACEGEN_SEED` changes the schedule of them all, and `TRACEGEN_ONLY` keeps those whose name
/// contains it.
pub fn check_each(
    scenarios: impl IntoIterator<Item = Scenario>,
    check: impl Fn(&Scenario, &Recording, &Path) -> Result<()> + Sync,
) -> Result<()> {
    let seed = env::var("TRACEGEN_SEED").map_or(Ok(1), |seed| seed.parse())?;
    check_with_seed(seed, scenarios, check)
}

pub fn check_with_seed(
    seed: u64,
    scenarios: impl IntoIterator<Item = Scenario>,
    check: impl Fn(&Scenario, &Recording, &Path) -> Result<()> + Sync,
) -> Result<()> {
    let mut scenarios = Vec::from_iter(scenarios);
    ensure!(!scenarios.is_empty(), "there is no scenario to check");
    let only = env::var("TRACEGEN_ONLY").unwrap_or_default();
    scenarios.retain(|scenario| scenario.name.contains(&only));
    let run = |scenario: &Scenario| {
        let (timeline, folder) = (scenario.play()?, tempfile::tempdir()?);
        let recording = scenario.record(&timeline);
        recording.save(folder.path())?;
        check(scenario, &recording, folder.path())
    };
    let (queue, failures) = (Mutex::new(scenarios.into_iter()), Mutex::new(String::new()));
    let next = || queue.lock().expect("no check panics").next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(4) {
            scope.spawn(|| {
                while let Some(mut scenario) = next() {
                    scenario.machine.seed = seed;
                    if let Err(error) = run(&scenario) {
                        let report = format!("\n{} with seed {seed}: {error:#}", scenario.name);
                        failures.lock().expect("no check panics").push_str(&report);
                    }
                }
            });
        }
    });
    let failures = failures.into_inner()?;
    ensure!(failures.is_empty(), "{failures}\n`cargo run -p runlag-tracegen make` writes these");
    Ok(())
}
