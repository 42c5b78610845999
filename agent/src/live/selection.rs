//! Which switches a live command shows.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use runlag_capture::Switch;
use runlag_sched::{NumberList, Task};
use runlag_text::escape;
use serde::{Deserialize, Serialize};

use crate::pods::{self, PodPattern};

/// Where hosts mount the hierarchy, longest first, for paths that are pasted with it.
const MOUNTS: [&str; 4] = [
    "/sys/fs/cgroup/cpu,cpuacct",
    "/sys/fs/cgroup/unified",
    "/sys/fs/cgroup/cpu",
    "/sys/fs/cgroup",
];

/// A switch must pass every filter that is given, by matching any of that filter's values.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct Selection {
    /// Only these processes, as this pid namespace or the recording numbers them
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Only these threads
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    pub tid: Vec<u32>,
    /// Only threads of this name; may be repeated
    #[arg(long, value_name = "NAME")]
    pub comm: Vec<OsString>,
    /// Only this cgroup and those below it; may be repeated
    #[arg(long, value_name = "PATH")]
    pub cgroup: Vec<OsString>,
    /// Only this Kubernetes pod, such as shop/api-0 or 'shop/api-*'; may be repeated
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pub pod: Vec<PodPattern>,
    /// Those pods' uids, once they have been looked up.
    #[arg(skip)]
    pub pod_uids: Vec<String>,
    /// Only these CPUs, such as 0,4-7
    #[arg(short = 'C', long, value_name = "LIST")]
    pub cpu: Option<NumberList>,
    /// Only rows whose scheduling delay is at least this, such as 500us
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    pub min_delay: Option<Duration>,
}

impl Selection {
    /// Applies every filter but the cgroup's and the pod's.
    pub fn picks(&self, switch: &Switch) -> bool {
        let task = Task::new(switch.task.tid, Some(switch.task.pid), &switch.task.comm);
        self.picks_stay(&task, switch.cpu, switch.stay.and_then(|stay| stay.arrival.delay))
    }

    pub fn picks_stay(&self, task: &Task, cpu: u32, delay_ns: Option<u64>) -> bool {
        any_of(&self.pid, |&pid| Some(pid) == task.pid)
            && any_of(&self.tid, |&tid| tid == task.tid)
            && any_of(&self.comm, |comm| task.name.matches(comm.as_bytes()))
            && self.cpu.as_ref().is_none_or(|cpus| cpus.contains(cpu))
            && self.min_delay.is_none_or(|least| delay_ns.map(Duration::from_nanos) >= Some(least))
    }

    pub fn needs_cgroups(&self) -> bool {
        !self.cgroup.is_empty() || !self.pod.is_empty()
    }

    pub fn picks_cgroup(&self, path: Option<&[u8]>) -> bool {
        self.picks_place(path, None)
    }

    /// `pod` is a name that was stored with the cgroup, whose pod may be long gone.
    pub fn picks_place(&self, path: Option<&[u8]>, pod: Option<&str>) -> bool {
        let uid = || pods::path::pod_uid(&escape(path?));
        let picks_pod = any_of(&self.pod, |wanted| pod.is_some_and(|pod| wanted.matches(pod)))
            || uid().is_some_and(|uid| self.pod_uids.contains(&uid));
        picks_pod
            && any_of(&self.cgroup, |wanted| {
                path.is_some_and(|it| is_within(it, wanted.as_bytes()))
            })
    }
}

/// Whether a cgroup is the one that a user typed, or below it.
pub fn is_within(path: &[u8], typed: &[u8]) -> bool {
    let is_below = |path: &[u8]| below(path, without_mount(typed)).is_some();
    is_below(path) || is_below(escape(path).as_bytes())
}

pub fn without_mount(path: &[u8]) -> &[u8] {
    MOUNTS.iter().find_map(|mount| below(path, mount.as_bytes())).unwrap_or(path)
}

fn any_of<T>(values: &[T], matches: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}

/// What follows `ancestor` in `path`, compared by whole names.
fn below<'a>(path: &'a [u8], ancestor: &[u8]) -> Option<&'a [u8]> {
    let as_path = |bytes| std::path::Path::new(std::ffi::OsStr::from_bytes(bytes));
    let ancestor = std::path::Path::new("/").join(std::ffi::OsStr::from_bytes(ancestor));
    Some(as_path(path).strip_prefix(ancestor).ok()?.as_os_str().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picks(wanted: &str, path: &[u8]) -> bool {
        Selection { cgroup: vec![wanted.into()], ..Selection::default() }.picks_cgroup(Some(path))
    }

    #[test]
    fn a_cgroup_can_be_typed_in_any_of_the_usual_ways() {
        for wanted in ["/a/b", "a/b/", "/a", "/", "/sys/fs/cgroup/a/b", "/sys/fs/cgroup/cpu/a"] {
            assert!(picks(wanted, b"/a/b"), "{wanted}");
        }
        assert!(picks(r"/a\xff", b"/a\xff/child"));
        assert!(!picks("/a", b"/ab"));
        assert!(!picks("/a/b", b"/a"));
    }

    #[test]
    fn a_long_name_matches_the_part_that_the_kernel_keeps() {
        let task = Task::new(1, None, b"systemd-journal");
        let named = |name: &str| Selection { comm: vec![name.into()], ..Selection::default() };
        assert!(named("systemd-journald").picks_stay(&task, 0, None));
        assert!(!named("systemd").picks_stay(&task, 0, None));
    }
}
