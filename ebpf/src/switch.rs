//! The switch hook, where every duration is computed.

use aya_log_ebpf::warn;
use runlag_layout::{Arrival, Body, Cpu, Histogram, Loss, Stamp, State, TaskSlot, UNKNOWN};

use crate::kernel::{CONFIG, Task, load};
use crate::maps::{CONTROL, entry, publish};
use crate::recorder::{LOG, Recorder, count_loss};
use crate::{cgroups, tasks};

#[inline(always)]
pub fn record(prev: Task, state: State, next: Task) -> Option<()> {
    let mut event = Recorder::begin()?;
    let tid = prev.tid();
    if tid != event.cpu.current.tid {
        missed_switch(event.cpu);
    }
    let cgroup_id = if tid == 0 {
        event.cpu.totals.idle_switches += 1;
        0
    } else {
        leave(&mut event, prev, tid, state)
    };
    event.cpu.current.since = event.now;
    let next = arrive(&mut event, next);
    event.finish(prev.subject(tid), Body::Switch { state: state as u8, cgroup_id, next });
    Some(())
}

/// Ends a task's stay on the CPU, and returns its cgroup's id.
#[inline(always)]
fn leave(event: &mut Recorder, task: Task, tid: u32, state: State) -> u32 {
    let cpu = &mut *event.cpu;
    cpu.totals.switches[state as usize] += 1;
    let slot = slot_or_spare(tid, cpu);
    publish(&mut slot.switched, Stamp::new(event.now, state));
    let cgroup_id = cgroups::follow(task, slot, cpu);
    if cpu.current.since != 0 {
        let run = event.now.saturating_sub(cpu.current.since);
        observe(&mut cpu.totals.run, &CONFIG.bounds, run);
        if let Some(counters) = cgroups::counters(event.cpu_id, slot.cgroup_slot) {
            counters.run += run;
        }
    }
    if matches!(state, State::Zombie | State::Dead) {
        tasks::release(slot);
    }
    cgroup_id
}

/// Ends a task's wait.
#[inline(always)]
fn arrive(event: &mut Recorder, task: Task) -> Arrival {
    let (cpu, now, tid) = (&mut *event.cpu, event.now, task.tid());
    let mut arrival =
        Arrival { tid, prio: task.prio(), left: Stamp::default(), delay: UNKNOWN, waker: 0 };
    cpu.current.tid = tid;
    if tid == 0 {
        return arrival;
    }
    let slot = slot_or_spare(tid, cpu);
    cgroups::follow(task, slot, cpu);
    cpu.current.cgroup_slot = slot.cgroup_slot;

    let (left, woken) = (slot.switched, load(&slot.woken));
    let was_woken = woken != slot.woken_before;
    slot.woken_before = woken;
    publish(&mut slot.switched, Stamp::new(now, State::OnCpu));
    arrival.left = left;
    if left.has_left() {
        let wait = &mut cpu.totals.wait[left.state() as usize];
        observe(wait, &CONFIG.bounds, now.saturating_sub(left.time()));
    }

    // A sleeper is woken once, so the latest wakeup is the one that counts: any earlier one only
    // cancelled a sleep. One that beat the switch-out makes the task ready from the switch-out.
    let ready = if left.left_runnable() {
        left.time()
    } else if was_woken {
        arrival.waker = slot.waker;
        woken.max(left.time())
    } else {
        missed_wakeup(cpu, left);
        return arrival;
    };
    let delay = now.saturating_sub(ready);
    arrival.delay = delay.min(UNKNOWN);
    observe(&mut cpu.totals.delay, &CONFIG.bounds, delay);
    if let Some(counters) = cgroups::counters(event.cpu_id, slot.cgroup_slot) {
        observe(&mut counters.delay, &CONFIG.cgroup_bounds, delay);
    }
    arrival
}

#[inline(always)]
fn observe<const N: usize>(histogram: &mut Histogram<N>, bounds: &[u64; N], value: u64)
where
    [u64; N]: Default,
{
    // A binary search without branches, which real latencies would mispredict.
    let mut bucket = 0;
    let mut step = N / 2;
    while step > 0 {
        let is_above = load(&bounds[(bucket + step - 1) % N]).wrapping_sub(value) >> 63;
        bucket += is_above as usize * step;
        step /= 2;
    }
    histogram.counts[bucket % N] += 1;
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
    cpu.totals.lost[Loss::Switch as usize] += u64::from(cpu.current.since != 0);
    cpu.current.since = 0;
}

#[cold]
#[inline(never)]
#[unsafe(export_name = "missed_wakeup")]
fn missed_wakeup(cpu: &mut Cpu, left: Stamp) {
    // A sleep that began before the hooks were in place may have ended before, too.
    let armed_at = entry(&CONTROL, 0).map_or(0, |control| control.armed_at);
    if armed_at != 0 && left.time() > armed_at {
        count_loss(cpu, Loss::Wakeup);
    }
}
