//! Finds a process's perf map and jitdump. Anyone can put a file in /tmp, so each is checked.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use super::{CodeMap, CodeMapFormat};
use crate::finder::Finder;
use crate::process::{Process, open_mapped};
use crate::root::Root;

/// A process's start is known to a tick, and a file's time to another, or to a second on some disks.
const CLOCK_SLACK: Duration = Duration::from_millis(1100);

/// A process's jitdump and perf map, in that order, as far as it has any. They outlast the process.
#[derive(Clone, Default)]
pub struct CodeMapFiles(pub(super) Vec<(CodeMapFormat, Arc<File>)>);

/// What a process's own files must agree with.
struct Owner {
    /// In its own pid namespace.
    pid: u32,
    /// The real one, and the one that its files get.
    uids: [u32; 2],
    started: SystemTime,
}

impl Owner {
    fn of(pid: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let numbers = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key))?;
            line.split_whitespace().map(|word| word.parse().ok()).collect::<Option<Vec<u32>>>()
        };
        let (pids, uids) = (numbers("NStgid:").or_else(|| numbers("Tgid:"))?, numbers("Uid:")?);
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let ticks: u64 = after_name.split_whitespace().nth(19)?.parse().ok()?;
        let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
        let age = since_boot.saturating_sub(Duration::from_millis(ticks * 10));
        let started = SystemTime::now().checked_sub(age + CLOCK_SLACK)?;
        Some(Self { pid: *pids.last()?, uids: [*uids.first()?, *uids.last()?], started })
    }

    /// An older file is that of an earlier process with the same pid.
    fn has_written(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|found| {
            self.uids.contains(&found.uid()) && found.modified().is_ok_and(|it| it >= self.started)
        })
    }
}

impl CodeMapFiles {
    /// The process must be running.
    pub fn open(process: &Process) -> Self {
        let tid = process.live_thread();
        let Some(owner) = Owner::of(process.pid()) else { return Self::default() };
        // A runtime maps a page of its jitdump, to tell profilers where it is.
        let name = format!("jit-{}.dump", owner.pid);
        let mut marks = process.files().filter(|mapping| mapping.file_name() == name.as_bytes());
        let jitdump = marks.find_map(|mapping| {
            // It keeps changing, so it cannot be checked as a file of code is.
            let file = open_mapped(tid, mapping)?;
            (file.metadata().ok()?.ino() == mapping.inode?.number).then_some(file)
        });
        let perf_map = Root::of(tid).and_then(|root| root.open(perf_map_path(owner.pid).as_ref()));
        let files = [(CodeMapFormat::Jitdump, jitdump), (CodeMapFormat::PerfMap, perf_map)];
        let checked = files.into_iter().filter_map(|(format, file)| {
            Some((format, Arc::new(file.filter(|file| owner.has_written(file))?)))
        });
        Self(checked.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn read(self) -> impl Iterator<Item = CodeMap> {
        self.0.into_iter().map(|(format, file)| CodeMap::read_whole(format, file))
    }
}

/// As the process itself knows it.
pub fn perf_map_path(pid: u32) -> String {
    format!("/tmp/perf-{pid}.map")
}

fn pid_in(path: &[u8]) -> Option<u32> {
    str::from_utf8(path).ok()?.strip_prefix("/tmp/perf-")?.strip_suffix(".map")?.parse().ok()
}

pub(crate) fn is_perf_map(path: &[u8]) -> bool {
    pid_in(path).is_some()
}

/// A recording does not say whose a process was. So unless the user has supplied the files, a map
/// must be the user's own, root's, or that of the process that now has its pid.
pub(crate) fn open_for_recording(finder: &Finder, path: &[u8]) -> Option<File> {
    let pid = pid_in(path)?;
    let open = |root: &Path| Root::at(root.into())?.open(perf_map_path(pid).as_ref());
    if let Some(symfs) = finder.symfs() {
        return open(symfs);
    }
    let (file, ours) = (open("/".as_ref())?, fs::metadata("/proc/self").ok()?.uid());
    let is_trusted = [0, ours].contains(&file.metadata().ok()?.uid())
        || Owner::of(pid).is_some_and(|owner| owner.has_written(&file));
    is_trusted.then_some(file)
}
