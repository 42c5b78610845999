//! What building for other targets needs beyond stable Rust.

use std::path::PathBuf;

use anyhow::{Context, Result};
use runlag_testkit::tools;
use xshell::{Cmd, Shell, cmd};

/// The toolchain that builds the committed eBPF object. Its LLVM must match the linker's.
pub const EBPF_TOOLCHAIN: &str = "1.95.0";

/// `cargo`, without the variables that describe this package. Some build scripts watch those, and
/// would run again whenever a build by hand followed one from here.
pub fn cargo(sh: &Shell) -> Cmd<'_> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names
        .filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        .fold(sh.cmd("cargo"), Cmd::env_remove)
}

/// `rustc`'s version, such as "1.95.0".
pub fn version(sh: &Shell) -> Result<String> {
    let banner = cmd!(sh, "rustc --version").read()?;
    Ok(banner.split(' ').nth(1).context("rustc printed no version")?.to_owned())
}

/// The standard library's source: from rustup or, where it cannot download, from conda-forge.
pub fn library_source(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let installed = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY);
    let add = cmd!(sh, "rustup component add rust-src").quiet().ignore_stderr();
    if installed.exists() || add.run().is_ok() {
        return Ok(installed);
    }
    let version = version(sh)?;
    let cached = tools::cached(&format!("rust-library-{version}"), |sh| {
        cmd!(sh, "micromamba create -qy -p ./env -c conda-forge --no-deps rust-src={version}")
            .run()
            .context("neither rustup nor micromamba could install rust-src")
    })?;
    Ok(cached.join("env").join(LIBRARY))
}

/// `cargo`, set up to build the standard library from source on a stable toolchain.
pub fn cargo_with_build_std(sh: &Shell) -> Result<Cmd<'_>> {
    let source = library_source(sh)?;
    Ok(cargo(sh).env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", source))
}

/// `cargo`, able to build for `target` even where rustup cannot add it.
pub fn cargo_for<'a>(sh: &'a Shell, target: &str) -> Result<Cmd<'a>> {
    if cmd!(sh, "rustup target add {target}").quiet().ignore_stderr().run().is_ok() {
        return Ok(cargo(sh));
    }
    Ok(cargo_with_build_std(sh)?.arg("-Zbuild-std=std"))
}
