//! Which delays the kernel side passes on to the agent.

use runlag_layout::{Admission, NoticeFilter};

const MS: u64 = 1_000_000;
const NOW: u64 = 77 << 30;

#[test]
fn one_noisy_task_does_not_hide_a_shorter_delay_of_another() {
    let mut filter = NoticeFilter::default();
    for delay in 100..900 {
        filter.admit(NOW, 1, delay * MS, true);
    }
    assert_eq!(filter.admit(NOW, 1, 500 * MS, true), None);
    assert_eq!(filter.admit(NOW, 2, 2 * MS, false), Some(Admission::Worst));
    assert_eq!(filter.admit(NOW + (1 << 30), 1, 2 * MS, false), Some(Admission::Worst));
}

#[test]
fn a_storm_is_bounded_and_its_worst_still_passes() {
    let mut filter = NoticeFilter::default();
    let sent =
        (1..10_000).filter_map(|tid| filter.admit(NOW, tid, (20_000 - u64::from(tid)) * MS, true));
    assert_eq!(sent.count(), 4 + 64);
    assert_eq!(filter.admit(NOW, 10_000, 30_000 * MS, true), Some(Admission::Worst));
}

#[test]
fn a_filling_ring_turns_background_work_away_first() {
    let limits = [
        Admission::Worst.ring_limit(true, true),
        Admission::Incident.ring_limit(true, false),
        Admission::Worst.ring_limit(false, false),
        Admission::Worst.ring_limit(true, false),
    ];
    assert!(limits.is_sorted_by(|a, b| a < b));
}
