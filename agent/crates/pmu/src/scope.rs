//! Which tasks and CPUs a session traces.

use std::fs;
use std::path::{Path, PathBuf};

use crate::attrs;
use crate::event::{Event, Target};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    Host,
    /// Their threads, and the threads and processes that those start.
    Processes(Vec<u32>),
    /// The folder of a cgroup. Those below it are included.
    Cgroup(PathBuf),
    /// The programs that the calling thread starts from now on.
    Children,
    /// A process that is about to exec, from then on. See [`spawn_paused`](crate::spawn_paused).
    PausedChild(u32),
}

impl Scope {
    /// The cgroup `path`, if the perf_event controller has one of that name.
    pub fn cgroup(path: &Path) -> Option<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
        let mount = |is_it: &dyn Fn(&str, &str) -> bool| {
            mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
                [_, folder, kind, options, ..] if is_it(kind, options) => Some(Path::new(folder)),
                _ => None,
            })
        };
        let v1 = mount(&|kind, options| kind == "cgroup" && options.contains("perf_event"));
        let root = v1.or_else(|| mount(&|kind, _| kind == "cgroup2"))?;
        let folder = root.join(path.strip_prefix(root).or(path.strip_prefix("/")).unwrap_or(path));
        // Under cgroup v2 the controller is implicit, but only once some other has been enabled.
        let (file, cpu) = (fs::File::open(&folder).ok()?, *online_cpus().first()?);
        let probe = Event::open(&attrs::dummy_attr(), 0, Target::Cgroup(&file), Some(cpu));
        let is_unknown = probe.is_err_and(|error| {
            matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EBADF | libc::EINVAL))
        });
        (!is_unknown).then_some(Self::Cgroup(folder))
    }
}

pub fn online_cpus() -> Vec<u32> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// The entries of a folder of /proc that are numbers.
pub(crate) fn ids_in(folder: impl AsRef<Path>) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn threads_of(pid: u32) -> Vec<u32> {
    ids_in(format!("/proc/{pid}/task"))
}
