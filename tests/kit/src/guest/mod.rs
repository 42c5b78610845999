//! Runs a shell script as root in an emulated guest, and brings back the files that it writes.

pub mod debian;
mod kernel;
mod replay;
mod systemd;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tempfile::TempDir;
use xshell::{Shell, cmd};

pub use kernel::Kernel;

use crate::tools;

const KERNEL_OPTIONS: &str = "systemd.mask=getty.target quiet panic=-1 oops=panic mitigations=off \
                              preempt=full cryptomgr.notests";

const QEMU_PACKAGES: [&str; 5] =
    ["qemu-system-arm", "qemu-system-common", "qemu-system-data", "qemu-system-x86", "seabios"];

pub struct Guest {
    kernel: Kernel,
    cpus: u32,
    timeout: Duration,
    kernel_options: &'static str,
    programs: Vec<PathBuf>,
    /// perf records PT only on an Intel CPU.
    is_intel: bool,
    /// An archive of the root file system to switch to.
    debian: Option<PathBuf>,
}

/// What a script that succeeded left behind.
pub struct Finished {
    pub console: String,
    /// The guest's `/out`, which is the script's working directory.
    pub out: TempDir,
}

impl Guest {
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            cpus: 2,
            timeout: Duration::from_secs(600),
            kernel_options: "",
            programs: Vec::new(),
            is_intel: false,
            debian: None,
        }
    }

    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Adds to the kernel's command line.
    pub fn kernel_options(self, kernel_options: &'static str) -> Self {
        Self { kernel_options, ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Copies a program and its libraries to the same paths in the guest, and puts it on `PATH`.
    /// For arm64 it must be linked statically.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.programs.push(path.into());
        self
    }

    /// Boots, runs `script` under busybox's `sh -e`, and powers off. No cgroups are mounted.
    pub fn run(&self, script: &str) -> Result<Finished> {
        tools::apt_install(&["cpio"])?;
        let boot_files = self.kernel.fetch()?;
        let work = tempfile::tempdir()?;
        let sh = Shell::new()?;
        sh.change_dir(work.path());
        self.pack_initramfs(&sh, &boot_files, script)?;

        let log = File::create(work.path().join("console"))?;
        let qemu = self.qemu(&boot_files)?.current_dir(&work).stdout(log).status()?;
        let console = String::from_utf8_lossy(&sh.read_binary_file("console")?).replace('\r', "");
        let name = self.kernel.name;
        ensure!(qemu.success(), "guest {name} hung, or QEMU failed ({qemu}):\n{console}");

        let out = tempfile::tempdir()?;
        let out_path = out.path();
        cmd!(sh, "tar -xzf files -C {out_path}").quiet().ignore_status().run()?;
        match fs::read_to_string(out_path.join(".status")).as_deref().map(str::trim) {
            Ok("0") => Ok(Finished { console, out }),
            Ok(status) => bail!("{console}\nthe script in guest {name} exited with {status}"),
            Err(_) => bail!("{console}\nguest {name} stopped before its script ended"),
        }
    }

    fn pack_initramfs(&self, sh: &Shell, boot_files: &Path, script: &str) -> Result<()> {
        let root = sh.create_dir("root")?;
        let _inside = sh.push_dir(&root);
        sh.copy_file(boot_files.join("busybox"), sh.create_dir("bin")?)?;
        sh.write_file("init", include_str!("init.sh"))?;
        sh.write_file("session", include_str!("session.sh"))?;
        sh.write_file("script", script)?;
        self.debian.iter().try_for_each(|archive| sh.copy_file(archive, "debian.tar"))?;
        sh.create_dir("opt/bin")?;
        for program in &self.programs {
            cmd!(sh, "cp -L --parents {program} .").quiet().run()?;
            cmd!(sh, "ln -s {program} opt/bin/").quiet().run()?;
            tools::copy_libraries(sh, program, &root)?;
        }
        cmd!(sh, "chmod -R a+rx .").quiet().run()?;
        let files = cmd!(sh, "find .").read()?;
        Ok(cmd!(sh, "cpio -o -H newc -R 0:0 --quiet -O ../initramfs").stdin(files).quiet().run()?)
    }

    fn qemu(&self, boot_files: &Path) -> Result<Command> {
        // Before 8.1, QEMU can keep running code that the kernel has patched, and the guest hangs.
        // It is only unpacked, because installing it would remove a qemu-utils of any other version.
        let root = tools::cached("qemu-backports", |sh| {
            debian::Archive::unpack_backports(sh, &QEMU_PACKAGES)
        })?;
        let libraries = ["usr/lib", "lib"].map(|folder| root.join(folder).join("x86_64-linux-gnu"));
        let (program, machine, ports) = if self.kernel.is_arm64 {
            (
                "qemu-system-aarch64",
                "-M virt,gic-version=3 -cpu cortex-a72 -device pci-serial,chardev=files",
                "console=ttyAMA0 files_port=/dev/ttyS0",
            )
        } else {
            (
                "qemu-system-x86_64",
                "-device isa-serial,chardev=files,index=1",
                "console=ttyS0 files_port=/dev/ttyS1 tsc=reliable no_timer_check",
            )
        };
        // Taking turns, a CPU that spins gives way to the one that it waits for.
        let accelerator = if self.cpus > 8 { "tcg,thread=single" } else { "tcg" };
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", &self.timeout.as_secs().to_string()])
            .arg(root.join("usr/bin").join(program))
            .args(machine.split_whitespace())
            .args(
                ["qemu", "seabios"]
                    .iter()
                    .flat_map(|firmware| ["-L".into(), root.join("usr/share").join(firmware)]),
            )
            .env("QEMU_MODULE_DIR", libraries[0].join("qemu"))
            .env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?)
            .args(["-accel", accelerator])
            .args("-m 6G -nodefaults -nic none -display none -no-reboot".split(' '))
            .args("-serial stdio -chardev file,id=files,path=files -initrd initramfs".split(' '))
            .args(self.is_intel.then_some(["-cpu", "qemu64,vendor=GenuineIntel"]).iter().flatten())
            .args(["-smp", &self.cpus.to_string()])
            .args(["-append", &format!("{ports} {KERNEL_OPTIONS} {}", self.kernel_options)])
            .arg("-kernel")
            .arg(boot_files.join("vmlinuz"))
            .stdin(Stdio::null());
        Ok(qemu)
    }
}
