//! Cgroups' paths: which one a cgroup is counted under, and which ones a user means.

use std::os::unix::ffi::OsStrExt;

use runlag_text::{escape, fits, is_pattern};

use crate::pod_path;

/// Where hosts mount the hierarchy, longest first, for paths that are pasted with it.
const MOUNTS: [&str; 4] = [
    "/sys/fs/cgroup/cpu,cpuacct",
    "/sys/fs/cgroup/unified",
    "/sys/fs/cgroup/cpu",
    "/sys/fs/cgroup",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum CgroupLevel {
    /// Whatever lies inside a pod, or a systemd service or scope, is counted with it
    Workload,
    /// The same, but each container of a pod is counted apart
    Container,
    /// Every cgroup is counted apart
    Leaf,
}

impl CgroupLevel {
    /// The path that a cgroup is counted under.
    pub fn group(self, path: &[u8]) -> String {
        let path = escape(path);
        let names: Vec<_> = path.split('/').collect();
        // Pods come first, because a whole cluster can run inside one service.
        let pod = names.iter().position(|name| pod_path::uid_of_folder(name).is_some());
        let unit = || names.iter().position(|name| is_unit(name));
        let last = match self {
            CgroupLevel::Workload => pod.or_else(unit),
            CgroupLevel::Container => pod.map(|pod| pod + 1).or_else(unit),
            CgroupLevel::Leaf => None,
        };
        names[..last.map_or(names.len(), |last| names.len().min(last + 1))].join("/")
    }
}

/// The innermost systemd service or scope in a label.
pub fn unit(label: &str) -> Option<&str> {
    label.rsplit('/').find(|name| is_unit(name))
}

fn is_unit(name: &str) -> bool {
    name.ends_with(".service") || name.ends_with(".scope")
}

/// Whether a cgroup is the one that a user typed, as a path or a pattern, or below it.
pub fn is_within(path: &[u8], typed: &[u8]) -> bool {
    let typed = without_mount(typed);
    if is_pattern(typed) {
        let names: Vec<_> = names(path).collect();
        let pattern = self::names(typed).collect::<Vec<_>>().join(&b'/');
        return (0..=names.len()).any(|depth| fits(&names[..depth].join(&b'/'), &pattern));
    }
    below(path, typed).is_some() || below(escape(path).as_bytes(), typed).is_some()
}

/// The systemd units that a cgroup is in, outermost first.
pub fn units(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    const KINDS: [&str; 6] = [".service", ".scope", ".slice", ".socket", ".mount", ".swap"];
    names(path).filter(|name| KINDS.iter().any(|kind| name.ends_with(kind.as_bytes())))
}

/// Whether a cgroup is in a unit that a user typed, where `.service` may be left out.
pub fn is_in_unit(path: &[u8], typed: &[u8]) -> bool {
    units(path).any(|unit| {
        fits(unit, typed) || unit.strip_suffix(b".service").is_some_and(|name| fits(name, typed))
    })
}

fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

pub fn without_mount(path: &[u8]) -> &[u8] {
    MOUNTS.iter().find_map(|mount| below(path, mount.as_bytes())).unwrap_or(path)
}

/// What follows `ancestor` in `path`, compared by whole names.
fn below<'a>(path: &'a [u8], ancestor: &[u8]) -> Option<&'a [u8]> {
    let as_path = |bytes| std::path::Path::new(std::ffi::OsStr::from_bytes(bytes));
    let ancestor = std::path::Path::new("/").join(std::ffi::OsStr::from_bytes(ancestor));
    Some(as_path(path).strip_prefix(ancestor).ok()?.as_os_str().as_bytes())
}
