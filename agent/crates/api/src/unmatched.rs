//! Tells a selector that matches nothing, such as a mistyped one, from a service that is healthy.

use std::os::unix::ffi::OsStrExt;

use runlag_host::cgroup::{is_in_unit, is_within, units, without_mount};
use runlag_host::{PodPattern, Similar};
use runlag_sched::{Event, Kind, Task};
use runlag_text::escape;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::Selection;

/// Past this, the names that were compared already are forgotten, and may be compared again.
const MAX_COMPARED: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Selector {
    /// With its process, if it turns out to be a thread's id.
    Pid(u32, Option<u32>),
    Tid(u32),
    Comm(Vec<u8>),
    Cgroup(Vec<u8>),
    Pod(PodPattern),
    Unit(Vec<u8>),
}

/// The values of a selection that nothing has matched so far, each with the nearest names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unmatched {
    selectors: Vec<(Selector, Similar)>,
    #[serde(skip)]
    compared: FxHashSet<u64>,
}

impl Unmatched {
    pub fn new(selection: &Selection) -> Self {
        let Selection { pid, tid, comm, cgroup, unit, pod, .. } = selection;
        let selectors = (pid.iter().map(|&pid| Selector::Pid(pid, None)))
            .chain(tid.iter().map(|&tid| Selector::Tid(tid)))
            .chain(comm.iter().map(|comm| Selector::Comm(comm.as_bytes().into())))
            .chain(cgroup.iter().map(|path| Selector::Cgroup(path.as_bytes().into())))
            .chain(unit.iter().map(|unit| Selector::Unit(unit.as_bytes().into())))
            .chain(pod.iter().cloned().map(Selector::Pod));
        Self {
            selectors: selectors.map(|it| (it, Similar::default())).collect(),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.selectors.is_empty()
    }

    /// The pids and tids.
    pub fn ids(&self) -> Vec<u32> {
        let id = |(selector, _): &(Selector, _)| match *selector {
            Selector::Pid(id, _) | Selector::Tid(id) => Some(id),
            _ => None,
        };
        self.selectors.iter().filter_map(id).collect()
    }

    pub fn has_comm(&self) -> bool {
        self.selectors.iter().any(|(it, _)| matches!(it, Selector::Comm(_)))
    }

    pub fn has_cgroup(&self) -> bool {
        self.selectors.iter().any(|(it, _)| matches!(it, Selector::Cgroup(_) | Selector::Unit(_)))
    }

    pub fn has_pod(&self) -> bool {
        self.selectors.iter().any(|(it, _)| matches!(it, Selector::Pod(_)))
    }

    /// For pids and tids that are checked elsewhere.
    pub fn forget_ids(&mut self) {
        self.selectors.retain(|(it, _)| !matches!(it, Selector::Pid(..) | Selector::Tid(_)));
    }

    pub fn see_events(&mut self, events: &[Event]) {
        for event in events {
            if self.is_empty() {
                return;
            }
            match &event.kind {
                Kind::Switch(it) => [it.prev, it.next].iter().for_each(|task| self.see_task(task)),
                Kind::SwitchIn(task) => self.see_task(task),
                Kind::SwitchOut(it) => self.see_task(&it.task),
                _ => {}
            }
        }
    }

    pub fn see_task(&mut self, task: &Task) {
        let is_new = self.has_comm() && self.is_new(("comm", task.name.bytes()));
        self.selectors.retain_mut(|(selector, similar)| match selector {
            Selector::Pid(pid, owner) => {
                if task.tid == *pid {
                    *owner = task.pid.or(*owner);
                }
                // A recording need not say which process a thread belongs to.
                task.pid.unwrap_or(task.tid) != *pid
            }
            Selector::Tid(tid) => task.tid != *tid,
            Selector::Comm(typed) if is_new => {
                similar.offer(&escape(&typed[..typed.len().min(15)]), &task.name.text());
                !task.name.matches(typed)
            }
            _ => true,
        });
    }

    pub fn see_cgroup(&mut self, path: &[u8]) {
        if !self.has_cgroup() || !self.is_new(("cgroup", path)) {
            return;
        }
        let shown = escape(path);
        self.selectors.retain_mut(|(selector, similar)| match selector {
            Selector::Cgroup(typed) => {
                let ends = shown.match_indices('/').map(|(at, _)| at).skip(1).chain([shown.len()]);
                ends.for_each(|end| similar.offer(&escape(without_mount(typed)), &shown[..end]));
                !is_within(path, typed)
            }
            Selector::Unit(typed) => {
                let short = |unit: &[u8]| escape(unit).trim_end_matches(".service").to_owned();
                units(path).for_each(|unit| similar.offer(&short(typed), &short(unit)));
                !is_in_unit(path, typed)
            }
            _ => true,
        });
    }

    /// `pod` is `NAMESPACE/NAME`.
    pub fn see_pod(&mut self, pod: &str) {
        if !self.has_pod() || !self.is_new(("pod", pod.as_bytes())) {
            return;
        }
        self.selectors.retain_mut(|(selector, similar)| {
            let Selector::Pod(typed) = selector else { return true };
            similar.offer(&typed.to_string(), pod);
            !typed.matches(pod)
        });
    }

    fn is_new(&mut self, name: (&str, &[u8])) -> bool {
        if self.compared.len() >= MAX_COMPARED {
            self.compared.clear();
        }
        let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
        self.compared.insert(std::hash::BuildHasher::hash_one(&hasher, name))
    }

    /// One for each. `searched` is where they were sought, such as "on this host".
    pub fn messages(&self, searched: &str) -> Vec<String> {
        let message = |(selector, similar): &(Selector, Similar)| {
            let (flag, thing) = match selector {
                Selector::Pid(pid, _) => (format!("--pid {pid}"), "process"),
                Selector::Tid(tid) => (format!("--tid {tid}"), "thread"),
                Selector::Comm(name) => (format!("--comm {}", escape(name)), "task"),
                Selector::Cgroup(path) => (format!("--cgroup {}", escape(path)), "cgroup"),
                Selector::Unit(unit) => (format!("--unit {}", escape(unit)), "unit"),
                Selector::Pod(pod) => (format!("--pod {pod}"), "pod"),
            };
            let hint = match selector {
                Selector::Pid(tid, Some(pid)) => {
                    Some(format!("it is a thread, so did you mean --tid {tid} or --pid {pid}?"))
                }
                _ => similar.question(),
            };
            let hint = hint.map(|hint| format!("; {hint}")).unwrap_or_default();
            format!("nothing matched {flag}: there is no such {thing} {searched}{hint}")
        };
        self.selectors.iter().map(message).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_that_matches_nothing_is_named_with_the_nearest() {
        let mut unmatched = Unmatched::new(&Selection {
            pid: vec![7, 8],
            comm: vec!["api".into(), "aip".into(), "a*".into()],
            cgroup: vec!["/sys/fs/cgroup/shop".into(), "/shpo".into(), "/s*".into(), "/x*".into()],
            unit: vec!["redis".into(), "reids".into()],
            pod: vec!["shop/*".parse().unwrap(), "shop/apl-0".parse().unwrap()],
            ..Selection::default()
        });
        unmatched.see_task(&Task::new(8, Some(7), b"api"));
        unmatched.see_cgroup(b"/shop/api");
        unmatched.see_cgroup(b"/redis.service");
        unmatched.see_pod("shop/api-0");
        let expected = [
            "--pid 8: there is no such process here; it is a thread, so did you mean --tid 8 or --pid 7?",
            "--comm aip: there is no such task here; did you mean api?",
            "--cgroup /shpo: there is no such cgroup here; did you mean /shop?",
            "--cgroup /x*: there is no such cgroup here",
            "--unit reids: there is no such unit here; did you mean redis?",
            "--pod shop/apl-0: there is no such pod here; did you mean shop/api-0?",
        ];
        assert_eq!(unmatched.messages("here"), expected.map(|it| format!("nothing matched {it}")));
    }
}
