//! `runlag decode` on generated trace, compared with the ground truth and with perf.

mod beside_perf;
mod flow;
mod stacks;

use std::path::Path;

use anyhow::{Context, Result};
use runlag_tracegen::peers;
use runlag_tracegen::scenarios::Scenario;
use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Deserialize)]
struct Location {
    address: Option<String>,
}

impl Location {
    /// Zero where it is unknown, as in perf.
    fn address(&self) -> Result<u64> {
        self.address.as_deref().map_or(Ok(0), peers::hex)
    }
}

fn runlag(folder: &Path, arguments: &[&str]) -> Result<String> {
    let mut command = peers::in_folder(env!("CARGO_BIN_EXE_runlag"), folder, arguments);
    command.env("HOME", folder);
    peers::stdout(command)
}

fn decode(folder: &Path, options: &[&str]) -> Result<String> {
    runlag(folder, &[&["decode", "-i", "perf.data"], options].concat())
}

fn decode_json<Line: DeserializeOwned>(folder: &Path, options: &[&str]) -> Result<Vec<Line>> {
    let text = decode(folder, &[options, &["--json"]].concat())?;
    text.lines().map(|line| serde_json::from_str(line).context(line.to_owned())).collect()
}

fn scenarios(names: &[&str]) -> Result<Vec<Scenario>> {
    names.iter().map(|name| Scenario::named(name)).collect()
}
