//! Keeps each CPU's stopwatches, and reports each cgroup's worst delays.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use runlag_layout::{
    BACKGROUND, Cause, Causes, CgroupCounters, Class, Cpu, DELAY_TAG, DelayNotice, LONGEST_DELAY,
    Loss, Readings, TaskSlot, WHOLE_SHARE, split,
};

use crate::kernel::{Task, config, load};
use crate::maps::{CGROUP_STATES, CPUS, DELAY_NOTICES, entry, publish};
use crate::recorder::{Recorder, count_loss};
use crate::{cgroups, throttle};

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

/// The one cause of a brief delay that lies within the stay that has just ended.
#[inline(always)]
pub fn of_last_stay(cpu: &Cpu, slot: &TaskSlot) -> usize {
    match cpu.class {
        class if class == Class::Idle as u32 => Cause::IdleCpu as usize,
        class if class == Class::Kernel as u32 => Cause::KernelThread as usize,
        _ if cpu.cgroup_slot == slot.cgroup_slot => Cause::OwnCgroup as usize,
        _ => Cause::OtherCgroup as usize,
    }
}

/// A delay that has just ended.
pub struct Wait {
    pub cpu_id: u32,
    pub now: u64,
    pub delay: u64,
    /// The cgroup whose stopwatch the task noted when it became ready.
    pub noted_cgroup: u32,
}

/// Charges any delay to the task's cgroup, cause by cause, and returns it as the flight record
/// has it, with throttling's share above bit 48.
#[cold]
#[inline(never)]
#[unsafe(export_name = "settle_delay")]
pub fn settle(
    cpu: &mut Cpu,
    task: Task,
    slot: &mut TaskSlot,
    counters: &mut CgroupCounters,
    wait: &Wait,
) -> u64 {
    let Wait { now, delay, .. } = *wait;
    let mut elapsed = read(cpu, counters, now).minus(slot.readings);
    if slot.cgroup_slot != wait.noted_cgroup {
        // The task has moved, or is seen for the first time. The last stay stands for all others.
        let user = delay.wrapping_sub(elapsed.idle).wrapping_sub(elapsed.kernel);
        elapsed.own = if cpu.cgroup_slot == slot.cgroup_slot { user } else { 0 };
    }
    let is_long = delay >= throttle::SHORTEST_NS;
    let throttled = if is_long { throttle::elapsed(task, slot, now).min(delay) } else { 0 };
    let causes = split(delay, throttled, elapsed);
    counters
        .causes
        .iter_mut()
        .zip(causes)
        .for_each(|(total, part)| *total = total.wrapping_add(part));
    let mut recorded = delay.min(LONGEST_DELAY);
    if delay >= config!(notable_ns) {
        let is_background = task.is_background();
        if is_background {
            recorded |= BACKGROUND;
        }
        report(cpu, task, slot, wait, &causes, is_background);
    }
    (throttled * WHOLE_SHARE / delay.max(1)) << 48 | recorded
}

/// Sends a delay to the agent, if its cgroup's filter and the room in the ring allow it.
#[inline(always)]
fn report(
    cpu: &mut Cpu,
    task: Task,
    slot: &TaskSlot,
    wait: &Wait,
    causes: &Causes,
    is_background: bool,
) {
    let is_incident = wait.delay >= config!(incident_ns);
    let is_sent = entry(&CGROUP_STATES, slot.cgroup_slot).is_some_and(|cgroup| {
        let subject = task.subject(task.tid());
        let filter = &mut cgroup.filters[usize::from(is_background)];
        let Some(admission) = filter.admit(wait.now, subject.tid, wait.delay, is_incident) else {
            return false;
        };
        let used = DELAY_NOTICES.query(BPF_RB_AVAIL_DATA.into());
        if used >= admission.ring_limit(is_incident, is_background).into() {
            return false;
        }
        let notice = DelayNotice {
            tag: DELAY_TAG,
            time: wait.now,
            causes: *causes,
            comm: subject.comm,
            tid: subject.tid,
            pid: subject.pid,
            cgroup_id: slot.cgroup_id,
            cpu: wait.cpu_id,
            is_background: is_background.into(),
        };
        let flags = if is_incident { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        DELAY_NOTICES.output::<DelayNotice>(&notice, flags.into()).is_ok()
    });
    if is_incident && !is_sent {
        count_loss(cpu, Loss::Incident);
    }
}
