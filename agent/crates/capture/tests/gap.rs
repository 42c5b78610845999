//! When the kernel's own records rule a delay out.

use runlag_layout::{Claim, KernelView, Stamp, State, ran_unseen};

const MS: u64 = 1_000_000;

fn has_gap(state: State, switch_count: u32, since_last_run: Option<u64>) -> bool {
    let claim = Claim { delay: 100 * MS, left: Stamp::new(1000, state), switch_count: 7 };
    ran_unseen(claim, KernelView { switch_count, since_last_run })
}

#[test]
fn a_switch_that_was_not_seen_is_found_without_sched_info() {
    assert!(!has_gap(State::Runnable, 7, None));
    assert!(has_gap(State::Runnable, 8, None));
    assert!(has_gap(State::Sleeping, 8, None));
}

#[test]
fn a_stale_clock_refutes_nothing_when_the_counts_agree() {
    assert!(!has_gap(State::Sleeping, 7, Some(0)));
    assert!(!has_gap(State::Preempted, 7, Some(0)));
}

#[test]
fn a_task_without_a_count_is_checked_by_when_it_last_ran() {
    assert!(!has_gap(State::Unseen, 99, Some(900 * MS)));
    assert!(has_gap(State::Unseen, 99, Some(MS)));
}
