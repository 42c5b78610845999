//! The kernels that runlag is tested on.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::debian::Archive;
use crate::tools;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub name: &'static str,
    release: &'static str,
    package_pattern: &'static str,
    pub is_arm64: bool,
}

impl Kernel {
    pub const V5_10: Self = Self {
        name: "5.10",
        release: "bullseye",
        package_pattern: r"^linux-image-5\.10\..*-cloud-amd64-unsigned$",
        is_arm64: false,
    };
    pub const V6_1: Self = Self {
        name: "6.1",
        release: "bookworm",
        package_pattern: r"^linux-image-6\.1\..*-cloud-amd64-unsigned$",
        is_arm64: false,
    };
    pub const V6_12: Self = Self {
        name: "6.12",
        package_pattern: r"^linux-image-6\.12\..*-cloud-amd64-unsigned$",
        ..Self::V6_1
    };
    pub const V6_12_RT: Self = Self {
        name: "6.12-rt",
        package_pattern: r"^linux-image-6\.12\..*-rt-amd64-unsigned$",
        ..Self::V6_1
    };
    pub const V6_12_ARM64: Self = Self {
        name: "6.12-arm64",
        package_pattern: r"^linux-image-6\.12\..*-cloud-arm64-unsigned$",
        is_arm64: true,
        ..Self::V6_1
    };
    pub const ALL: [Self; 5] =
        [Self::V6_12, Self::V5_10, Self::V6_1, Self::V6_12_RT, Self::V6_12_ARM64];

    /// A folder with `vmlinuz` and a `busybox` for the same architecture.
    pub fn fetch(self) -> Result<PathBuf> {
        tools::cached(&format!("kernel-{}", self.name), |sh| {
            let architecture = if self.is_arm64 { "arm64" } else { "amd64" };
            let archive = Archive::open(sh, self.release, architecture)?;
            let boot = archive.unpack(&archive.newest(self.package_pattern)?)?.join("boot");
            let image = sh.read_dir(boot)?.into_iter().find(|file| {
                file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz"))
            });
            sh.copy_file(image.context("the kernel package has no vmlinuz")?, "vmlinuz")?;
            Ok(sh.copy_file(archive.unpack("busybox-static")?.join("bin/busybox"), "busybox")?)
        })
    }

    /// As `uname -r` has it. Only for the cloud kernels of 6.12.
    pub(super) fn uname(self) -> Result<String> {
        let (sh, image) = (Shell::new()?, self.fetch()?.join("vmlinuz"));
        let pattern = r"6\.12\.[0-9]+[-+a-z0-9.]*-cloud-a(md|rm)64";
        let found = cmd!(sh, "grep -aoE -m1 {pattern} {image}").quiet().read()?;
        Ok(found.lines().next().context("vmlinuz names no release")?.into())
    }

    /// One of its modules, such as `fs/overlayfs/overlay`. Only for 6.12 on x86-64.
    pub fn module(self, path: &str) -> Result<PathBuf> {
        let (uname, name) = (self.uname()?, path.rsplit('/').next().unwrap_or(path));
        let folder = tools::cached(&format!("module-{uname}-{name}"), |sh| {
            let archive = Archive::open(sh, self.release, "amd64")?;
            let package = archive.unpack(&format!("linux-image-{uname}-unsigned"))?;
            let pattern = format!("*/kernel/{path}.ko.xz");
            cmd!(sh, "find {package} -path {pattern} -exec cp '{}' . ;").quiet().run()?;
            Ok(cmd!(sh, "unxz {name}.ko.xz").quiet().run()?)
        })?;
        Ok(folder.join(format!("{name}.ko")))
    }
}
