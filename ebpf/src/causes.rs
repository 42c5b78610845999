//! Keeps each CPU's stopwatches, and reports each cgroup's worst delays.

use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use runlag_layout::{
    Causes, CgroupCounters, Class, Cpu, DelayNotice, Loss, Readings, TaskSlot, UNKNOWN,
};

use crate::cgroups;
use crate::kernel::{Task, config, load};
use crate::maps::{CGROUP_STATES, CPUS, DELAY_NOTICES, entry, publish};
use crate::recorder::{Recorder, count_loss};

#[inline(always)]
pub fn read(cpu: &Cpu, own: &CgroupCounters, now: u64) -> Readings {
    Readings {
        idle: load(&cpu.stopwatches[Class::Idle as usize]).at(now),
        kernel: load(&cpu.stopwatches[Class::Kernel as usize]).at(now),
        own: load(&own.run[Class::User as usize % 2]).at(now),
    }
}

/// The stopwatches of any CPU.
#[inline(always)]
pub fn read_on(cpu: u32, slot: &TaskSlot, now: u64) -> Option<Readings> {
    Some(read(entry(&CPUS, cpu)?, cgroups::counters(cpu, slot.cgroup_slot)?, now))
}

/// Stops the stopwatches of the task that is leaving, and returns its cgroup's counters.
#[inline(always)]
pub fn stop(event: &mut Recorder) -> Option<&'static mut CgroupCounters> {
    let class = event.cpu.class as usize;
    let stopwatch = &mut event.cpu.stopwatches[class % 4];
    publish(stopwatch, stopwatch.stopped(event.now));
    if class < Class::Kernel as usize {
        return None;
    }
    let counters = cgroups::counters(event.cpu_id, event.cpu.cgroup_slot)?;
    let stopwatch = &mut counters.run[class % 2];
    publish(stopwatch, stopwatch.stopped(event.now));
    Some(counters)
}

#[inline(always)]
pub fn start(event: &mut Recorder, class: u32, counters: Option<&mut CgroupCounters>) {
    event.cpu.class = class;
    let stopwatch = &mut event.cpu.stopwatches[class as usize % 4];
    publish(stopwatch, stopwatch.started(event.now));
    if let Some(counters) = counters {
        let stopwatch = &mut counters.run[class as usize % 2];
        publish(stopwatch, stopwatch.started(event.now));
    }
}

/// Gives the stay that has just ended to the cgroup that the task moved to during it.
#[inline(always)]
pub fn hand_over(event: &Recorder, from: &mut CgroupCounters, to: &mut CgroupCounters) {
    let (class, since) = (event.cpu.class as usize % 2, event.cpu.since);
    from.run[class] = from.run[class].started(event.now).stopped(since);
    to.run[class] = to.run[class].started(since).stopped(event.now);
}

/// Sends a delay that is its cgroup's worst in this second. A storm of n delays thus sends about
/// log n, which include the worst, and cannot crowd out another cgroup's.
#[inline(always)]
pub fn report(event: &mut Recorder, task: Task, slot: &TaskSlot, delay: u64, causes: &Causes) {
    let is_incident = delay >= config!(incident_ns);
    let rank = event.now >> 30 << 48 | delay.min(UNKNOWN);
    let is_sent = entry(&CGROUP_STATES, slot.cgroup_slot).is_some_and(|cgroup| {
        // Two CPUs can race here, which costs one notice more.
        let worst = load(&cgroup.worst);
        if worst >> 48 == rank >> 48 && worst >= rank {
            return false;
        }
        cgroup.worst = rank;
        let subject = task.subject(task.tid());
        let notice = DelayNotice {
            time: event.now,
            causes: *causes,
            comm: subject.comm,
            tid: subject.tid,
            pid: subject.pid,
            cgroup_id: slot.cgroup_id,
            cpu: event.cpu_id,
        };
        let flags = if is_incident { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        DELAY_NOTICES.output::<DelayNotice>(&notice, flags.into()).is_ok()
    });
    if is_incident && !is_sent {
        count_loss(event.cpu, Loss::Incident);
    }
}
