//! The programs that are traced.

pub mod real;
pub mod tricks;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;
use runlag_testkit::tools;
use xshell::cmd;

use crate::run::Arch;

/// Compiles `sources`, of which the first is the main file, once for each content and set of flags.
pub(crate) fn compile(
    arch: Arch,
    name: &str,
    sources: &[(&str, &str)],
    flags: &[&str],
) -> Result<PathBuf> {
    let (compiler, packages) = match arch {
        Arch::X86_64 => ("gcc", ["gcc", "libc6-dev"]),
        Arch::I386 => ("i686-linux-gnu-gcc", ["gcc-i686-linux-gnu", "libc6-dev-i386-cross"]),
        Arch::Arm64 => {
            ("aarch64-linux-gnu-gcc", ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])
        }
        Arch::Arm32 => {
            ("arm-linux-gnueabihf-gcc", ["gcc-arm-linux-gnueabihf", "libc6-dev-armhf-cross"])
        }
    };
    tools::apt_install(&packages)?;
    let folder = tools::cached(&versioned(name, (compiler, sources, flags)), |sh| {
        for (file, text) in sources {
            sh.write_file(file, text)?;
        }
        let main = sources[0].0;
        Ok(cmd!(sh, "{compiler} -O2 -Wall {main} -o {name} {flags...}").quiet().run()?)
    })?;
    Ok(folder.join(name))
}

/// A cache folder's name that changes with `contents`.
pub fn versioned(name: &str, contents: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    contents.hash(&mut hasher);
    format!("tracegen-{name}-{:08x}", hasher.finish() as u32)
}

/// The libraries that come with the cross compiler.
fn cross_sysroot(arch: Arch) -> Option<&'static Path> {
    match arch {
        Arch::X86_64 => None,
        Arch::I386 => Some("/usr/i686-linux-gnu".as_ref()),
        Arch::Arm64 => Some("/usr/aarch64-linux-gnu".as_ref()),
        Arch::Arm32 => Some("/usr/arm-linux-gnueabihf".as_ref()),
    }
}
