//! Compiles the QEMU plugin, optimised whatever the profile.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=plugin");
    let status = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"))
        .args(["--edition=2024", "--crate-type=cdylib", "-O", "-Cpanic=abort", "-Cstrip=symbols"])
        .args(["plugin/plugin.rs", "--out-dir"])
        .arg(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"))
        .status()
        .expect("rustc starts");
    assert!(status.success(), "the plugin does not compile");
}
