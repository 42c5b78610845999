//! The command line as any user can run it.

mod blame;
mod coresight;
mod export;
mod layers;
mod names;
mod pt;
mod sched;
mod settings;
mod stored;

use std::process::Command;

#[test]
fn an_unknown_command_is_a_usage_error() {
    let output = Command::new(env!("CARGO_BIN_EXE_runlag")).arg("frobnicate").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("frobnicate"));
}
