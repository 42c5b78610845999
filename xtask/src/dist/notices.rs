//! The licences of the libraries in the binary, which must travel with it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::Shell;

use crate::build::Architecture;

/// Each distinct text once, after the libraries that it is from.
pub fn collect(sh: &Shell, architecture: Architecture) -> Result<String> {
    let target = architecture.target();
    // sudo's PATH has neither cargo nor the rustc that it asks.
    let cargo = |action: &str| {
        let cargo = Path::new(env!("CARGO"));
        let command = sh.cmd(cargo).args(action.split(' ')).args([&target, "--locked"]);
        command.env("RUSTC", cargo.with_file_name("rustc")).read()
    };
    let tree = cargo("tree --package runlag --edges normal,no-proc-macro --prefix none --target")?;
    let linked = tree.lines().map(|line| line.split(" (").next().unwrap_or(line));
    let linked = BTreeSet::from_iter(linked);
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --format-version 1 --filter-platform")?)?;

    let mut texts = BTreeMap::<String, String>::new();
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if package["source"].is_null() || !linked.contains(name.as_str()) {
            continue;
        }
        let mut found = texts_in(sh, &Path::new(field("manifest_path")).with_file_name(""))?;
        if found.is_empty() {
            found.push("These are published without a licence's text.\n".into());
        }
        for text in found {
            *texts.entry(text).or_default() += &format!("{name} ({})\n", field("license"));
        }
    }
    let rule = "=".repeat(78);
    Ok(texts.iter().map(|(text, names)| format!("{rule}\n{names}{rule}\n{text}\n")).collect())
}

fn texts_in(sh: &Shell, folder: &Path) -> Result<Vec<String>> {
    let is_notice = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
    };
    let files = sh.read_dir(folder)?.into_iter().filter(|path| path.is_file() && is_notice(path));
    files.map(|path| Ok(String::from_utf8_lossy(&sh.read_binary_file(path)?).into())).collect()
}
