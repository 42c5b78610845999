//! What `cargo xtask dist` makes of the binary under test, as other tools see it.

mod cluster;
mod installed;
mod licences;
mod rpm;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use runlag_testkit::{binary, paths, tools};
use serde_json::{Value, json};
use xshell::{Shell, TempDir, cmd};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

fn runlag() -> PathBuf {
    binary::chosen().map_or_else(|| Path::new(XTASK).with_file_name("runlag"), Into::into)
}

/// The folder of the files, which are made once.
fn dist() -> &'static Path {
    static OUT: LazyLock<PathBuf> = LazyLock::new(|| {
        let (sh, runlag) = (Shell::new().unwrap(), runlag());
        let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dist");
        sh.remove_path(&out).unwrap();
        let dist = cmd!(sh, "{XTASK} dist --binary {runlag} --out {out} --no-sources");
        let dist = dist.env_remove("DEBFULLNAME").env_remove("DEBEMAIL");
        dist.env("DPKG_DEB_COMPRESSOR_LEVEL", "0").run().unwrap();
        out
    });
    &OUT
}

fn package() -> PathBuf {
    dist().join(format!("runlag_{VERSION}_amd64.deb"))
}

/// A shell in an empty folder.
fn scratch() -> Result<(Shell, TempDir)> {
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    Ok((sh, folder))
}

#[test]
#[ignore = "needs Debian's tools: cargo xtask test"]
fn the_checksums_cover_every_file() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(dist());
    let checked = cmd!(sh, "sha256sum --check --strict SHA256SUMS").read()?;
    assert_eq!((checked.lines().count(), sh.read_dir(".")?.len()), (5, 6));
    Ok(())
}

#[test]
#[ignore = "needs Debian's tools: cargo xtask test"]
fn the_package_documents_and_completes_every_command() -> Result<()> {
    let ((sh, _folder), package) = (scratch()?, package());
    cmd!(sh, "dpkg-deb --raw-extract {package} root").run()?;
    sh.change_dir("root");
    cmd!(sh, "md5sum --check --quiet DEBIAN/md5sums").run()?;

    let help = cmd!(sh, "usr/bin/runlag --help").read()?;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = listed.map_while(|line| line.split_whitespace().next());
    let commands = Vec::from_iter(commands.filter(|&command| command != "help"));
    assert!(commands.contains(&"explain"), "{help}");
    let complete = "source usr/share/bash-completion/completions/runlag
                    COMP_WORDS=(runlag \"$1\" --hel) COMP_CWORD=2; _runlag runlag --hel \"$1\"
                    echo ${COMPREPLY[@]}";
    for command in commands {
        let page = cmd!(sh, "zcat usr/share/man/man1/runlag-{command}.1.gz").read()?;
        assert!(page.contains(".SH OPTIONS"), "{page}");
        assert_eq!(cmd!(sh, "bash -c {complete} - {command}").read()?, "--help", "{command}");
    }
    Ok(())
}

#[test]
#[ignore = "needs Debian's tools: cargo xtask test"]
fn every_example_in_the_configuration_file_is_a_setting() -> Result<()> {
    let ((sh, _folder), runlag) = (scratch()?, runlag());
    let shipped = sh.read_file(paths::workspace().join("deploy/systemd/runlag.toml"))?;
    let is_example = |line: &&str| line.starts_with(char::is_alphabetic);
    let examples = shipped.lines().filter_map(|line| line.strip_prefix('#')).filter(is_example);
    let examples = Vec::from_iter(examples);
    // Keys are checked in alphabetical order, so the last one stops the agent once the rest pass.
    sh.write_file("file", examples.join("\n") + "\nzzz = 1")?;
    let message = cmd!(sh, "{runlag} agent --config file").ignore_status().read_stderr()?;
    assert!(examples.len() > 3 && message.contains("zzz: no such setting"), "{message}");
    Ok(())
}

#[test]
#[ignore = "needs Debian's tools: cargo xtask test"]
fn systemd_rates_the_unit_well_in_every_tier() -> Result<()> {
    tools::apt_install(&["systemd"])?;
    let ((sh, _folder), package) = (scratch()?, package());
    cmd!(sh, "dpkg-deb --extract {package} .").run()?;
    let (root, mut ratings) = (sh.current_dir(), Vec::new());
    for tier in ["metrics", "stacks", "trace"] {
        let drop_in = sh.read_file(format!("usr/share/runlag/tiers/{tier}.conf"));
        sh.write_file(
            "etc/systemd/system/runlag.service.d/tier.conf",
            drop_in.unwrap_or_default(),
        )?;
        let report =
            cmd!(sh, "systemd-analyze security --offline=true --root={root} runlag.service")
                .read()?;
        let rating = report.rsplit_once(": ").and_then(|(_, rest)| rest.split(' ').next());
        ratings.push(rating.context(report.clone())?.parse::<f32>()?);
    }
    println!("{ratings:?}");
    assert!(ratings[0] < ratings[1] && ratings.iter().all(|&rating| rating <= 3.0), "{ratings:?}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn the_image_unpacks_to_a_root_with_the_agent_on_its_path() -> Result<()> {
    tools::apt_install(&["skopeo", "umoci"])?;
    let (sh, _folder) = scratch()?;
    let archive = dist().join(format!("runlag-{VERSION}.oci.tar"));
    cmd!(sh, "skopeo copy --quiet oci-archive:{archive}:{VERSION} oci:image:own").run()?;
    cmd!(sh, "umoci unpack --image image:own bundle").run()?;
    let process = &serde_json::from_str::<Value>(&sh.read_file("bundle/config.json")?)?["process"];
    assert_eq!(process["args"], json!(["/usr/bin/runlag", "agent"]));
    assert_eq!(process["env"][0], "PATH=/usr/bin");
    assert!(sh.path_exists("bundle/rootfs/usr/share/doc/runlag/LICENSE-glibc"));

    let inside =
        cmd!(sh, "/usr/sbin/chroot bundle/rootfs runlag --version").env("PATH", "/usr/bin");
    assert_eq!(inside.read()?, format!("runlag {VERSION}"));
    Ok(())
}

#[test]
#[ignore = "needs Debian's tools: cargo xtask test"]
fn slow_lintian_finds_no_fault() -> Result<()> {
    tools::apt_install(&["lintian"])?;
    let (sh, package) = (Shell::new()?, package());
    // Only a release's binary is static, and only DEBEMAIL gives the maintainer an address.
    let excused =
        ["missing-dependency-on-libc", "malformed-contact", "bogus-mail-host-in-debian-changelog"];
    let excused = format!("--suppress-tags={}", excused.join(","));
    Ok(cmd!(sh, "lintian --allow-root --fail-on error,warning {excused} {package}").run()?)
}
