//! Which tasks a command is about.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use runlag_capture::Switch;
use runlag_host::cgroup::{is_in_unit, is_within};
use runlag_host::{PodPattern, pod_path};
use runlag_sched::{Name, NumberList, Task};
use runlag_text::escape;
use serde::{Deserialize, Serialize};

/// A switch must pass every filter that is given, by matching any of that filter's values.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    pub pid: Vec<u32>,
    pub tid: Vec<u32>,
    pub comm: Vec<OsString>,
    pub cgroup: Vec<OsString>,
    /// Systemd units.
    #[serde(default)]
    pub unit: Vec<OsString>,
    pub pod: Vec<PodPattern>,
    /// Those pods' uids, once they have been looked up.
    pub pod_uids: Vec<String>,
    pub cpu: Option<NumberList>,
    pub min_delay: Option<Duration>,
}

impl Selection {
    /// Applies every filter but those that need the task's cgroup.
    pub fn picks(&self, switch: &Switch) -> bool {
        let task = Task::new(switch.task.tid, Some(switch.task.pid), &switch.task.comm);
        self.picks_task(&task, switch.cpu, switch.slice.and_then(|slice| slice.arrival.delay))
    }

    pub fn picks_task(&self, task: &Task, cpu: u32, delay_ns: Option<u64>) -> bool {
        any_of(&self.pid, |&pid| Some(pid) == task.pid)
            && any_of(&self.tid, |&tid| tid == task.tid)
            && self.picks_comm(task.name.padded())
            && self.cpu.as_ref().is_none_or(|cpus| cpus.contains(cpu))
            && self.min_delay.is_none_or(|least| delay_ns.map(Duration::from_nanos) >= Some(least))
    }

    pub fn picks_comm(&self, comm: &[u8]) -> bool {
        any_of(&self.comm, |typed| Name::new(comm).matches(typed.as_bytes()))
    }

    pub fn needs_cgroups(&self) -> bool {
        !self.cgroup.is_empty() || !self.unit.is_empty() || !self.pod.is_empty()
    }

    pub fn picks_cgroup(&self, path: Option<&[u8]>) -> bool {
        self.picks_cgroup_or_pod(path, None)
    }

    /// `pod` is a name that was stored with the cgroup, whose pod may be long gone.
    pub fn picks_cgroup_or_pod(&self, path: Option<&[u8]>, pod: Option<&str>) -> bool {
        let uid = || pod_path::pod_uid(&escape(path?));
        let picks_pod = any_of(&self.pod, |wanted| pod.is_some_and(|pod| wanted.matches(pod)))
            || uid().is_some_and(|uid| self.pod_uids.contains(&uid));
        picks_pod
            && any_of(&self.unit, |wanted| path.is_some_and(|it| is_in_unit(it, wanted.as_bytes())))
            && any_of(&self.cgroup, |wanted| {
                path.is_some_and(|it| is_within(it, wanted.as_bytes()))
            })
    }
}

fn any_of<T>(values: &[T], matches: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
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
    fn a_pattern_picks_what_fits_it_and_what_is_named_so() {
        for wanted in ["/a/b*", "/?/bc/", "*c", "/sys/fs/cgroup/a/*", "*"] {
            assert!(picks(wanted, b"/a/bc/d"), "{wanted}");
        }
        assert!(picks("/a*?", b"/a*?") && picks(r"/\xff*", b"/\xffa"));
        assert!(!picks("/b*", b"/a/bc") && !picks("/a/?", b"/a/bc") && !picks("/a/*", b"/a"));
        let named = |name: &str| Selection { comm: vec![name.into()], ..Selection::default() };
        assert!(named("kworker/*").picks_comm(b"kworker/0:1") && named("a?*").picks_comm(b"a?*"));
        assert!(named("systemd-journald*").picks_comm(b"systemd-journal"));
        assert!(!named("cc?").picks_comm(b"cc1plus"));
    }

    #[test]
    fn a_unit_is_a_service_unless_it_says_otherwise() {
        let picks = |unit: &str, path: &str| {
            let selection = Selection { unit: vec![unit.into()], ..Selection::default() };
            selection.picks_cgroup(Some(path.as_bytes()))
        };
        for unit in ["redis", "redis.service", "red*", "system.slice"] {
            assert!(picks(unit, "/system.slice/redis.service/child"), "{unit}");
        }
        for path in ["/redis", "/redis.scope", "/redis-server.service"] {
            assert!(!picks("redis", path), "{path}");
        }
    }

    #[test]
    fn a_long_name_matches_the_part_that_the_kernel_keeps() {
        let task = Task::new(1, None, b"systemd-journal");
        let named = |name: &str| Selection { comm: vec![name.into()], ..Selection::default() };
        assert!(named("systemd-journald").picks_task(&task, 0, None));
        assert!(!named("systemd").picks_task(&task, 0, None));
    }
}
