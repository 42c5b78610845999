//! When the kernel's own records rule a delay out.

use runlag_layout::{Claim, KernelView, Loss, Stamp, State, find_gap};

const MS: u64 = 1_000_000;

fn gap(state: State, woken: u64, switch_count: u32, queued: Option<u64>) -> Option<Loss> {
    let claim = Claim { delay: 100 * MS, left: Stamp::new(1000, state), woken, switch_count: 7 };
    find_gap(claim, KernelView { switch_count, since_last_run: queued, since_queued: queued })
}

#[test]
fn a_switch_that_was_not_seen_is_found_without_sched_info() {
    assert_eq!(gap(State::Runnable, 0, 7, None), None);
    assert_eq!(gap(State::Runnable, 0, 8, None), Some(Loss::Switch));
    assert_eq!(gap(State::Sleeping, 2000, 8, None), Some(Loss::Switch));
}

#[test]
fn a_wakeup_from_before_the_sleep_needs_the_kernels_word() {
    assert_eq!(gap(State::Sleeping, 999, 7, Some(99 * MS)), None);
    assert_eq!(gap(State::Sleeping, 999, 7, Some(0)), Some(Loss::Wakeup));
    assert_eq!(gap(State::Sleeping, 999, 7, None), Some(Loss::Wakeup));
}

#[test]
fn a_migration_or_a_slow_wake_up_restarts_sched_info_and_refutes_nothing() {
    assert_eq!(gap(State::Sleeping, 2000, 7, Some(0)), None);
    assert_eq!(gap(State::Preempted, 0, 7, Some(0)), None);
}

#[test]
fn a_task_without_a_count_is_checked_by_when_it_last_ran() {
    assert_eq!(gap(State::Unseen, 2000, 99, Some(900 * MS)), None);
    assert_eq!(gap(State::Unseen, 2000, 99, Some(MS)), Some(Loss::Switch));
}
