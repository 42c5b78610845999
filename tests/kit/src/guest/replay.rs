//! Builds the replay PMU of tests/replay, and its workloads. Only guests load it.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::debian::Archive;
use super::{Guest, Kernel};
use crate::{paths, tools};

impl Kernel {
    /// Whether the replay PMU is built for this kernel.
    pub fn has_replay_pmu(self) -> bool {
        self == Self::V6_12 || self == Self::V6_12_ARM64
    }
}

impl Guest {
    /// Puts `replay_pmu.ko`, `workload` and, on x86-64, `stepper.so` in /opt/bin.
    pub fn with_replay_pmu(self) -> Result<Self> {
        let files = Shell::new()?.read_dir(build(self.kernel)?)?;
        Ok(files.into_iter().fold(Self { is_intel: !self.kernel.is_arm64, ..self }, Self::program))
    }
}

/// The kernel's release, and a folder with its headers and this host's build tools for them.
fn headers(kernel: Kernel) -> Result<(String, PathBuf)> {
    let (release, boot_files) = (kernel.uname()?, kernel.fetch()?);
    let folder = tools::cached(&format!("headers-{release}"), |sh| {
        let (version, architecture) =
            release.split_once("-cloud-").context("not a cloud kernel")?;
        let (own, host) =
            (Archive::open(sh, "bookworm", architecture)?, Archive::open(sh, "bookworm", "amd64")?);
        let stale = || {
            format!("Debian has dropped {release}; remove {} to get the next", boot_files.display())
        };
        let parts = [
            own.unpack(&format!("linux-headers-{release}")).with_context(stale)?,
            own.unpack(&format!("linux-headers-{version}-common"))?,
            host.unpack(&format!("linux-kbuild-{version}"))?,
        ];
        let parts = parts.map(|part| part.join("usr"));
        Ok(cmd!(sh, "cp -a {parts...} .").run()?)
    })?;
    Ok((release, folder.join("usr/src")))
}

fn build(kernel: Kernel) -> Result<PathBuf> {
    let (architecture, prefix, compiler): (_, _, &[_]) = match kernel.is_arm64 {
        true => {
            ("arm64", "aarch64-linux-gnu-", &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])
        }
        false => ("x86", "x86_64-linux-gnu-", &["gcc", "libc6-dev"]),
    };
    tools::apt_install(&[compiler, &["libelf1", "make"]].concat())?;
    let (release, headers) = headers(kernel)?;
    let sources = Shell::new()?.read_dir(paths::workspace().join("tests/replay"))?;
    let mut hash = DefaultHasher::new();
    sources.iter().try_for_each(|source| fs::read(source).map(|text| text.hash(&mut hash)))?;
    tools::cached(&format!("replay-{release}-{:08x}", hash.finish() as u32), |sh| {
        let work = sh.create_dir("work")?;
        cmd!(sh, "cp {sources...} {work}").quiet().run()?;
        let version = release.split("-cloud-").next().unwrap_or_default();
        let [common, own] = [&format!("{version}-common"), &release]
            .map(|it| headers.join(format!("linux-headers-{it}")));
        cmd!(sh, "make -s -j2 -C {common} O={own} M={work} ARCH={architecture} CROSS_COMPILE={prefix} CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-g0 modules").run()?;
        let gcc = format!("{prefix}gcc");
        let plain = ["-O0", "-Wall", "-fno-stack-protector", "-Wl,--build-id"];
        let no_red_zone = (!kernel.is_arm64).then_some("-mno-red-zone");
        cmd!(sh, "{gcc} {plain...} {no_red_zone...} -static-pie work/workload.c -o workload")
            .run()?;
        if !kernel.is_arm64 {
            cmd!(sh, "{gcc} -O1 -Wall -mno-red-zone -shared -fPIC -Wl,-z,now work/stepper.c -o stepper.so").run()?;
        }
        sh.copy_file("work/replay_pmu.ko", "replay_pmu.ko")?;
        Ok(sh.remove_path(work)?)
    })
}
