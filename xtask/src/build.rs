//! Builds the tests and the release binaries, for x86-64 and arm64.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use runlag_testkit::{binary, tools};
use serde_json::Value;
use xshell::{Cmd, Shell};

use crate::rust;

const TESTS: [&str; 2] = ["test", "--no-run"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// As Debian and container images call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As the kernel and the compilers call it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// A cargo command that links statically for this architecture.
    fn cargo<'a>(self, sh: &'a Shell, action: &[&str], flags: &[String]) -> Result<Cmd<'a>> {
        if self == Self::Arm64 {
            tools::apt_install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
        }
        let target = self.target();
        let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
        let flags = [&["-Ctarget-feature=+crt-static".into()], flags].concat();
        Ok(rust::cargo_for(sh, &target)?
            .args(action)
            .args(["--package", "runlag", "--target", &target])
            .env(linker, format!("{}-linux-gnu-gcc", self.machine()))
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
    }
}

pub struct Built {
    pub runlag: PathBuf,
    pub live: PathBuf,
    /// Every other test program, and the folder of its package.
    pub others: Vec<(PathBuf, PathBuf)>,
}

/// The whole workspace's features apply either way, so that the two share their work.
pub fn for_host(sh: &Shell, is_live_only: bool, is_release: bool) -> Result<Built> {
    let targets: &[&str] = if is_live_only { &["--test", "live"] } else { &["--tests"] };
    let mut built = programs(rust::cargo(sh).args(TESTS).arg("--workspace").args(targets))?;
    if is_release {
        built.runlag = release(sh, Architecture::Amd64)?;
    } else if let Some(chosen) = binary::chosen() {
        built.runlag = chosen.into();
    }
    Ok(built)
}

pub fn for_arm64(sh: &Shell, is_release: bool) -> Result<Built> {
    let mut built = programs(Architecture::Arm64.cargo(sh, &TESTS, &[])?.args(["--test", "live"]))?;
    if is_release {
        built.runlag = release(sh, Architecture::Arm64)?;
    }
    Ok(built)
}

/// The binary that is shipped. It keeps its symbols, by which `doctor --self-test` finds its calls.
pub fn release(sh: &Shell, architecture: Architecture) -> Result<PathBuf> {
    // Panic messages would name the builder's home.
    let home = env::home_dir().map(|home| format!("--remap-path-prefix={}=~", home.display()));
    let cargo = architecture.cargo(sh, &["build", "--release", "--locked"], home.as_slice())?;
    Ok(executables(cargo)?.pop().context("cargo did not build runlag")?.0)
}

/// Each program that `cargo` builds, and its message about it.
fn executables(cargo: Cmd) -> Result<Vec<(PathBuf, Value)>> {
    let mut found = Vec::new();
    for line in cargo.args(["--message-format", "json-render-diagnostics"]).read()?.lines() {
        let message: Value = serde_json::from_str(line).context("cargo's output")?;
        found.extend(message["executable"].as_str().map(PathBuf::from).zip(Some(message)));
    }
    Ok(found)
}

fn programs(cargo: Cmd) -> Result<Built> {
    let (mut runlag, mut live, mut others) = (None, None, Vec::new());
    for (program, message) in executables(cargo)? {
        let package = PathBuf::from(message["manifest_path"].as_str().unwrap_or_default());
        match (message["target"]["name"].as_str(), message["profile"]["test"] == true) {
            (Some("runlag"), false) => runlag = Some(program),
            (Some("live"), true) => live = Some(program),
            (_, true) => others.push((program, package.with_file_name(""))),
            (_, false) => {}
        }
    }
    let (runlag, live) = runlag.zip(live).context("cargo did not build the live tests")?;
    Ok(Built { runlag, live, others })
}
