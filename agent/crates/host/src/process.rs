//! Tasks as /proc shows them.

use std::fs;

use runlag_sched::Task;

/// `tid` is as this process's pid namespace numbers it.
pub fn read_task(tid: u32) -> Option<Task> {
    let name = fs::read(format!("/proc/{tid}/comm")).ok()?;
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
    Some(Task::new(tid, pid, name.strip_suffix(b"\n")?))
}
