//! Installs reference tools on first use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::paths;

/// Runs `program` as root, through sudo when this process is not. Keeps the environment, which says
/// where the tools and the public recordings are.
pub fn as_root<'a>(sh: &'a Shell, program: impl AsRef<Path>) -> Result<Cmd<'a>> {
    let program = program.as_ref();
    Ok(if is_root()? { sh.cmd(program) } else { cmd!(sh, "sudo --preserve-env {program}") })
}

pub fn is_root() -> Result<bool> {
    use std::os::unix::fs::MetadataExt;
    Ok(fs::metadata("/proc/self")?.uid() == 0)
}

/// Copies the shared libraries that a program loads to the same paths under `root`.
pub fn copy_libraries(sh: &Shell, program: &Path, root: &Path) -> Result<()> {
    // It fails for a static program, which has none.
    let listed = cmd!(sh, "ldd {program}").ignore_status().ignore_stderr().read()?;
    for library in listed.split_whitespace().filter(|word| word.starts_with('/')) {
        cmd!(sh, "cp -L --parents {library} {root}").quiet().run()?;
    }
    Ok(())
}

pub fn apt_update(sh: &Shell) -> Result<()> {
    Ok(as_root(sh, "apt-get")?.args(["update", "-qq"]).run()?)
}

/// Installs those of the Debian packages that are missing. Fails rather than remove another.
pub fn apt_install(packages: &[&str]) -> Result<()> {
    let sh = Shell::new()?;
    let _lock = lock("apt")?;
    let format = "${Package} ${db:Status-Status}\n";
    let known = cmd!(sh, "dpkg-query --show --showformat {format} {packages...}")
        .ignore_status()
        .ignore_stderr()
        .read()
        .with_context(|| format!("tools come from Debian 12 packages: {packages:?}"))?;
    let is_installed = |name: &str| known.lines().any(|line| line == format!("{name} installed"));
    let missing: Vec<_> = packages.iter().filter(|name| !is_installed(name)).collect();
    if !missing.is_empty() {
        apt_update(&sh)?;
        as_root(&sh, "env")?
            .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qqy"])
            .args(["--no-install-recommends", "--no-remove"])
            .args(missing)
            .run()?;
    }
    Ok(())
}

/// The cache folder `name`, which `make` fills once. A failed or interrupted `make` leaves nothing.
///
/// `make` gets a shell whose working directory is the folder under construction.
pub fn cached(name: &str, make: impl FnOnce(&Shell) -> Result<()>) -> Result<PathBuf> {
    let folder = paths::cache().join(name);
    let _lock = lock(name)?;
    if !folder.exists() {
        let draft = tempfile::tempdir_in(paths::cache())?;
        let sh = Shell::new()?;
        sh.change_dir(draft.path());
        make(&sh).with_context(|| format!("preparing {name}"))?;
        fs::rename(draft.keep(), &folder)?;
    }
    Ok(folder)
}

fn lock(name: &str) -> Result<File> {
    fs::create_dir_all(paths::cache())?;
    let file = File::create(paths::cache().join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// perf 6.12 with CoreSight support. Older versions print no delay for preempted tasks.
pub fn perf() -> Result<PathBuf> {
    apt_install(&[
        "bison",
        "flex",
        "g++",
        "libdw-dev",
        "libelf-dev",
        "libopencsd-dev",
        "libtraceevent-dev",
        "libzstd-dev",
        "linux-source-6.12",
        "make",
        "pkg-config",
        "python3",
        "xz-utils",
    ])?;
    let folder = cached("perf-6.12", |sh| {
        let parts = ["tools", "scripts", "include", "arch", "lib", "kernel/bpf", "Makefile"]
            .map(|part| format!("linux-source-6.12/{part}"));
        cmd!(sh, "tar xf /usr/src/linux-source-6.12.tar.xz {parts...}").run()?;
        let jobs = format!("-j{}", std::thread::available_parallelism()?);
        let options = [
            "CORESIGHT=1",
            "WERROR=0",
            "NO_JEVENTS=1",
            "NO_LIBBPF=1",
            "NO_LIBPERL=1",
            "NO_LIBPYTHON=1",
            "NO_LIBLLVM=1",
            "NO_SLANG=1",
            "NO_JVMTI=1",
            "NO_LIBUNWIND=1",
            "NO_LIBCRYPTO=1",
            "NO_LIBDEBUGINFOD=1",
            "NO_SHELLCHECK=1",
        ];
        cmd!(sh, "make -s {jobs} -C linux-source-6.12/tools/perf {options...} perf").run()?;
        sh.copy_file("linux-source-6.12/tools/perf/perf", "perf")?;
        Ok(sh.remove_path("linux-source-6.12")?)
    })?;
    Ok(folder.join("perf"))
}
