//! A full decode with time and call stacks, beside a library that only counts instructions.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use runlag_tracegen::peers;

use super::inputs::Input;
use crate::measure::{side_by_side, summarise, table_head};

type Harness = fn(&Path, &str) -> Result<Command>;

pub fn beside_libipt(runlag: &Path) -> Result<()> {
    compare(runlag, "PT", &Input::all("pt")?, "libipt", peers::libipt)
}

pub fn beside_opencsd(runlag: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut etm4 = Vec::from_iter(Input::hardware_etm4(folder.path())?);
    etm4.extend(Input::all("etm4")?);
    compare(runlag, "ETMv4", &etm4, "OpenCSD", peers::opencsd)?;
    for (title, protocol) in [("ETE", "ete"), ("ETMv3", "etm3"), ("PTM", "ptm")] {
        let inputs = ["cc1", "lua", "jq"].map(|program| Input::generated(protocol, program, None));
        let inputs: Vec<_> = inputs.into_iter().collect::<Result<_>>()?;
        compare(runlag, title, &inputs, "OpenCSD", peers::opencsd)?;
    }
    Ok(())
}

fn compare(
    runlag: &Path,
    title: &str,
    inputs: &[Input],
    peer: &str,
    harness: Harness,
) -> Result<()> {
    let peer_time = format!("{peer} ms");
    let titles = [title, "MB", "Million instructions", &peer_time, "runlag ms", "MB/s", "Ratio"];
    table_head(1, &titles);
    let mut ratios = vec![];
    for input in inputs {
        let ours = || input.decode(runlag, 1, &["--stats", "--json"]);
        let stats: serde_json::Value = serde_json::from_str(&peers::stdout(ours())?)?;
        ensure!(
            stats["instructions"] == input.instructions,
            "runlag finds {stats} in {}, not {} instructions",
            input.folder.display(),
            input.instructions,
        );
        // The harness fails unless it finds this count.
        let mut theirs = harness(&input.folder, "count")?;
        theirs.arg(input.instructions.to_string());
        let [ours, theirs] = side_by_side([ours(), theirs])?.map(|timing| timing.cpu);
        let (megabytes, ratio) = (input.megabytes()?, theirs / ours);
        println!(
            "| {} | {megabytes:.1} | {:.0} | {:.0} | {:.0} | {:.0} | {ratio:.1}× |",
            input.label,
            input.instructions as f64 / 1e6,
            theirs * 1e3,
            ours * 1e3,
            megabytes / ours,
        );
        ratios.push(ratio);
    }
    summarise(&format!("{title} against {peer}"), &ratios);
    Ok(())
}
