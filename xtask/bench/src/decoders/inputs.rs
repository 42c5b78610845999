//! The recordings that are timed: generated once, and cached.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::{paths, tools};
use runlag_tracegen::scenarios::Scenario;
use runlag_tracegen::workloads::real::PROGRAMS;
use runlag_tracegen::workloads::versioned;
use runlag_tracegen::{SOURCE_HASH, peers};

pub struct Input {
    /// Its name in tables.
    pub label: String,
    /// Holds what the peers read.
    pub folder: PathBuf,
    /// What runlag reads.
    pub recording: PathBuf,
    pub instructions: u64,
}

impl Input {
    /// Every real program under `protocol`.
    pub fn all(protocol: &str) -> Result<Vec<Self>> {
        PROGRAMS.iter().map(|real| Self::generated(protocol, real.name, None)).collect()
    }

    /// A real program, stopped after `blocks` if that is given.
    pub fn generated(protocol: &str, program: &str, blocks: Option<i32>) -> Result<Self> {
        let mut scenario = Scenario::named(&format!("{protocol}-{program}"))?;
        if let Some(blocks) = blocks {
            scenario = scenario.cut_to(blocks);
        }
        let name = versioned(&scenario.name, (SOURCE_HASH, blocks));
        remove_if_stale(&paths::cache().join(&name))?;
        let folder = tools::cached(&name, |sh| {
            let timeline = scenario.play()?;
            let recording = scenario.record(&timeline);
            recording.save(&sh.current_dir())?;
            Ok(sh.write_file("instructions", recording.instruction_count().to_string())?)
        })?;
        let is_held_out = PROGRAMS.iter().any(|real| real.name == program && real.is_held_out);
        Ok(Self {
            label: format!("{program}{}", if is_held_out { " (held out)" } else { "" }),
            instructions: fs::read_to_string(folder.join("instructions"))?.parse()?,
            recording: folder.join("perf.data"),
            folder,
        })
    }

    /// The largest public recording of hardware, described for OpenCSD's harness in `folder`.
    pub fn hardware_etm4(folder: &Path) -> Result<Option<Self>> {
        const NAME: &str = "bugfix-exact-match";
        let Some(snapshot) = paths::corpus(&format!("coresight/{NAME}")) else { return Ok(None) };
        let mut manifest = String::new();
        for cpu in 0..6 {
            let unit = fs::read_to_string(snapshot.join(format!("etm_{cpu}.ini")))?;
            manifest += &format!("unit cpu{cpu} 0 frames ETMV4I");
            for name in ["CONFIGR", "TRACEIDR", "IDR0", "IDR1", "IDR2", "IDR8"] {
                let value = values(&unit, &format!("TRC{name}(")).next().context(name)?;
                manifest += &format!(" {value}");
            }
            manifest += "\n";
        }
        // Every core has the same images.
        let core = fs::read_to_string(snapshot.join("cpu_0.ini"))?;
        for (file, address) in values(&core, "file").zip(values(&core, "address")) {
            let path = snapshot.join(file);
            manifest +=
                &format!("image {address} {:x} 0 {}\n", path.metadata()?.len(), path.display());
        }
        let trace = fs::read(snapshot.join("cstrace.bin"))?;
        fs::write(folder.join("manifest"), format!("{manifest}buffer cpu0 0 {:x}\n", trace.len()))?;
        fs::write(folder.join("trace.bin"), trace)?;
        let instructions = peers::stdout(peers::opencsd(folder, "count")?)?.trim().parse()?;
        let label = format!("`{NAME}` (hardware)");
        Ok(Some(Self { label, folder: folder.to_owned(), recording: snapshot, instructions }))
    }

    pub fn megabytes(&self) -> Result<f64> {
        Ok(self.folder.join("trace.bin").metadata()?.len() as f64 / 1e6)
    }

    /// `runlag decode` of this input.
    pub fn decode(&self, runlag: &Path, threads: u32, options: &[&str]) -> Command {
        let mut command = Command::new(runlag);
        command.args(["decode", "--threads", &threads.to_string(), "-i"]).arg(&self.recording);
        command.args(options);
        command
    }
}

/// A recording is of no use once a program or library in it has been upgraded.
fn remove_if_stale(folder: &Path) -> Result<()> {
    let Ok(manifest) = fs::read_to_string(folder.join("manifest")) else { return Ok(()) };
    let made = folder.join("manifest").metadata()?.mtime();
    let images = manifest.lines().filter(|line| line.starts_with("image "));
    let mut paths = images.filter_map(|line| line.splitn(5, ' ').nth(4));
    if paths.any(|path| folder.join(path).metadata().is_ok_and(|it| it.ctime() > made)) {
        fs::remove_dir_all(folder)?;
    }
    Ok(())
}

/// The values of the lines of an .ini file that start with `key`.
fn values<'a>(text: &'a str, key: &str) -> impl Iterator<Item = &'a str> {
    text.lines().filter(move |line| line.starts_with(key)).filter_map(|line| line.split('=').nth(1))
}
