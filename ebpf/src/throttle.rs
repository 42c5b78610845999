//! How long a CPU quota, the cgroup's own or an ancestor's, held a task back, and whose it was.
//!
//! Throttling has no tracepoint, but each cgroup's run queue times it. Those times are on the
//! scheduler's clocks, so only their differences are used.

use runlag_layout::{
    CGROUP_LEVELS, COARSE_SHIFT, Field, Quota, TaskSlot, ThrottleClock, TimeCounter, coarse,
};

use crate::kernel::{Address, Cgroup, Pointer, Reader, Task, between, config, load, probe};
use crate::maps::{CONTROL, entry};

/// Shorter delays are not worth the cache misses.
pub const SHORTEST_NS: u64 = 50_000;

#[inline(always)]
fn clock_is(kind: ThrottleClock) -> bool {
    config!(throttle_clock) == kind as u32
}

/// A real-time task has a queue in its cgroup too, but no quota applies to it.
#[inline(always)]
pub fn applies_to(task: Task<impl Reader>) -> bool {
    !clock_is(ThrottleClock::None) && task.is_fair()
}

#[inline(always)]
pub fn has_quota<R: Reader>(task: Task<R>) -> bool {
    // Older kernels do not hand a cgroup v2 quota down the tree, so it shows only once it bites.
    !clock_is(ThrottleClock::None)
        && (task.0.field::<R>(Field::TaskGroup).field::<i64>(Field::GroupQuota) > 0
            || has_been_throttled(task))
}

#[inline(always)]
fn has_been_throttled<R: Reader>(task: Task<R>) -> bool {
    let queue: R = task.0.field(Field::TaskQueue);
    queue.field::<u64>(Field::QueueThrottleTotal) != 0
        || queue.field::<u32>(Field::QueueThrottleCount) != 0
}

/// Where tasks are throttled one by one, a task that was not gets to run in a throttled cgroup.
#[inline(always)]
fn is_exempt(task: Task<impl Reader>) -> bool {
    clock_is(ThrottleClock::PerTask) && task.0.field::<u8>(Field::TaskIsThrottled) == 0
}

#[inline(always)]
fn time_counter(total: u64, start: u64, count: u32) -> TimeCounter {
    let is_counted = clock_is(ThrottleClock::Task) || clock_is(ThrottleClock::Pelt);
    let is_throttled = if is_counted { count != 0 } else { start != 0 };
    TimeCounter::new(total, is_throttled.then_some(start))
}

#[inline(always)]
fn time_counter_of(queue: impl Reader) -> TimeCounter {
    let total = queue.field(Field::QueueThrottleTotal);
    time_counter(
        total,
        queue.field(Field::QueueThrottleStart),
        queue.field(Field::QueueThrottleCount),
    )
}

/// Notes where the task's queue stands as the task becomes ready.
#[inline(always)]
pub fn begin(task: Task, slot: &mut TaskSlot, now: u64) {
    if slot.has_quota == 0 || clock_is(ThrottleClock::None) {
        return;
    }
    slot.throttled_elsewhere = 0;
    if is_exempt(task) {
        slot.throttle_noted_at = 0;
    } else {
        slot.throttle = time_counter_of(task.0.field::<Pointer>(Field::TaskQueue));
        slot.group_entity = task.0.field::<Pointer>(Field::TaskGroupEntity).address();
        slot.throttle_noted_at = now;
    }
}

/// The present moment. An idle CPU's own clocks stand still, `lag` behind.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: u64,
    pub lag: u64,
}

/// How long `queue` has been throttled since the slot's note.
#[inline(always)]
fn since_noted<R: Reader>(queue: R, slot: &TaskSlot, at: Moment) -> u64 {
    let run_queue: R = queue.field(Field::QueueRunQueue);
    let mut clock = run_queue.field::<u64>(Field::RunQueueThrottleClock).wrapping_add(at.lag);
    if clock_is(ThrottleClock::Pelt) {
        clock = clock.wrapping_sub(run_queue.field(Field::RunQueueLostIdle));
    }
    let clock_then = clock.wrapping_sub(at.now.wrapping_sub(slot.throttle_noted_at));
    between(slot.throttle.at(clock_then), time_counter_of(queue).at(clock))
}

#[inline(always)]
fn elsewhere(slot: &TaskSlot) -> u64 {
    u64::from(slot.throttled_elsewhere) << COARSE_SHIFT
}

/// The time throttled since [`begin`], for a task that has stayed in its cgroup.
#[inline(always)]
pub fn elapsed<R: Reader>(task: Task<R>, slot: &mut TaskSlot, at: Moment) -> u64 {
    if slot.has_quota == 0 {
        if !has_quota(task) {
            return 0;
        }
        // The quota is new, or has only just bitten, so all that the queue has counted is recent.
        (slot.throttle, slot.throttle_noted_at, slot.throttled_elsewhere) =
            (TimeCounter::default(), at.now, 0);
        slot.has_quota = 1;
    }
    if slot.throttle_noted_at == 0 {
        return elsewhere(slot);
    }
    elsewhere(slot) + since_noted(task.0.field::<R>(Field::TaskQueue), slot, at)
}

/// The same for a task that has moved to another cgroup, or is seen for the first time.
///
/// Nothing was noted of its new queue. But a CPU does not stay idle while a task may run on it, so
/// under a quota that has bitten, `idle` time counts as throttled.
#[inline(always)]
pub fn elapsed_across_move<R: Reader>(
    task: Task<R>,
    slot: &TaskSlot,
    at: Moment,
    idle: u64,
) -> u64 {
    let mut throttled = elsewhere(slot);
    if slot.throttle_noted_at != 0 && slot.group_entity != 0 {
        let queue: Address = Address(slot.group_entity).field(Field::EntityQueue);
        let mut noted = since_noted(queue, slot, at);
        // The old queue can stay throttled after the task has left it.
        let moved_at = entry(&CONTROL, 0).map_or(0, |control| load(&control.moved_at));
        if moved_at > slot.throttle_noted_at {
            noted = noted.min(moved_at - slot.throttle_noted_at);
        }
        throttled += noted;
    }
    if throttled != 0 || has_been_throttled(task) { throttled.max(idle) } else { 0 }
}

/// Whether a quota is holding the task back right now.
#[inline(always)]
pub fn is_throttled<R: Reader>(task: Task<R>) -> bool {
    applies_to(task)
        && !is_exempt(task)
        && task.0.field::<R>(Field::TaskQueue).field::<u32>(Field::QueueThrottleCount) != 0
}

/// Finds the quota that last throttled the queue of a cgroup's scheduling entity.
///
/// A throttled cgroup stamps the time on its own queue and on all those below it. So the quota is
/// the highest one whose queue's stamp is as recent as that of the task's.
#[cold]
#[inline(never)]
#[unsafe(export_name = "find_quota")]
pub fn find_quota(mut entity: Address, quota: &mut Quota) {
    let queue_of = |entity: Address| entity.field::<Address>(Field::EntityQueue);
    let throttled_at: u64 = queue_of(entity).field(Field::QueueThrottledAt);
    if throttled_at == 0 {
        return;
    }
    for _ in 0..CGROUP_LEVELS {
        if entity.0 == 0 {
            break;
        }
        let queue = queue_of(entity);
        let group: Address = queue.field(Field::QueueGroup);
        let runtime_ns: u64 = group.field(Field::GroupOwnQuota);
        if runtime_ns != u64::MAX && queue.field::<u64>(Field::QueueThrottledAt) >= throttled_at {
            let cgroup_id = Cgroup::<Address>(group.field(Field::GroupCgroup)).node().id().into();
            *quota = Quota { cgroup_id, runtime_ns, period_ns: group.field(Field::GroupPeriod) };
        }
        entity = entity.field(Field::EntityParent);
    }
}

/// Settles with the queue that a task is about to leave, and notes where the one on `cpu` stands.
#[inline(always)]
pub fn migrate(task: Task, slot: &mut TaskSlot, cpu: u32, now: u64) {
    if slot.has_quota == 0 || clock_is(ThrottleClock::None) {
        return;
    }
    let is_brief = now.wrapping_sub(slot.throttle_noted_at) < SHORTEST_NS;
    if !is_brief {
        slot.throttled_elsewhere = coarse(elapsed(task, slot, Moment { now, lag: 0 }));
    }
    if clock_is(ThrottleClock::PerTask) {
        // A queued task gets to run first.
        slot.throttle_noted_at = 0;
    } else {
        (slot.throttle, slot.throttle_noted_at, slot.group_entity) =
            (time_counter_on(task, cpu), now, 0);
    }
}

#[inline(always)]
fn time_counter_on(task: Task, cpu: u32) -> TimeCounter {
    let queues: Address =
        probe(task.0.field::<Pointer>(Field::TaskGroup), config!(probed.group_queues));
    time_counter_of(probe::<Address>(queues, cpu * 8))
}
