//! Writes generated recordings for use by hand.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use runlag_tracegen::scenarios::Scenario;

/// Larger recordings get no file of their ranges.
const LISTED_INSTRUCTIONS: u64 = 5_000_000;

#[derive(Parser)]
enum Command {
    /// Names the scenarios.
    List,
    /// Writes FOLDER/SCENARIO/perf.data, and the truth beside it.
    Make {
        folder: PathBuf,
        scenarios: Vec<String>,
        /// Changes the schedule, the timing and where faults fall.
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// Stops a real program after this many blocks.
        #[arg(long)]
        blocks: Option<i32>,
    },
}

fn main() -> Result<()> {
    let Command::Make { folder, scenarios, seed, blocks } = Command::parse() else {
        let all = [Scenario::small(), Scenario::large()].concat();
        return Ok(all.iter().try_for_each(|it| writeln!(io::stdout(), "{}", it.name))?);
    };
    for name in scenarios {
        let (mut scenario, folder) = (Scenario::named(&name)?, folder.join(&name));
        scenario.machine.seed = seed;
        if let Some(blocks) = blocks {
            scenario = scenario.cut_to(blocks);
        }
        let timeline = scenario.play()?;
        let recording = scenario.record(&timeline);
        recording.save(&folder)?;
        let instructions = recording.instruction_count();
        fs::write(folder.join("instructions"), format!("{instructions}\n"))?;
        if instructions < LISTED_INSTRUCTIONS {
            fs::write(folder.join("truth.ranges"), recording.truth().ranges())?;
            fs::write(folder.join("stdout"), &timeline.run.output)?;
        }
        let bytes = fs::metadata(folder.join("trace.bin"))?.len();
        println!("{name}: {instructions} instructions in {bytes} bytes");
    }
    Ok(())
}
