//! `cargo xtask soak`.

use anyhow::Result;
use runlag_testkit::{binary, tools};
use xshell::Shell;

use crate::build;

pub fn run(sh: &Shell, duration: &str) -> Result<()> {
    let built = build::for_host(sh, true, binary::chosen().is_none())?;
    let settings = [
        format!("RUNLAG_SOAK={duration}"),
        format!("{}={}", binary::VARIABLE, built.runlag.display()),
    ];
    let test = tools::as_root(sh, "env")?.args(settings).arg(built.live);
    Ok(test.args(["--ignored", "--nocapture", "soak::"]).run()?)
}
