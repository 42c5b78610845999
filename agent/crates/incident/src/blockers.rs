//! Adds an incident's blockers up by cgroup and name.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::Blocker;

/// Takes and gives the longest first. `None` if no two tasks have the same cgroup and name.
pub(crate) fn add_up(blockers: &[Blocker]) -> Option<Vec<Blocker>> {
    let (mut groups, mut places) = (Vec::<Blocker>::new(), FxHashMap::default());
    for Blocker { task, run_ns, .. } in blockers {
        let name = task.comm.as_deref().ok_or(task.tid);
        let place = *places.entry((&task.cgroup, name)).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Blocker { task: task.clone(), ..Blocker::default() });
        }
        let group = &mut groups[place];
        group.run_ns += run_ns;
        group.tids.insert(task.tid);
        group.tasks = Some(group.tids.len());
    }
    groups.sort_by_key(|group| Reverse(group.run_ns));
    (groups.len() < blockers.len()).then_some(groups)
}
