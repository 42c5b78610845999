//! The switch hook, where every duration is computed.

use aya_log_ebpf::warn;
use runlag_layout::{
    Arrival, BACKGROUND, Body, Cause, CgroupCounters, Class, Cpu, Histogram, LONGEST_DELAY, Loss,
    Stamp, State, TaskSlot, UNKNOWN, WHOLE_SHARE, WHOLE_SMALL_SHARE, waker,
};

use crate::cgroups::Change;
use crate::delay::Wait;
use crate::kernel::{Address, Reader, Task, between, config, load, settings};
use crate::maps::{CONTROL, entry, publish};
use crate::recorder::{LOG, Recorder, count_loss};
use crate::resync::resync;
use crate::throttle::Moment;
use crate::{causes, cgroups, delay, interruptions, notices, tasks, throttle};

/// The kernel's time of a task's arrival can be a tick off, so a shorter delay stays unknown.
const SHORTEST_UNSEEN_NS: u64 = 10_000_000;

#[inline(always)]
pub fn record(prev: Task, state: State, next: Task) -> Option<()> {
    let generation = cgroups::generation()?;
    let mut event = Recorder::begin()?;
    // Through memory, or the verifier walks the rest of the hook once for each state.
    publish(&mut event.cpu.leaving, state as u32);
    let state = load(&event.cpu.leaving) % State::COUNT as u32;
    let tid = prev.tid();
    if prev.0.address() != event.cpu.task {
        resync_and_settle(&mut event, prev);
    }
    if event.now >= event.cpu.fresh_until {
        interruptions::copy_clocks(event.cpu, next, event.now);
    }
    let counters = causes::stop(event.cpu, event.cpu_id, event.now);
    let cgroup_id = if tid == 0 {
        event.cpu.totals.idle_switches += 1;
        0
    } else {
        let slot = slot_or_spare(prev, tid, event.cpu);
        cgroups::follow(prev, slot, event.cpu, generation);
        leave(&mut event, prev, slot, state, counters)
    };
    let last_switch = core::mem::replace(&mut event.cpu.since, event.now);
    let next = arrive(&mut event, next, generation, last_switch);
    let (state, interrupted_share) = (state as u8, event.cpu.interrupted_share as u8);
    event.finish(prev.subject(tid), Body::Switch { state, cgroup_id, interrupted_share, next });
    Some(())
}

/// For a task that came to the CPU unseen. If that was the only one of its switches to be skipped, the
/// kernel knows when its delay ended. That counts in the totals and may send a notice, but has no record.
#[inline(always)]
fn resync_and_settle(event: &mut Recorder, task: Task) -> Option<()> {
    let slot = if task.tid() == 0 { None } else { tasks::slot(task, task.tid()) };
    let waited = slot.as_ref().map(|slot| (slot.switched, load(&slot.woken), slot.woken_before));
    let known_until = event.cpu.since.max(event.cpu.synced_at);
    resync(event.cpu, event.cpu_id, event.now, Task::<Address>::current());
    let (slot, (left, woken, woken_before), came) = (slot?, waited?, event.cpu.synced_at);
    // The count has the switch that is under way.
    let has_run_once = left.has_left() && task.switch_count() == slot.switch_count.wrapping_add(1);
    let is_arrival_known = config!(has_sched_info) != 0 && came > known_until && known_until != 0;
    let ready = if left.left_runnable() { left.time() } else { left.time().max(woken) };
    let delay = between(ready, came);
    let was_ready = left.left_runnable() || woken != woken_before;
    if !has_run_once || !is_arrival_known || !was_ready || delay < SHORTEST_UNSEEN_NS {
        return None;
    }
    // The clocks of interrupts and steal have run on since.
    (slot.switch_count, slot.clocks.updated) = (task.switch_count(), 0);
    let at = Moment { now: came, lag: came.wrapping_sub(event.now) };
    let wait = Wait { cpu_id: event.cpu_id, at, delay, left, change: Change::None };
    settle(event.cpu, task, slot, cgroups::counters(event.cpu_id, slot.cgroup_slot)?, &wait);
    Some(())
}

/// Ends a task's time slice on the CPU, and returns its cgroup's id.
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
    slot.switch_count = task.switch_count();
    // A wakeup that is over only cancelled an earlier sleep. Were this sleep's wakeup skipped, it
    // would start a false delay.
    let woken = load(&slot.woken);
    if woken != slot.woken_before && state > State::Waking as u32 && !task.is_being_woken() {
        slot.woken_before = woken;
    }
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
        slot.clocks = event.cpu.clocks;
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
    (event.cpu.task, event.cpu.tid) = (task.0.address(), tid);
    if tid == 0 {
        causes::start(event.cpu, now, Class::Idle as u32, None);
        return arrival;
    }
    let slot = slot_or_spare(task, tid, event.cpu);
    let change = cgroups::follow(task, slot, event.cpu, generation);
    let mut counters = cgroups::counters(event.cpu_id, slot.cgroup_slot);

    let (left, woken) = (slot.switched, load(&slot.woken));
    let was_woken = woken != slot.woken_before;
    slot.woken_before = woken;
    publish(&mut slot.switched, Stamp::new(now, State::OnCpu));
    arrival.left = left;

    // A sleeper is woken once, so the latest wakeup is the one that counts: any earlier one only
    // cancelled a sleep. One that beat the switch-out makes the task ready from the switch-out.
    if left.left_runnable() || was_woken {
        let mut ready = left.time();
        if !left.left_runnable() {
            ready = ready.max(woken);
            arrival.waker = waker(slot.waker_tid, slot.waker_cpu.into());
        }
        let delay = between(ready, now);
        match &mut counters {
            Some(counters) if delay < throttle::SHORTEST_NS && ready >= last_switch => {
                arrival.delay = delay;
                count_delay(event.cpu, counters, delay);
                counters.causes[causes::of_last_slice(event.cpu, slot)] += delay;
            }
            Some(counters) => {
                let wait =
                    Wait { cpu_id: event.cpu_id, at: Moment { now, lag: 0 }, delay, left, change };
                let settled = settle(event.cpu, task, slot, counters, &wait);
                (arrival.delay, arrival.throttled_share) =
                    (settled & UNKNOWN, (settled >> 48) as u16);
                if settled == UNKNOWN {
                    (arrival.left, arrival.waker) = (verified(task, slot, left), 0);
                } else {
                    [arrival.interrupt_share, arrival.steal_share] = load(&event.cpu.delay_shares);
                }
            }
            None => observe(&mut event.cpu.totals.delay, delay),
        }
    } else {
        missed_wakeup(event.cpu, left);
        arrival.left = verified(task, slot, left);
    }
    if arrival.left.has_left() {
        observe(&mut event.cpu.totals.wait[left.state() as usize], between(left.time(), now));
    }
    event.cpu.cgroup_slot = slot.cgroup_slot;
    causes::start(event.cpu, now, slot.class.into(), counters);
    arrival
}

/// `left`, unless the task has run since without being seen.
#[inline(always)]
fn verified(task: Task, slot: &TaskSlot, left: Stamp) -> Stamp {
    if task.switch_count() == slot.switch_count { left } else { Stamp::default() }
}

#[inline(always)]
fn count_delay(cpu: &mut Cpu, counters: &mut CgroupCounters, delay: u64) {
    observe(&mut cpu.totals.delay, delay);
    counters.delays[settings().cgroup_bounds.bucket(delay)] += 1;
}

/// Checks any delay, and charges it to the task's cgroup cause by cause. Returns it as the flight
/// record has it, with throttling's share above bit 48.
#[cold]
#[inline(never)]
#[unsafe(export_name = "settle_delay")]
fn settle(
    cpu: &mut Cpu,
    task: Task,
    slot: &mut TaskSlot,
    counters: &mut CgroupCounters,
    wait: &Wait,
) -> u64 {
    if wait.delay >= throttle::SHORTEST_NS && delay::has_gap(task, slot, wait) {
        count_loss(cpu, Loss::Switch);
        return UNKNOWN;
    }
    // SAFETY: the CPU's entry is in a map, and only this function uses its draft.
    let notice = unsafe { &mut *core::ptr::from_mut(&mut cpu.draft) };
    delay::measure(task, slot, (cpu, counters), wait, notice);
    let mut delay = 0u64;
    for (total, part) in counters.causes.iter_mut().zip(&notice.causes) {
        let part = load(part);
        (*total, delay) = (total.wrapping_add(part), delay.wrapping_add(part));
    }
    let part = |cause: Cause| load(&notice.causes[cause as usize]);
    let (interrupt, steal) = (part(Cause::Interrupt), part(Cause::Steal));
    cpu.delay_shares = [0; _];
    if interrupt | steal != 0
        && let Some(total) = cgroups::interruptions(wait.cpu_id, slot.cgroup_slot)
    {
        total.interrupt = total.interrupt.wrapping_add(interrupt);
        total.steal = total.steal.wrapping_add(steal);
        delay += interrupt + steal;
        let share = |part: u64| ((part * WHOLE_SMALL_SHARE + delay / 2) / delay.max(1)) as u8;
        cpu.delay_shares = [share(interrupt), share(steal)];
    }
    count_delay(cpu, counters, delay);
    if delay >= config!(notable_ns) {
        report(cpu, task, slot, wait, delay);
    } else {
        notice.is_background = 0;
    }
    let throttled = load(&cpu.draft.causes[Cause::Throttled as usize]);
    let share = if throttled == 0 { 0 } else { throttled * WHOLE_SHARE / delay.max(1) };
    share << 48 | (load(&cpu.draft.is_background) * BACKGROUND) | delay.min(LONGEST_DELAY)
}

/// Completes the CPU's draft and sends it, if the filters allow.
#[cold]
#[inline(never)]
#[unsafe(export_name = "report_delay")]
fn report(cpu: &mut Cpu, task: Task, slot: &TaskSlot, wait: &Wait, delay: u64) {
    let (notice, is_incident) = (&mut cpu.draft, delay >= config!(incident_ns));
    notice.is_background = task.is_background().into();
    delay::identify(task, notice);
    let mut is_sent = false;
    if notices::admit(notice, slot.cgroup_slot, wait.at.now, delay) {
        delay::describe(task, slot, wait, notice);
        is_sent = notices::send(notice, is_incident);
    }
    if is_incident && !is_sent {
        count_loss(cpu, Loss::Incident);
    }
}

#[inline(always)]
fn observe(histogram: &mut Histogram, value: u64) {
    histogram.counts[settings().bounds.bucket(value)] += 1;
    histogram.sum = histogram.sum.wrapping_add(value);
}

#[inline(always)]
fn slot_or_spare(task: Task, tid: u32, cpu: &mut Cpu) -> &'static mut TaskSlot {
    tasks::slot(task, tid).unwrap_or_else(|| spare_slot(cpu))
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
