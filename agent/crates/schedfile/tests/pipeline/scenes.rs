//! Single situations that tools have got wrong.

use runlag_sched::{Event, Kind, Migration, State, Switch, Timehist, TimehistOptions, Wakeup};

use crate::rows;
use crate::simulation::task;

fn switch(time: u64, cpu: u32, prev: u32, state: u8, next: u32) -> Event {
    let (prev, next, state) = (task(prev), task(next), State(state));
    Event { time, cpu, kind: Kind::Switch(Switch { prev, next, state, ..Switch::default() }) }
}

fn wake(time: u64, tid: u32) -> Event {
    Event { time, cpu: 1, kind: Kind::Wakeup(Wakeup { task: task(tid), ..Wakeup::default() }) }
}

/// Task 7 runs from 10 to 20 and from 50 to 60. Gives the delay before its second time slice.
fn delay(state: u8, wakeups: &[u64]) -> Option<u64> {
    let mut events = vec![switch(10, 0, 0, b'R', 7), switch(20, 0, 7, state, 0)];
    events.extend([switch(50, 0, 0, b'R', 7), switch(60, 0, 7, b'S', 0)]);
    events.extend(wakeups.iter().map(|&time| wake(time, 7)));
    events.sort_by_key(|event| event.time);
    rows(&events)[3].delay
}

#[test]
fn the_first_wakeup_of_a_sleeper_starts_its_delay() {
    assert_eq!(delay(b'S', &[30, 40]), Some(20));
    assert_eq!(delay(b'S', &[]), None);
}

#[test]
fn a_preempted_task_is_ready_from_its_switch_out() {
    assert_eq!(delay(b'R', &[]), Some(30));
    assert_eq!(delay(b'R', &[15, 40]), Some(30));
}

#[test]
fn a_wakeup_before_the_switch_out_counts_unless_another_follows() {
    assert_eq!(delay(b'S', &[19]), Some(30));
    assert_eq!(delay(b'S', &[19, 35, 45]), Some(15));
}

#[test]
fn pre_migration_time_ends_at_the_last_migration_of_the_delay() {
    let pre_migration = |migrations: &[u64]| {
        let kind = Kind::Migration(Migration { task: task(7), ..Migration::default() });
        let mut events = vec![wake(30, 7), switch(50, 0, 0, b'R', 7), switch(60, 0, 7, b'S', 0)];
        events.extend(migrations.iter().map(|&time| Event { time, cpu: 1, kind }));
        events.sort_by_key(|event| event.time);
        rows(&events)[1].pre_migration
    };
    assert_eq!(pre_migration(&[33, 42]), Some(12));
    assert_eq!(pre_migration(&[25]), Some(0));
}

#[test]
fn a_reused_tid_is_a_new_task() {
    let fork = Event { time: 90, cpu: 0, kind: Kind::Fork { parent: 1, child: task(7) } };
    let first_life = [switch(10, 0, 0, b'R', 7), switch(20, 0, 7, b'X', 0)];
    let second_life = [fork, wake(95, 7), switch(99, 0, 0, b'R', 7), switch(100, 0, 7, b'S', 0)];
    let events = [&first_life[..], &second_life].concat();
    assert_eq!((rows(&events)[3].wait, rows(&events)[3].delay), (None, Some(4)));

    let mut timehist = Timehist::new(TimehistOptions { summary: true, ..Default::default() });
    events.iter().for_each(|event| timehist.process(event, |_| ()));
    let tasks = timehist.summary(1).tasks;
    assert!(tasks.iter().map(|task| task.sums.runs.total).eq([10, 1]));
}

#[test]
fn a_recording_of_one_thread_s_switch_outs_gives_no_run_times() {
    let rows = rows(&[switch(10, 0, 7, b'S', 0), switch(90, 0, 7, b'S', 0)]);
    assert!(rows.iter().all(|row| row.run.is_none() && row.wait.is_none()));
}

#[test]
fn a_preemption_before_an_unseen_time_slice_does_not_make_the_next_sleep_a_delay() {
    let mut events = vec![switch(10, 0, 7, b'R', 0), switch(20, 1, 7, b'S', 0)];
    events.extend([switch(50, 1, 0, b'R', 7), switch(60, 1, 7, b'S', 0)]);
    assert_eq!((rows(&events)[3].wait, rows(&events)[3].delay), (Some(30), None));
}

#[test]
fn a_clock_that_steps_back_gives_no_value() {
    let events = [switch(50, 1, 7, b'R', 0), switch(49, 0, 0, b'R', 7), switch(60, 0, 7, b'S', 0)];
    let row = rows(&events)[2];
    assert_eq!((row.wait, row.delay, row.run), (None, None, Some(11)));
}

#[test]
fn a_cpu_that_never_idles_is_not_called_idle() {
    let mut timehist = Timehist::new(TimehistOptions { summary: true, ..Default::default() });
    timehist.process(&switch(10, 0, 7, b'R', 8), |_| ());
    let mut text = Vec::new();
    let layout = runlag_sched::print::Layout::default();
    layout.summary(&mut text, &timehist.summary(1), 1, &mut |_| Vec::new());
    assert!(String::from_utf8(text).unwrap().contains("CPU  0 idle for      0.000  msec"));
}
