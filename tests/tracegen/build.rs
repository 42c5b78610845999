//! Compiles the QEMU plugin, optimised whatever the profile, and hashes the generator's sources.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

fn main() {
    let mut hasher = DefaultHasher::new();
    for folder in ["plugin", "src", "workloads"] {
        println!("cargo::rerun-if-changed={folder}");
        hash_files(folder.as_ref(), &mut hasher).expect("the sources can be read");
    }
    println!("cargo::rustc-env=SOURCE_HASH={:x}", hasher.finish());
    let status = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"))
        .args(["--edition=2024", "--crate-type=cdylib", "-O", "-Cpanic=abort", "-Cstrip=symbols"])
        .args(["plugin/plugin.rs", "--out-dir"])
        .arg(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"))
        .status()
        .expect("rustc starts");
    assert!(status.success(), "the plugin does not compile");
}

fn hash_files(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        hasher.write(&fs::read(path)?);
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| hash_files(path, hasher))
}
