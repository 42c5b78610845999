//! A `SCHED_DEADLINE` task stays runnable while it waits for its next period.

use runlag_layout::{Field, Quota};

use crate::kernel::{Reader, Task, between};

#[inline(always)]
pub fn applies_to(task: Task<impl Reader>) -> bool {
    task.0.field::<i32>(Field::TaskNormalPrio) < 0
}

/// How much of a wait came before the period in which the task may run.
#[inline(always)]
pub fn before_period(task: Task<impl Reader>, wait: u64, clock: u64) -> u64 {
    if is_between_periods(task) {
        return wait;
    }
    let deadline: u64 = task.0.field(Field::DeadlineAbsolute);
    let start = deadline.wrapping_sub(task.0.field(Field::DeadlineRelative));
    between(between(start, clock), wait)
}

/// Whether it gave the rest of its last period up. A task that ran out of time is left in debt.
#[inline(always)]
pub fn has_yielded(task: Task<impl Reader>) -> bool {
    let left: i64 = task.0.field(Field::DeadlineRuntimeLeft);
    if is_between_periods(task) { left > 0 } else { left == task.0.field(Field::DeadlineRuntime) }
}

#[inline(always)]
fn is_between_periods(task: Task<impl Reader>) -> bool {
    task.0.field::<u8>(Field::DeadlineFlags) & 1 != 0
}

#[inline(always)]
pub fn quota(task: Task<impl Reader>) -> Quota {
    Quota {
        cgroup_id: 0,
        runtime_ns: task.0.field(Field::DeadlineRuntime),
        period_ns: task.0.field(Field::DeadlinePeriod),
    }
}
