//! Unpacks packages of another Debian release or architecture, without touching the host's apt state.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

/// Package lists of one release and architecture, fetched from the host's own mirror.
pub struct Archive<'a> {
    sh: &'a Shell,
    options: Vec<String>,
    state: tempfile::TempDir,
}

impl<'a> Archive<'a> {
    pub fn open(sh: &'a Shell, release: &str, architecture: &str) -> Result<Self> {
        Self::with_lists("deb", sh, &[release], architecture)
    }

    /// Debian 12's source packages.
    pub fn of_sources(sh: &'a Shell) -> Result<Self> {
        Self::with_lists("deb-src", sh, &["bookworm"], "amd64")
    }

    fn with_lists(kind: &str, sh: &'a Shell, suites: &[&str], architecture: &str) -> Result<Self> {
        let state = tempfile::tempdir()?;
        let root = state.path().display();
        let (debian, mut sources) = (mirror(sh, "Debian")?, String::new());
        for suite in suites {
            sources += &format!("{kind} {debian} {suite} main\n");
        }
        if suites.contains(&"bookworm") {
            // Linux 6.12 reaches Debian 12 through its security suite.
            let security = mirror(sh, "Debian-Security")?;
            sources += &format!("{kind} {security} bookworm-security main\n");
        }
        sh.write_file(state.path().join("sources.list"), sources)?;
        sh.create_dir(state.path().join("lists/partial"))?;
        let options = vec![
            format!("-oDir::Etc::SourceList={root}/sources.list"),
            format!("-oDir::State::Lists={root}/lists"),
            format!("-oDir::Cache={root}"),
            format!("-oAPT::Architecture={architecture}"),
            format!("-oAPT::Architectures={architecture}"),
            "-oDir::Etc::SourceParts=-".into(),
            "-oDir::State::status=/dev/null".into(),
            "-oAPT::Sandbox::User=root".into(),
        ];
        let archive = Self { sh, options, state };
        archive.apt("apt-get").args(["update", "-qq"]).run()?;
        Ok(archive)
    }

    /// The newest package whose name matches: point releases rename kernel packages.
    pub fn newest(&self, pattern: &str) -> Result<String> {
        let found = self.apt("apt-cache").args(["search", "--names-only", pattern]).read()?;
        let sorted = cmd!(self.sh, "sort --version-sort").stdin(found).read()?;
        let name = sorted.lines().last().and_then(|line| line.split(' ').next());
        Ok(name.with_context(|| format!("no package matches {pattern}"))?.to_owned())
    }

    /// Unpacks `package` into a folder that lasts as long as this archive.
    pub fn unpack(&self, package: &str) -> Result<PathBuf> {
        let folder = self.sh.create_dir(self.state.path().join(package))?;
        let _inside = self.sh.push_dir(&folder);
        self.apt("apt-get").args(["download", "-qq", package]).run()?;
        let debs = self.sh.read_dir(&folder)?;
        cmd!(self.sh, "dpkg --extract {debs...} {folder}").quiet().run()?;
        Ok(folder)
    }

    /// Puts the files of a source package, given as `NAME=VERSION`, in `folder`.
    pub fn download_source(&self, package: &str, folder: &Path) -> Result<()> {
        let _inside = self.sh.push_dir(folder);
        let download = ["source", "-qq", "--download-only", "--only-source", package];
        Ok(self.apt("apt-get").args(download).run()?)
    }

    /// Unpacks into the shell's folder the backports of `packages`, and of their dependencies those
    /// that this host lacks.
    pub fn unpack_backports(sh: &'a Shell, packages: &[&str]) -> Result<()> {
        let archive = Self::with_lists("deb", sh, &["bookworm", "bookworm-backports"], "amd64")?;
        let downloads = sh.create_dir(archive.state.path().join("archives/partial"))?;
        archive
            .apt("apt-get")
            .args(["-oDir::State::status=/var/lib/dpkg/status", "-oDebug::NoLocking=true"])
            .args("install -qqy --download-only --reinstall --no-install-recommends".split(' '))
            .args(["--target-release", "bookworm-backports"])
            .args(packages)
            .run()?;
        for file in sh.read_dir(downloads.with_file_name(""))? {
            if file.extension().is_some_and(|extension| extension == "deb") {
                cmd!(sh, "dpkg --extract {file} .").quiet().run()?;
            }
        }
        Ok(())
    }

    fn apt(&self, program: impl AsRef<Path>) -> Cmd<'a> {
        self.sh.cmd(program).args(&self.options).quiet()
    }
}

pub(super) fn mirror(sh: &Shell, label: &str) -> Result<String> {
    let filter = format!("Label: {label}");
    let configured = || -> Result<Option<String>> {
        let uris = cmd!(sh, "apt-get indextargets --format '$(REPO_URI)' {filter}").read()?;
        Ok(uris.lines().next().map(str::to_owned))
    };
    if configured()?.is_none() {
        tools::apt_update(sh)?;
    }
    configured()?.with_context(|| format!("apt has no {label} source; guests need a Debian host"))
}
