//! From switches to the screen, with no kernel and no terminal.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use runlag_api::Selection;
use runlag_api::overview::{CgroupCauses, Overview};
use runlag_capture::{Arrival, Event, Migration, Switch, Task, TaskState, TimeSlice};
use runlag_sched::Name;

use super::aggregator::{Aggregator, Key, Row, Snapshot, WINDOW};
use super::app::App;
use super::occupancy::WaitReason;
use super::{draw, table};

const MS: u64 = 1_000_000;

fn task(tid: u32, name: &[u8]) -> Task {
    Task { tid, pid: tid, prio: 120, comm: *Name::new(name).padded() }
}

/// A time slice from `start` to `end` milliseconds, after a delay. Its cgroup has the task's number.
fn slice(task: Task, cpu: u32, delay: u64, start: u64, end: u64) -> Event {
    let arrival = Arrival {
        tid: task.tid,
        prio: 120,
        wait: None,
        left_as: None,
        is_new: false,
        delay: Some(delay * MS),
        throttled: 0,
        interrupt: 0,
        steal: 0,
        is_background: false,
        waker: None,
    };
    let (slice, state) = (Some(TimeSlice { since: start * MS, arrival }), TaskState::Sleeping);
    Event::Switch(Switch {
        time: end * MS,
        cpu,
        task,
        state,
        cgroup: task.tid,
        slice,
        interrupted_share: 0,
        next: arrival,
    })
}

fn overview(group: &str, counter: u64) -> Overview {
    let cgroup = CgroupCauses {
        id: 9,
        group: group.into(),
        pod: None,
        causes_ns: [0, counter, 0, 0, 0, 0, 0],
    };
    Overview { cgroups: vec![cgroup], waiting: Vec::new() }
}

fn row(snapshot: &Snapshot, key: Key) -> Option<&Row> {
    snapshot.rows.iter().find(|row| row.key == key)
}

#[test]
fn a_selected_task_s_delay_is_blamed_across_a_migration_and_ages_out() {
    let mut aggregator = Aggregator::new(Selection { tid: vec![9], ..Selection::default() }, true);
    aggregator.close_second(overview("/pod", u64::MAX - 4));
    aggregator.name_cgroups(vec![(1, Some("/batch".into()))]);
    let victim = task(9, b"victim");
    let moved = Migration { time: 16 * MS, cpu: 0, task: victim, from: 0, to: 1, by_tid: 1 };
    let events = [
        Event::Migration(moved),
        slice(task(1, b"first"), 0, 0, 0, 17),
        slice(task(2, b"second"), 1, 0, 0, 18),
        slice(victim, 1, 8, 18, 19),
    ];
    events.iter().for_each(|event| aggregator.observe(event));
    let snapshot = aggregator.close_second(overview("/pod", 5));
    assert_eq!(snapshot.rows.len(), 2);
    let pod = row(&snapshot, Key::Cgroup("/pod".into())).unwrap();
    assert_eq!((pod.count, pod.p99, pod.causes.0[1]), (1, Some(8 * MS), 10));
    let behind = |name: &[u8], cgroup: &str, time| {
        (WaitReason::Tasks(Name::new(name), cgroup.into()), time * MS)
    };
    assert_eq!(pod.reasons, [behind(b"first", "/batch", 6), behind(b"second", "(unknown)", 2)]);
    assert!(table::details(pod, false, 80)[2].to_string().contains("first in /batch 75%"));

    let later = (0..WINDOW)
        .map(|_| aggregator.close_second(overview("/pod", 5)))
        .fold(snapshot, |_, it| it);
    let pod = row(&later, Key::Cgroup("/pod".into())).unwrap();
    assert_eq!((pod.max, pod.history[WINDOW]), (None, 8 * MS));
    assert!(row(&later, Key::Task(9)).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn no_name_size_or_key_breaks_the_screen(
        name in prop_oneof![any::<Vec<u8>>(), "[日本é\u{301}/\\[a]{0,40}".prop_map(Vec::from)],
        (width, height) in (0..170_u16, 0..50_u16),
        keys in prop::collection::vec(
            prop::sample::select(&[
                KeyCode::Tab, KeyCode::Right, KeyCode::Esc, KeyCode::End, KeyCode::Down,
                KeyCode::Enter, KeyCode::Char('/'), KeyCode::Char('?'), KeyCode::Char('<'),
                KeyCode::Char('\u{9b}'),
            ][..]),
            0..12,
        ),
    ) {
        let group = runlag_text::escape(&name);
        let mut aggregator = Aggregator::new(Selection::default(), true);
        aggregator.close_second(overview(&group, 0));
        aggregator.observe(&slice(task(1, &name), 0, 0, 0, 10));
        aggregator.observe(&slice(task(9, &name), 0, 8, 10, 11));
        let mut app = App::new(aggregator.close_second(overview(&group, 8)), std::sync::mpsc::channel().0);
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        for key in keys {
            prop_assert!(app.press(key.into()).is_continue());
            let frame = terminal.draw(|frame| draw::screen(frame, &mut app)).unwrap();
            prop_assert!(!frame.buffer.content.iter().any(|it| it.symbol().contains(char::is_control)));
        }
    }
}
