//! How long a CPU quota, the cgroup's own or an ancestor's, held a task back.
//!
//! Throttling has no tracepoint, but each cgroup's run queue times it. Those times are on the
//! scheduler's clocks, so only their differences are used.

use runlag_layout::{Field, Stopwatch, TaskSlot, ThrottleClock};

use crate::kernel::{Pointer, Task, config, probe};

/// Shorter delays are not worth the cache misses.
pub const SHORTEST_NS: u64 = 50_000;

#[inline(always)]
fn clock_is(kind: ThrottleClock) -> bool {
    config!(throttle_clock) == kind as u32
}

#[inline(always)]
pub fn has_quota(task: Task) -> bool {
    if clock_is(ThrottleClock::None) {
        return false;
    }
    // Older kernels do not hand a cgroup v2 quota down the tree, so it shows only once it bites.
    task.0.field::<Pointer>(Field::TaskGroup).field::<i64>(Field::GroupQuota) > 0
        || task.0.field::<Pointer>(Field::TaskQueue).field::<u64>(Field::QueueThrottleTotal) != 0
        || is_throttled(task)
}

#[inline(always)]
pub fn is_throttled(task: Task) -> bool {
    !clock_is(ThrottleClock::None)
        && task.0.field::<Pointer>(Field::TaskQueue).field::<u32>(Field::QueueThrottleCount) != 0
}

#[inline(always)]
fn stopwatch(total: u64, start: u64, count: u32) -> Stopwatch {
    let is_counted = clock_is(ThrottleClock::Task) || clock_is(ThrottleClock::Pelt);
    let is_throttled = if is_counted { count != 0 } else { start != 0 };
    Stopwatch::new(total, is_throttled.then_some(start))
}

#[inline(always)]
fn stopwatch_of(queue: Pointer) -> Stopwatch {
    let total = queue.field(Field::QueueThrottleTotal);
    stopwatch(total, queue.field(Field::QueueThrottleStart), queue.field(Field::QueueThrottleCount))
}

/// Notes where the task's queue stands as the task becomes ready.
#[inline(always)]
pub fn begin(task: Task, slot: &mut TaskSlot, now: u64) {
    if slot.has_quota != 0 && !clock_is(ThrottleClock::None) {
        slot.throttle = stopwatch_of(task.0.field(Field::TaskQueue));
        slot.throttle_noted_at = now;
        slot.throttled_elsewhere = 0;
    }
}

/// The time throttled since [`begin`].
#[inline(always)]
pub fn elapsed(task: Task, slot: &mut TaskSlot, now: u64) -> u64 {
    if clock_is(ThrottleClock::None) {
        return 0;
    }
    if slot.has_quota == 0 {
        if !has_quota(task) {
            return 0;
        }
        // The quota is new, or has only just bitten, so all that the queue has counted is recent.
        (slot.throttle, slot.throttle_noted_at, slot.throttled_elsewhere) =
            (Stopwatch::default(), now, 0);
        slot.has_quota = 1;
    }
    if slot.throttle_noted_at == 0 {
        return slot.throttled_elsewhere;
    }
    let queue: Pointer = task.0.field(Field::TaskQueue);
    let run_queue: Pointer = queue.field(Field::QueueRunQueue);
    let mut clock: u64 = run_queue.field(Field::RunQueueClock);
    if clock_is(ThrottleClock::Pelt) {
        clock = clock.wrapping_sub(run_queue.field(Field::RunQueueLostIdle));
    }
    let clock_then = clock.wrapping_sub(now.wrapping_sub(slot.throttle_noted_at));
    let here = stopwatch_of(queue).at(clock).wrapping_sub(slot.throttle.at(clock_then));
    slot.throttled_elsewhere + (here as i64).max(0) as u64
}

/// Settles with the queue that a task is about to leave, and notes where the one on `cpu` stands.
#[inline(always)]
pub fn migrate(task: Task, slot: &mut TaskSlot, cpu: u32, now: u64) {
    if slot.has_quota == 0 {
        return;
    }
    let is_brief = now.wrapping_sub(slot.throttle_noted_at) < SHORTEST_NS;
    if !is_brief {
        slot.throttled_elsewhere = elapsed(task, slot, now);
    }
    // Where tasks are throttled one by one, a queued task gets to run first.
    let ahead = if clock_is(ThrottleClock::PerTask) { None } else { stopwatch_on(task, cpu) };
    slot.throttle = ahead.unwrap_or_default();
    slot.throttle_noted_at = if ahead.is_some() { now } else { 0 };
}

#[inline(always)]
fn stopwatch_on(task: Task, cpu: u32) -> Option<Stopwatch> {
    let queues = probe(task.0.field(Field::TaskGroup), config!(probed.group_queues))?;
    let queue = probe(queues, cpu * 8)?;
    Some(stopwatch(
        probe(queue, config!(probed.queue_throttle_total))?,
        probe(queue, config!(probed.queue_throttle_start))?,
        probe(queue, config!(probed.queue_throttle_count))?,
    ))
}
