//! Keeps each CPU's time counters.

use runlag_layout::{Cause, CgroupCounters, Class, Cpu, Readings, TaskSlot};

use crate::cgroups;
use crate::kernel::load;
use crate::maps::{CPUS, entry, publish};
use crate::recorder::Recorder;

#[inline(always)]
pub fn read(cpu: &Cpu, own: &CgroupCounters, now: u64) -> Readings {
    Readings {
        idle: load(&cpu.time_counters[Class::Idle as usize]).at(now),
        kernel: load(&cpu.time_counters[Class::Kernel as usize]).at(now),
        own: load(&own.run[Class::User as usize % 2]).at(now),
    }
}

/// The time counters of any CPU.
#[inline(always)]
pub fn read_on(cpu: u32, slot: &TaskSlot, now: u64) -> Option<Readings> {
    Some(read(entry(&CPUS, cpu)?, cgroups::counters(cpu, slot.cgroup_slot)?, now))
}

/// Stops the time counters of the task that is leaving, and returns its cgroup's counters.
#[inline(always)]
pub fn stop(cpu: &mut Cpu, cpu_id: u32, time: u64) -> Option<&'static mut CgroupCounters> {
    let class = cpu.class as usize;
    let time_counter = &mut cpu.time_counters[class % 4];
    publish(time_counter, time_counter.stopped(time));
    if class < Class::Kernel as usize {
        return None;
    }
    let counters = cgroups::counters(cpu_id, cpu.cgroup_slot)?;
    let time_counter = &mut counters.run[class % 2];
    publish(time_counter, time_counter.stopped(time));
    Some(counters)
}

#[inline(always)]
pub fn start(cpu: &mut Cpu, time: u64, class: u32, counters: Option<&mut CgroupCounters>) {
    cpu.class = class;
    let time_counter = &mut cpu.time_counters[class as usize % 4];
    publish(time_counter, time_counter.started(time));
    if let Some(counters) = counters {
        let time_counter = &mut counters.run[class as usize % 2];
        publish(time_counter, time_counter.started(time));
    }
}

/// Gives the time slice that has just ended to the cgroup that the task moved to during it.
#[inline(always)]
pub fn hand_over(event: &Recorder, from: &mut CgroupCounters, to: &mut CgroupCounters) {
    let (class, since) = (event.cpu.class as usize % 2, event.cpu.since);
    from.run[class] = from.run[class].started(event.now).stopped(since);
    to.run[class] = to.run[class].started(since).stopped(event.now);
}

/// The one cause of a brief delay that lies within the time slice that has just ended.
#[inline(always)]
pub fn of_last_slice(cpu: &Cpu, slot: &TaskSlot) -> usize {
    match cpu.class {
        class if class == Class::Idle as u32 => Cause::IdleCpu as usize,
        class if class == Class::Kernel as u32 => Cause::KernelThread as usize,
        _ if cpu.cgroup_slot == slot.cgroup_slot => Cause::OwnCgroup as usize,
        _ => Cause::OtherCgroup as usize,
    }
}
