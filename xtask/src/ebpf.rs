//! Builds the eBPF object that the repository keeps, so that users need only stable Rust.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use runlag_testkit::{ebpf_sources, paths, tools};
use xshell::{Cmd, Shell, cmd};

use crate::rust;

/// Each binary, and where its object is kept.
const OBJECTS: [(&str, &str); 2] = [
    ("runlag-ebpf", "agent/crates/capture/bpf/runlag.o"),
    ("runlag-catch", "agent/crates/capture/bpf/catch.o"),
];
const SOURCES_DIGEST: &str = "agent/crates/capture/bpf/sources.sha256";
const LLVM: &str = "/usr/lib/llvm-22";
const LINKER_VERSION: &str = "0.13.0";

pub fn update(sh: &Shell) -> Result<()> {
    for (binary, object) in OBJECTS {
        sh.write_file(object, build(sh, binary)?)?;
    }
    Ok(sh.write_file(SOURCES_DIGEST, ebpf_sources::digest()?)?)
}

/// Lints the source, and fails unless it builds to exactly the committed object.
pub fn check(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check --manifest-path ebpf/Cargo.toml").run()?;
    cargo(sh, "clippy")?.args(["--workspace", "--", "--deny", "warnings"]).run()?;
    for (binary, object) in OBJECTS {
        ensure!(
            build(sh, binary)? == sh.read_binary_file(object)?,
            "{object} is not what its source builds to; run `cargo xtask ebpf`"
        );
    }
    Ok(())
}

fn build(sh: &Shell, binary: &str) -> Result<Vec<u8>> {
    cargo(sh, "build")?.args(["--bin", binary]).run()?;
    let built = format!("ebpf/target/bpfel-unknown-none/release/{binary}");
    // Local labels and mangled names carry hashes of the build's paths.
    let symbols =
        cmd!(sh, "{LLVM}/bin/llvm-nm --numeric-sort --just-symbol-name {built}").read()?;
    let mangled = symbols.lines().filter(|name| name.starts_with("_R") || name.starts_with("_ZN"));
    let renames =
        mangled.enumerate().map(|(at, name)| format!("--redefine-sym={name}=function_{at}"));
    let options = ["--strip-debug".into(), "--discard-locals".into()].into_iter().chain(renames);
    cmd!(sh, "{LLVM}/bin/llvm-objcopy {options...} {built} {built}.o").quiet().run()?;
    Ok(sh.read_binary_file(format!("{built}.o"))?)
}

fn cargo<'a>(sh: &'a Shell, action: &str) -> Result<Cmd<'a>> {
    if rust::version(sh)? != rust::EBPF_TOOLCHAIN {
        let toolchain = rust::EBPF_TOOLCHAIN;
        cmd!(sh, "rustup toolchain install {toolchain} --profile default").run()?;
        sh.set_var("RUSTUP_TOOLCHAIN", toolchain);
    }
    let linker = linker()?;
    let flags = [
        // Tracepoint arguments are laid out alike on every architecture.
        "--cfg=bpf_target_arch=\"x86_64\"",
        "-Ctarget-cpu=v3",
        &format!("-Clinker={}", linker.display()),
    ];
    Ok(rust::cargo_with_build_std(sh)?
        .arg(action)
        .args("--release --target bpfel-unknown-none -Zbuild-std=core".split(' '))
        .args(["--manifest-path", "ebpf/Cargo.toml", "--target-dir"])
        .arg(paths::workspace().join("ebpf/target"))
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

fn linker() -> Result<PathBuf> {
    tools::apt_install(&["llvm-22-dev"])?;
    let folder = tools::cached(&format!("bpf-linker-{LINKER_VERSION}"), |sh| {
        let options = "--locked --no-default-features --features llvm-22 --root .".split(' ');
        Ok(cmd!(sh, "cargo install bpf-linker@{LINKER_VERSION} {options...}")
            .env("LLVM_PREFIX", LLVM)
            .env("PATH", format!("{LLVM}/bin:{}", env::var("PATH")?))
            .run()?)
    })?;
    Ok(folder.join("bin/bpf-linker"))
}
