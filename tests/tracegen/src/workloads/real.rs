//! Debian's builds of real programs, each with a job to do.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use runlag_testkit::guest::debian::Archive;
use runlag_testkit::tools;
use xshell::cmd;

use super::{tricks, versioned};
use crate::run::{Arch, Program};

pub struct Real {
    pub name: &'static str,
    /// Kept out of all tuning, to show how the decoders do on code that they have not met.
    pub is_held_out: bool,
    /// Enough for 5 MB of PT.
    blocks: i32,
    /// With `*` for the architecture's triple.
    path: &'static str,
    /// A word that starts with `@` names a file of the inputs.
    arguments: &'static [&'static str],
}

const fn real(
    name: &'static str,
    million_blocks: i32,
    path: &'static str,
    arguments: &'static [&'static str],
) -> Real {
    Real { name, is_held_out: false, blocks: million_blocks * 1_000_000, path, arguments }
}

pub const PROGRAMS: &[Real] = &[
    real("xz", 26, "usr/bin/xz", &["-T1", "-c", "@words.txt"]),
    real("perl", 14, "usr/bin/perl", &["@index.pl", "@words.txt"]),
    real("sqlite", 10, "usr/bin/sqlite3", &["-init", "@orders.sql", ":memory:", ".quit"]),
    real("sort", 32, "usr/bin/sort", &["--parallel=1", "-f", "-k3,5", "-k1", "@words.txt"]),
    real("cc1", 24, "usr/lib/gcc/*/12/cc1", &["-quiet", "-O2", "@tricks.i", "-o-"]),
    Real { is_held_out: true, ..real("lua", 15, "usr/bin/lua5.4", &["@chains.lua", "@words.txt"]) },
    Real {
        is_held_out: true,
        ..real("jq", 28, "usr/bin/jq", &["-nR", "-f", "@report.jq", "@words.txt"])
    },
];

const PACKAGES: &str = "coreutils cpp-12 jq libc6 libcrypt1 libgmp10 libisl23 libjq1 liblzma5 \
    libmpc3 libmpfr6 libonig5 libreadline8 libsqlite3-0 libtinfo6 libzstd1 lua5.4 perl-base \
    sqlite3 xz-utils zlib1g";

const SCRIPTS: [(&str, &str); 5] = [
    ("index.pl", include_str!("../../workloads/index.pl")),
    ("orders.sql", include_str!("../../workloads/orders.sql")),
    ("chains.lua", include_str!("../../workloads/chains.lua")),
    ("report.jq", include_str!("../../workloads/report.jq")),
    ("tricks.c", tricks::SOURCE),
];

impl Real {
    /// Enough blocks for 5 MB of trace, or on 32-bit Arm for 1 MB.
    pub fn blocks(&self, arch: Arch) -> i32 {
        match arch {
            Arch::X86_64 | Arch::I386 => self.blocks,
            Arch::Arm64 => self.blocks / 2,
            Arch::Arm32 => self.blocks / 6,
        }
    }

    /// The program, which stops after `block_limit` blocks.
    pub fn program(&self, arch: Arch, block_limit: i32) -> Result<Program> {
        let (sysroot, triple) = match arch {
            Arch::Arm64 => (Some(sysroot("arm64")?), "aarch64-linux-gnu"),
            Arch::Arm32 => (Some(sysroot("armhf")?), "arm-linux-gnueabihf"),
            Arch::I386 => (Some(sysroot("i386")?), "i686-linux-gnu"),
            Arch::X86_64 => {
                tools::apt_install(&Vec::from_iter(PACKAGES.split(' ')))?;
                (None, "x86_64-linux-gnu")
            }
        };
        let path = sysroot.clone().unwrap_or("/".into()).join(self.path.replace('*', triple));
        let inputs = inputs()?;
        let argument = |word: &&str| match word.strip_prefix('@') {
            Some(file) => inputs.join(file).into(),
            None => word.into(),
        };
        let arguments = self.arguments.iter().map(argument).collect();
        Ok(Program { arch, path, arguments, sysroot, block_limit })
    }
}

fn sysroot(architecture: &str) -> Result<PathBuf> {
    tools::cached(&versioned(architecture, PACKAGES), |sh| {
        let archive = Archive::open(sh, "bookworm", architecture)?;
        for package in PACKAGES.split(' ') {
            let files = archive.unpack(package)?;
            cmd!(sh, "cp -a {files}/. .").quiet().run()?;
        }
        Ok(cmd!(sh, "find . -maxdepth 1 -name '*.deb' -delete").quiet().run()?)
    })
}

fn inputs() -> Result<PathBuf> {
    tools::apt_install(&["gcc", "libc6-dev"])?;
    tools::cached(&versioned("inputs", SCRIPTS), |sh| {
        for (name, text) in SCRIPTS {
            sh.write_file(name, text)?;
        }
        cmd!(sh, "gcc -E tricks.c -o tricks.i").quiet().run()?;
        Ok(sh.write_file("words.txt", words()?)?)
    })
}

/// Lines of phrases drawn at random from a licence that every Debian system has.
fn words() -> Result<String> {
    let licence = fs::read_to_string("/usr/share/common-licenses/GPL-3")?;
    let words: Vec<_> = licence.split_whitespace().collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut phrase = || words[random.usize(..words.len() - 4)..][..random.usize(1..5)].join(" ");
    Ok((0..40_000).map(|_| [phrase(), phrase(), phrase(), phrase()].join(" ") + "\n").collect())
}
