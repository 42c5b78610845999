//! Looks on this host for what a selection names.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use runlag_api::Unmatched;
use runlag_capture::{Capture, Event, host};
use runlag_host::read_task;
use runlag_sched::Task;

/// Looks at the tasks and cgroups that exist now, as far as this process can see them.
pub fn look_locally(unmatched: &mut Unmatched) {
    unmatched.ids().into_iter().filter_map(read_task).for_each(|task| unmatched.see_task(&task));
    look_for_names(unmatched);
}

/// Looks at what the agent has seen run. The ids are those of `pid_namespace`.
pub fn look_in_agent(capture: &Capture, pid_namespace: u32, unmatched: &mut Unmatched) {
    if pid_namespace != host::HOST_PID_NAMESPACE {
        // Translating them fails for one that no task has.
        unmatched.forget_ids();
    }
    if unmatched.has_cgroup() {
        capture.cgroup_paths().iter().for_each(|path| unmatched.see_cgroup(path));
    }
    if host::pid_namespace() == host::HOST_PID_NAMESPACE {
        look_locally(unmatched);
    }
    let (now, mut stream) = (capture.now(), capture.stream(0));
    while unmatched.has_comm() || !unmatched.ids().is_empty() {
        let caught_up = stream.read(now, now, 4096, |event| {
            if let Event::Switch(switch) = event {
                let task = switch.task;
                unmatched.see_task(&Task::new(task.tid, Some(task.pid), &task.comm));
            }
        });
        if caught_up.is_some() {
            break;
        }
    }
}

fn look_for_names(unmatched: &mut Unmatched) {
    let processes = folders_in("/proc".as_ref());
    for thread in processes.flat_map(|process| folders_in(&process.join("task"))) {
        if !unmatched.has_comm() {
            break;
        }
        if let Ok(name) = fs::read(thread.join("comm")) {
            let name = name.strip_suffix(b"\n").unwrap_or(&name);
            unmatched.see_task(&Task::new(u32::MAX, None, name));
        }
    }
    let Some(root) = cgroup_root() else { return };
    let mut folders = vec![root.clone()];
    while unmatched.has_cgroup()
        && let Some(folder) = folders.pop()
    {
        let path = Path::new("/").join(folder.strip_prefix(&root).unwrap_or(&folder));
        unmatched.see_cgroup(path.as_os_str().as_bytes());
        folders.extend(folders_in(&folder));
    }
}

fn folders_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

/// Where the hierarchy that tasks are grouped by is mounted.
fn cgroup_root() -> Option<PathBuf> {
    let is_v1 = host::cpu_hierarchy().ok()? != 0;
    fs::read_to_string("/proc/self/mounts").ok()?.lines().find_map(|line| {
        let mut fields = line.split(' ').skip(1);
        let (folder, kind, options) = (fields.next()?, fields.next()?, fields.next()?);
        let is_cpu = kind == "cgroup" && options.split(',').any(|option| option == "cpu");
        (if is_v1 { is_cpu } else { kind == "cgroup2" }).then(|| folder.into())
    })
}
