//! Measures a delay that is too long for the switch hook's fast path, be it over or not.

use runlag_layout::{
    Cause, CgroupCounters, Claim, Cpu, DELAY_TAG, DelayNotice, Field, KernelView, Quota, Stamp,
    TaskSlot, deduct, ran_unseen, split,
};

use crate::cgroups::Change;
use crate::kernel::{Address, Reader, Task, between, config};
use crate::throttle::Moment;
use crate::{causes, deadline, interruptions, throttle};

/// A wait for a CPU, as the hooks saw it.
pub struct Wait {
    pub cpu_id: u32,
    pub at: Moment,
    pub delay: u64,
    /// How the task last left a CPU.
    pub left: Stamp,
    /// What has become of its cgroup since then.
    pub change: Change,
}

/// The scheduler's clock on the task's CPU. Only for kernels with `has_run_queue`.
#[inline(always)]
fn clock(task: Task<impl Reader>, wait: &Wait) -> u64 {
    task.run_queue().field::<u64>(Field::RunQueueClock).wrapping_add(wait.at.lag)
}

/// Whether the kernel's own records show that the task ran during the wait.
#[inline(always)]
pub fn has_gap(task: Task<impl Reader>, slot: &TaskSlot, wait: &Wait) -> bool {
    let claim = Claim { delay: wait.delay, left: wait.left, switch_count: slot.switch_count };
    let mut kernel = KernelView { switch_count: task.switch_count(), since_last_run: None };
    if config!(has_sched_info) != 0 {
        // Some kernels keep the time only while delay accounting is on.
        let time: u64 = task.0.field(Field::TaskLastArrival);
        if time != 0 {
            kernel.since_last_run = Some(between(time, clock(task, wait)));
        }
    }
    ran_unseen(claim, kernel)
}

/// Splits the wait into `notice.causes`. They add up to less if the task chose to wait for a part.
#[inline(always)]
pub fn measure(
    task: Task<impl Reader>,
    slot: &mut TaskSlot,
    (cpu, counters): (&Cpu, &CgroupCounters),
    wait: &Wait,
    notice: &mut DelayNotice,
) {
    let mut elapsed = causes::read(cpu, counters, wait.at.now).minus(slot.readings);
    if wait.change != Change::None {
        // The readings are another cgroup's. The CPU's last task stands for all that ran.
        let user = wait.delay.wrapping_sub(elapsed.idle).wrapping_sub(elapsed.kernel);
        elapsed.own = if cpu.cgroup_slot == slot.cgroup_slot { user } else { 0 };
    }
    let throttled = if wait.delay < throttle::SHORTEST_NS {
        0
    } else if throttle::applies_to(task) {
        if wait.change == Change::Cgroup {
            throttle::elapsed_across_move(task, slot, wait.at, between(0, elapsed.idle))
        } else {
            throttle::elapsed(task, slot, wait.at)
        }
    } else if config!(has_run_queue) != 0 && wait.left.left_runnable() && deadline::applies_to(task)
    {
        let early = deadline::before_period(task, wait.delay, clock(task, wait));
        if early != 0 && deadline::has_yielded(task) {
            // The readings date from the yield, so they say nothing of what is left.
            notice.causes = [0; _];
            notice.causes[causes::of_last_slice(cpu, slot)] = wait.delay - early;
            return;
        }
        early
    } else {
        0
    };
    notice.causes = split(wait.delay, throttled, elapsed);
    if wait.delay < throttle::SHORTEST_NS || slot.clocks.updated == 0 {
        return;
    }
    let clocks = interruptions::read(cpu, wait.at.now, || task.run_queue()).minus(slot.clocks);
    if clocks.interrupt | clocks.steal != 0 {
        let is_woken_from_afar =
            !wait.left.left_runnable() && u32::from(slot.waker_cpu) != wait.cpu_id;
        let waking_ns = if is_woken_from_afar { between(0, elapsed.idle) } else { 0 };
        let taken = clocks.during(wait.delay, cpu.kernel_interrupt == 0, waking_ns);
        deduct(&mut notice.causes, wait.delay, taken);
    }
}

/// Fills in who the task is.
#[inline(always)]
pub fn identify(task: Task<impl Reader>, notice: &mut DelayNotice) {
    let subject = task.subject(task.tid());
    (notice.comm, notice.tid, notice.pid) = (subject.comm, subject.tid, subject.pid);
}

/// Fills in where and when the task waited, and under whose quota.
#[inline(always)]
pub fn describe<R: Reader>(task: Task<R>, slot: &TaskSlot, wait: &Wait, notice: &mut DelayNotice) {
    (notice.tag, notice.time) = (DELAY_TAG, wait.at.now);
    (notice.cgroup_id, notice.cpu, notice.quota) = (slot.cgroup_id, wait.cpu_id, Quota::default());
    if notice.causes[Cause::Throttled as usize] == 0 {
        return;
    }
    if !throttle::applies_to(task) {
        notice.quota = deadline::quota(task);
    } else if wait.change == Change::Cgroup && slot.throttle_noted_at != 0 {
        throttle::find_quota(Address(slot.group_entity), &mut notice.quota);
    } else {
        throttle::find_quota(
            Address(task.0.address()).field(Field::TaskGroupEntity),
            &mut notice.quota,
        );
    }
}
