//! Builds the tests, for this machine or for arm64 guests.

use std::path::PathBuf;

use anyhow::{Context, Result};
use runlag_testkit::tools;
use xshell::{Cmd, Shell, cmd};

use crate::rust;

const ARM64: &str = "aarch64-unknown-linux-gnu";
const ACTION: [&str; 4] = ["test", "--no-run", "--message-format", "json-render-diagnostics"];

pub struct Built {
    pub runlag: PathBuf,
    pub live: PathBuf,
    /// Every other test program, and the folder of its package.
    pub others: Vec<(PathBuf, PathBuf)>,
}

/// The whole workspace's features apply either way, so that the two share their work.
pub fn for_host(sh: &Shell, is_live_only: bool) -> Result<Built> {
    let targets: &[&str] = if is_live_only { &["--test", "live"] } else { &["--tests"] };
    programs(cmd!(sh, "cargo {ACTION...} --workspace {targets...}"))
}

pub fn for_arm64(sh: &Shell) -> Result<Built> {
    tools::apt_install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    let cargo = rust::cargo_for(sh, ARM64)?
        .args(ACTION)
        .args(["--package", "runlag", "--test", "live", "--target", ARM64])
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    programs(cargo)
}

fn programs(cargo: Cmd) -> Result<Built> {
    let (mut runlag, mut live, mut others) = (None, None, Vec::new());
    for line in cargo.read()?.lines() {
        let message: serde_json::Value = serde_json::from_str(line).context("cargo's output")?;
        let Some(program) = message["executable"].as_str().map(PathBuf::from) else { continue };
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
