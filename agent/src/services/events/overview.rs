//! Reads what `top` cannot learn from the switches.

use runlag_api::overview::{CgroupCauses, Overview, Waiting};
use runlag_capture::Capture;
use runlag_sched::Task;

use crate::services::pods::Pods;

const LONG_WAIT_NS: u64 = 250_000_000;

pub fn overview(capture: &Capture, pods: &Pods) -> Overview {
    let cgroups = capture.cause_counters().into_iter();
    let cgroups = cgroups.map(|(id, group, it)| {
        let pod = pods.directory().names(&group).label();
        CgroupCauses { id, group, pod, causes_ns: it.0 }
    });
    let waiting = capture.ongoing_delays(LONG_WAIT_NS).into_iter().map(|delay| Waiting {
        task: Task::new(delay.task.tid, Some(delay.task.pid), &delay.task.comm),
        cgroup: capture.cgroup_path(delay.cgroup),
        cpu: delay.cpu,
        delay_ns: delay.causes.total(),
    });
    Overview { cgroups: cgroups.collect(), waiting: waiting.collect() }
}
