//! What the tasks and cgroups in one interval's events are called, and what they are to each other.

use std::rc::Rc;

use runlag_blame::{Names, TaskKey, Workload};
use runlag_capture::{Capture, Cause};
use runlag_host::CgroupLevel;
use runlag_host::cgroup::is_within;
use runlag_incident::attribution::Relation;
use runlag_text::escape;
use rustc_hash::FxHashMap;

use crate::services::pods::Pods;

#[derive(Default)]
struct Cgroup {
    path: Option<Vec<u8>>,
    /// The pod or unit that it is counted under.
    group: Workload,
}

pub struct HostNames<'a> {
    capture: &'a Capture,
    pods: &'a Pods,
    level: CgroupLevel,
    cgroups: FxHashMap<u32, Rc<Cgroup>>,
    is_kernel: FxHashMap<TaskKey, bool>,
}

impl<'a> HostNames<'a> {
    pub fn new(capture: &'a Capture, pods: &'a Pods, level: CgroupLevel) -> Self {
        Self {
            capture,
            pods,
            level,
            cgroups: FxHashMap::default(),
            is_kernel: FxHashMap::default(),
        }
    }

    /// Finds out whether a task is a kernel thread, which takes its tid.
    #[inline]
    pub fn note(&mut self, task: TaskKey, tid: u32) {
        let is_kernel = || self.capture.describe(tid).is_some_and(|task| task.is_kernel);
        self.is_kernel.entry(task).or_insert_with(is_kernel);
    }

    pub fn group(&mut self, cgroup: u32) -> Workload {
        self.cgroup(cgroup).group.clone()
    }

    fn cgroup(&mut self, id: u32) -> Rc<Cgroup> {
        let describe = || {
            let Some(path) = self.capture.cgroup_path(id) else { return Rc::default() };
            let group = self.level.group(&path);
            let pod = self.pods.directory().names(&group).pod.map(Into::into);
            let group = Workload { cgroup: Some(group.into()), pod, comm: None };
            Rc::new(Cgroup { path: Some(path), group })
        };
        self.cgroups.entry(id).or_insert_with(describe).clone()
    }
}

impl Names for HostNames<'_> {
    fn workload(&mut self, task: TaskKey) -> Workload {
        Workload { comm: Some(task.name.text().into()), ..self.group(task.cgroup) }
    }

    fn cause(&mut self, victim: TaskKey, blocker: TaskKey) -> Option<Cause> {
        let relation = if self.is_kernel.get(&blocker) == Some(&true) {
            Relation::KernelThread
        } else if self.cgroup(victim.cgroup).group == self.cgroup(blocker.cgroup).group {
            Relation::SameGroup
        } else {
            Relation::OtherGroup
        };
        Some(relation.cause())
    }

    fn quota(&mut self, victim: TaskKey) -> Option<Workload> {
        let holder = self.capture.quota_near(victim.cgroup, self.capture.now())?.cgroup?;
        let holder = self.cgroup(holder);
        Some(Workload {
            cgroup: Some(escape(holder.path.as_ref()?).into()),
            ..holder.group.clone()
        })
    }

    fn is_under(&mut self, task: TaskKey, quota: &Workload) -> bool {
        let cgroup = self.cgroup(task.cgroup);
        let paths = cgroup.path.as_ref().zip(quota.cgroup.as_ref());
        paths.is_some_and(|(path, holder)| is_within(path, holder.as_bytes()))
    }
}
