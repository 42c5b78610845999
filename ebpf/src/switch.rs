//! The switch hook, where every duration is computed.

use aya_log_ebpf::warn;
use runlag_layout::{
    Arrival, Body, CgroupCounters, Class, Cpu, Histogram, Loss, Stamp, State, TaskSlot, UNKNOWN,
};

use crate::causes::Wait;
use crate::kernel::{Task, load, settings};
use crate::maps::{CONTROL, entry, publish};
use crate::recorder::{LOG, Recorder, count_loss};
use crate::{causes, cgroups, tasks, throttle};

#[inline(always)]
pub fn record(prev: Task, state: State, next: Task) -> Option<()> {
    let generation = cgroups::generation()?;
    let mut event = Recorder::begin()?;
    // Through memory, or the verifier walks the rest of the hook once for each state.
    publish(&mut event.cpu.leaving, state as u32);
    let state = load(&event.cpu.leaving) % State::COUNT as u32;
    let tid = prev.tid();
    if prev.0.0 as u64 != event.cpu.task {
        missed_switch(event.cpu);
    }
    let counters = causes::stop(&mut event);
    let cgroup_id = if tid == 0 {
        event.cpu.totals.idle_switches += 1;
        0
    } else {
        let slot = slot_or_spare(tid, event.cpu);
        cgroups::follow(prev, slot, event.cpu, generation);
        leave(&mut event, prev, slot, state, counters)
    };
    let last_switch = core::mem::replace(&mut event.cpu.since, event.now);
    let next = arrive(&mut event, next, generation, last_switch);
    event.finish(prev.subject(tid), Body::Switch { state: state as u8, cgroup_id, next });
    Some(())
}

/// Ends a task's stay on the CPU, and returns its cgroup's id.
#[inline(always)]
fn leave(
    event: &mut Recorder,
    task: Task,
    slot: &mut TaskSlot,
    state: u32,
    mut counters: Option<&'static mut CgroupCounters>,
) -> u32 {
    let (now, left, cgroup_id) = (event.now, Stamp::with_code(event.now, state), slot.cgroup_id);
    event.cpu.totals.switches[state as usize] += 1;
    publish(&mut slot.switched, left);
    if event.cpu.since != 0 {
        observe(&mut event.cpu.totals.run, between(event.cpu.since, now));
    }
    if slot.cgroup_slot != event.cpu.cgroup_slot {
        let old =
            core::mem::replace(&mut counters, cgroups::counters(event.cpu_id, slot.cgroup_slot));
        if let (Some(old), Some(new), 1..) = (old, &mut counters, event.cpu.since) {
            causes::hand_over(event, old, new);
        }
    }
    if left.left_runnable() {
        if let Some(counters) = counters {
            slot.readings = causes::read(event.cpu, counters, now);
        }
        throttle::begin(task, slot, now);
    } else if state >= State::Zombie as u32 {
        tasks::release(slot);
    }
    cgroup_id
}

/// Ends a task's wait.
#[inline(always)]
fn arrive(event: &mut Recorder, task: Task, generation: u32, last_switch: u64) -> Arrival {
    let (now, tid) = (event.now, task.tid());
    let mut arrival = Arrival { tid, prio: task.prio(), ..Arrival::UNMEASURED };
    (event.cpu.task, event.cpu.tid) = (task.0.0 as u64, tid);
    if tid == 0 {
        causes::start(event, Class::Idle as u32, None);
        return arrival;
    }
    let slot = slot_or_spare(tid, event.cpu);
    let noted_cgroup = slot.cgroup_slot;
    cgroups::follow(task, slot, event.cpu, generation);
    let mut counters = cgroups::counters(event.cpu_id, slot.cgroup_slot);

    let (left, woken) = (slot.switched, load(&slot.woken));
    let was_woken = woken != slot.woken_before;
    slot.woken_before = woken;
    publish(&mut slot.switched, Stamp::new(now, State::OnCpu));
    arrival.left = left;
    if left.has_left() {
        observe(&mut event.cpu.totals.wait[left.state() as usize], between(left.time(), now));
    }

    // A sleeper is woken once, so the latest wakeup is the one that counts: any earlier one only
    // cancelled a sleep. One that beat the switch-out makes the task ready from the switch-out.
    if left.left_runnable() || was_woken {
        let mut ready = left.time();
        if !left.left_runnable() {
            (ready, arrival.waker) = (ready.max(woken), slot.waker);
        }
        let delay = between(ready, now);
        arrival.delay = delay;
        observe(&mut event.cpu.totals.delay, delay);
        if let Some(counters) = &mut counters {
            counters.delays[settings().cgroup_bounds.bucket(delay)] += 1;
            if delay < throttle::SHORTEST_NS && ready >= last_switch {
                counters.causes[causes::of_last_stay(event.cpu, slot)] += delay;
            } else {
                let wait = Wait { cpu_id: event.cpu_id, now, delay, noted_cgroup };
                let settled = causes::settle(event.cpu, task, slot, counters, &wait);
                (arrival.delay, arrival.throttled_share) =
                    (settled & UNKNOWN, (settled >> 48) as u16);
            }
        }
    } else {
        missed_wakeup(event.cpu, left);
    }
    event.cpu.cgroup_slot = slot.cgroup_slot;
    causes::start(event, slot.class, counters);
    arrival
}

/// Another CPU's clock can be a few nanoseconds ahead.
#[inline(always)]
fn between(earlier: u64, later: u64) -> u64 {
    (later.wrapping_sub(earlier) as i64).max(0) as u64
}

#[inline(always)]
fn observe(histogram: &mut Histogram, value: u64) {
    histogram.counts[settings().bounds.bucket(value)] += 1;
    histogram.sum = histogram.sum.wrapping_add(value);
}

#[inline(always)]
fn slot_or_spare(tid: u32, cpu: &mut Cpu) -> &'static mut TaskSlot {
    tasks::slot(tid).unwrap_or_else(|| spare_slot(cpu))
}

#[cold]
#[inline(never)]
#[unsafe(export_name = "spare_slot")]
fn spare_slot(cpu: &mut Cpu) -> &'static mut TaskSlot {
    if count_loss(cpu, Loss::TaskTable) {
        warn!(&LOG, "the task table is full, so some delays are unknown; raise max-tasks");
    }
    tasks::clear(&mut cpu.spare_slot);
    // SAFETY: the CPU's entry is in a map, and only this hook uses its spare slot.
    unsafe { &mut *core::ptr::from_mut(&mut cpu.spare_slot) }
}

/// Forgets when the CPU last switched, because that was to some other task.
#[inline(always)]
fn missed_switch(cpu: &mut Cpu) {
    cpu.totals.lost[Loss::Switch as usize] += u64::from(cpu.since != 0);
    cpu.since = 0;
}

#[cold]
#[inline(never)]
#[unsafe(export_name = "missed_wakeup")]
fn missed_wakeup(cpu: &mut Cpu, left: Stamp) {
    // A sleep that began before the hooks were in place may have ended before, too.
    let armed_at = entry(&CONTROL, 0).map_or(0, |control| control.armed_at);
    if armed_at != 0 && left.has_left() && left.time() > armed_at {
        count_loss(cpu, Loss::Wakeup);
    }
}
