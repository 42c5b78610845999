//! `cargo xtask dist`: static binaries, packages, a container image, their source and checksums.

mod debian;
mod image;
mod notices;
mod rpm;
mod service;
mod sources;

use std::env;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use runlag_testkit::tools;
use xshell::{Cmd, Shell, cmd};

use self::notices::Notices;
use crate::build::{self, Architecture};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOCUMENTS: &str = "usr/share/doc/runlag";

#[derive(clap::Args)]
pub struct Options {
    /// The architectures to build for
    #[arg(long, value_delimiter = ',', default_value = "amd64,arm64")]
    arch: Vec<Architecture>,
    /// Build nothing, and pack this x86-64 binary
    #[arg(long, value_name = "PATH", conflicts_with = "arch")]
    binary: Option<PathBuf>,
    /// Where to put the files
    #[arg(long, value_name = "DIR", default_value = "target/dist")]
    out: PathBuf,
    /// Leave out the source of glibc and runlag, which must go with any file that you pass on
    #[arg(long)]
    no_sources: bool,
}

/// What every form of the release holds, for one architecture.
struct Payload {
    architecture: Architecture,
    /// A root file system with the binary and its licences.
    root: PathBuf,
    /// Debian's version of the C library in the binary.
    glibc: String,
    notices: Notices,
}

impl Payload {
    fn new(sh: &Shell, architecture: Architecture, binary: &Path, work: &Path) -> Result<Self> {
        let root = work.join(architecture.name());
        install(sh, "755", binary, &root.join("usr/bin/runlag"))?;
        let glibc = sources::glibc_version(sh, architecture)?;
        let notices = Notices::collect(sh, architecture, &glibc)?;
        notices.write_into(sh, &root.join(DOCUMENTS))?;
        Ok(Self { architecture, root, glibc, notices })
    }

    /// Runs the binary, under emulation if it is foreign.
    fn runlag<'a>(&self, sh: &'a Shell) -> Result<Cmd<'a>> {
        let (binary, machine) = (self.root.join("usr/bin/runlag"), self.architecture.machine());
        if machine == env::consts::ARCH {
            return Ok(sh.cmd(binary).quiet());
        }
        tools::apt_install(&["qemu-user"])?;
        Ok(cmd!(sh, "qemu-{machine} {binary}").quiet())
    }

    /// A copy of the root for one form to add to.
    fn copy(&self, sh: &Shell, form: &str) -> Result<PathBuf> {
        let (root, copy) = (&self.root, self.root.with_extension(form));
        cmd!(sh, "cp --archive --link {root} {copy}").quiet().run()?;
        Ok(copy)
    }
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    // First, as the C libraries are rebuilt whenever the date below changes.
    let binaries = binaries(sh, options)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // dpkg-deb reads this too. With it set, the same binaries give the same files.
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs().to_string();
    sh.set_var("SOURCE_DATE_EPOCH", sh.var("SOURCE_DATE_EPOCH").unwrap_or(now));
    let (work, out) = (sh.create_temp_dir()?, sh.create_dir(&options.out)?);

    let (mut payloads, mut files) = (Vec::new(), Vec::new());
    for (architecture, binary) in binaries {
        let payload = Payload::new(sh, architecture, &binary, work.path())?;
        let banner = payload.runlag(sh)?.arg("--version").read()?;
        ensure!(banner == format!("runlag {VERSION}"), "{} is {banner}", binary.display());
        let name = format!("runlag-{VERSION}-linux-{}", architecture.name());
        install(sh, "755", &binary, &out.join(&name))?;
        let notices = format!("{name}.LICENSES.txt");
        sh.write_file(out.join(&notices), payload.notices.as_one_text())?;
        files.extend([name, notices]);
        files.extend([debian::pack(sh, &payload, &out)?, rpm::pack(sh, &payload, &out)?]);
        payloads.push(payload);
    }
    files.push(image::pack(sh, &payloads, work.path(), &out)?);
    if !options.no_sources {
        files.extend(sources::pack(sh, &payloads, work.path(), &out)?);
    }

    let _inside = sh.push_dir(&out);
    let sums = cmd!(sh, "sha256sum {files...}").quiet().read()?;
    sh.write_file("SHA256SUMS", format!("{sums}\n"))?;
    println!("In {}:\n{sums}", out.display());
    Ok(())
}

fn binaries(sh: &Shell, options: &Options) -> Result<Vec<(Architecture, PathBuf)>> {
    if let Some(binary) = &options.binary {
        return Ok(vec![(Architecture::Amd64, binary.clone())]);
    }
    let chosen = [Architecture::Amd64, Architecture::Arm64].into_iter();
    let chosen = chosen.filter(|architecture| options.arch.contains(architecture));
    chosen.map(|architecture| Ok((architecture, build::release(sh, architecture)?))).collect()
}

/// From the variables that Debian's own tools read.
fn maintainer(sh: &Shell) -> Option<String> {
    Some(format!("{} <{}>", sh.var("DEBFULLNAME").ok()?, sh.var("DEBEMAIL").ok()?))
}

/// sudo's PATH has neither cargo nor the rustc that it asks.
fn cargo(sh: &Shell) -> Cmd<'_> {
    let cargo = Path::new(env!("CARGO"));
    sh.cmd(cargo).env("RUSTC", cargo.with_file_name("rustc"))
}

/// The time that every packed file has.
fn date(sh: &Shell) -> Result<SystemTime> {
    let seconds = sh.var("SOURCE_DATE_EPOCH")?.parse().context("SOURCE_DATE_EPOCH")?;
    Ok(SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(seconds))
}

fn install(sh: &Shell, mode: &str, from: impl AsRef<Path>, to: &Path) -> Result<()> {
    let from = from.as_ref();
    Ok(cmd!(sh, "install -D --mode {mode} {from} {to}").quiet().run()?)
}

fn write_gzipped(sh: &Shell, path: &Path, text: &str) -> Result<()> {
    let gzip = cmd!(sh, "gzip --best --no-name").stdin(text).quiet().output()?;
    Ok(sh.write_file(path, gzip.stdout)?)
}

/// Nothing in the archive depends on who makes it, or when.
fn tar(sh: &Shell, folder: &Path, archive: &Path) -> Result<()> {
    let entries = sh.read_dir(folder)?;
    let names = entries.iter().filter_map(|entry| entry.file_name());
    let time = format!("--mtime=@{}", sh.var("SOURCE_DATE_EPOCH")?);
    let plain = "--format=gnu --sort=name --owner=0 --group=0 --numeric-owner".split(' ');
    Ok(cmd!(sh, "tar {plain...} {time} -cf {archive} -C {folder} {names...}").quiet().run()?)
}
