//! Runs a program under QEMU with the plugin.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use runlag_testkit::tools;

use super::log::{self, format};
use super::{Arch, Run};

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libplugin.so"));

pub struct Program {
    pub arch: Arch,
    pub path: PathBuf,
    pub arguments: Vec<OsString>,
    /// Where the dynamic loader and libraries of a foreign architecture are.
    pub sysroot: Option<PathBuf>,
    /// The program is stopped soon after executing this many blocks.
    pub block_limit: i32,
}

impl Arch {
    pub fn emulator(self) -> &'static str {
        match self {
            Arch::X86_64 => "/usr/bin/qemu-x86_64",
            Arch::I386 => "/usr/bin/qemu-i386",
            Arch::Arm64 => "/usr/bin/qemu-aarch64",
            Arch::Arm32 => "/usr/bin/qemu-arm",
        }
    }

    fn cpu_model(self) -> &'static str {
        match self {
            Arch::X86_64 => "max",
            // With XSAVE, QEMU 7.2 overwrites part of a 32-bit signal frame.
            Arch::I386 => "max,xsave=off",
            // The default computes pointer authentication codes with a slow cipher.
            Arch::Arm64 => "max,pauth-impdef=on,sve=off",
            Arch::Arm32 => "cortex-a15",
        }
    }
}

impl Program {
    pub fn run(&self) -> Result<Run> {
        tools::apt_install(&["qemu-user"])?;
        let folder = tempfile::tempdir()?;
        let (plugin, log) = (folder.path().join("plugin.so"), folder.path().join(format::LOG));
        fs::write(&plugin, PLUGIN)?;
        fs::write(&log, [])?;
        let counters = [0, self.block_limit].map(i32::to_le_bytes);
        fs::write(folder.path().join(format::COUNTERS), counters.as_flattened())?;
        // Settings travel in the environment, so that a program that runs QEMU again is followed.
        let result = Command::new(self.arch.emulator())
            .arg(&self.path)
            .args(&self.arguments)
            .current_dir(folder.path())
            .env_clear()
            .env("QEMU_PLUGIN", &plugin)
            .env("QEMU_RAND_SEED", "1")
            .env("QEMU_CPU", self.arch.cpu_model())
            .envs(self.sysroot.iter().map(|root| ("QEMU_LD_PREFIX", root)))
            // The host's cache of libraries may name another build of a 32-bit libc.
            .envs((self.arch == Arch::I386).then_some(("QEMU_SET_ENV", "LD_LIBRARY_PATH=/lib")))
            .env(format::FOLDER_VARIABLE, folder.path())
            .output()?;
        let messages = String::from_utf8_lossy(&result.stderr);
        ensure!(result.status.success(), "{:?}: {}: {messages}", self.path, result.status);
        let run = log::read(self.arch, &fs::read(log)?)
            .with_context(|| format!("following {:?}", self.path))?;
        Ok(Run { output: result.stdout, ..run })
    }
}
