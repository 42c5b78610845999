//! The licences of the libraries in the binary, which must travel with it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::Shell;

use super::{VERSION, sources, write_gzipped};
use crate::build::Architecture;

const GLIBC_LICENCE: &str = "LGPL-2.1-or-later";
const THIRD_PARTY: &str = "third-party-notices";

pub struct Notices {
    /// Each file's name and text.
    files: Vec<(&'static str, String)>,
    /// The libraries' licences, as one SPDX expression.
    pub library_licences: String,
}

impl Notices {
    pub fn collect(sh: &Shell, architecture: Architecture, glibc: &str) -> Result<Self> {
        let copyright = sh.read_file("deploy/copyright")?;
        let package = sources::glibc_package(architecture);
        let of_glibc = sh.read_file("/usr/share/common-licenses/LGPL-2.1")?
            + &heading("The notices of the GNU C Library, as Debian gives them\n")
            + &sh.read_file(format!("/usr/share/doc/{package}/copyright"))?;
        let (third_party, library_licences) = of_libraries(sh, architecture)?;
        let files = vec![
            ("copyright", copyright.replace("@VERSION@", VERSION).replace("@GLIBC@", glibc)),
            ("LICENSE-MIT", sh.read_file("LICENSE-MIT")?),
            ("LICENSE-APACHE", sh.read_file("LICENSE-APACHE")?),
            ("LICENSE-glibc", of_glibc),
            (THIRD_PARTY, third_party),
        ];
        Ok(Self { files, library_licences })
    }

    pub fn write_into(&self, sh: &Shell, folder: &Path) -> Result<()> {
        for (name, text) in &self.files {
            match *name {
                THIRD_PARTY => write_gzipped(sh, &folder.join(name).with_extension("gz"), text)?,
                _ => sh.write_file(folder.join(name), text)?,
            }
        }
        Ok(())
    }

    pub fn as_one_text(&self) -> String {
        self.files.iter().map(|(name, text)| heading(&format!("{name}\n")) + text + "\n").collect()
    }
}

fn heading(lines: &str) -> String {
    let rule = "=".repeat(78);
    format!("{rule}\n{lines}{rule}\n")
}

/// Each distinct text once, after the libraries that it is from; and their licences' names.
fn of_libraries(sh: &Shell, architecture: Architecture) -> Result<(String, String)> {
    let target = architecture.target();
    let cargo =
        |action: &str| super::cargo(sh).args(action.split(' ')).args([&target, "--locked"]).read();
    let tree = cargo("tree --package runlag --edges normal,no-proc-macro --prefix none --target")?;
    let linked = tree.lines().map(|line| line.split(" (").next().unwrap_or(line));
    let linked = BTreeSet::from_iter(linked);
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --format-version 1 --filter-platform")?)?;

    let (mut texts, mut licences) =
        (BTreeMap::<String, String>::new(), BTreeSet::from([GLIBC_LICENCE.into()]));
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if package["source"].is_null() || !linked.contains(name.as_str()) {
            continue;
        }
        licences.extend(required_licences(field("license")));
        let mut found = texts_in(sh, &Path::new(field("manifest_path")).with_file_name(""))?;
        if found.is_empty() {
            found.push("These are published without a licence's text.\n".into());
        }
        for text in found {
            *texts.entry(text).or_default() += &format!("{name} ({})\n", field("license"));
        }
    }
    let texts = texts.iter().map(|(text, names)| heading(names) + text + "\n").collect();
    Ok((texts, Vec::from_iter(licences).join(" AND ")))
}

/// The terms that an SPDX expression joins with AND. Of a choice that includes MIT, that is taken.
fn required_licences(expression: &str) -> Vec<String> {
    let terms = expression.split(" AND ").map(|term| term.trim_matches(['(', ')']));
    let chosen =
        terms.map(|term| match Vec::from_iter(term.replace('/', " OR ").split(" OR "))[..] {
            [only] => only.into(),
            ref choices if choices.iter().any(|choice| choice.trim() == "MIT") => "MIT".into(),
            ref choices => format!("({})", choices.join(" OR ")),
        });
    chosen.collect()
}

fn texts_in(sh: &Shell, folder: &Path) -> Result<Vec<String>> {
    let is_notice = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
    };
    let files = sh.read_dir(folder)?.into_iter().filter(|path| path.is_file() && is_notice(path));
    files.map(|path| Ok(String::from_utf8_lossy(&sh.read_binary_file(path)?).into())).collect()
}
