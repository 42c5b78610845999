//! What holds for every schedule.

use std::collections::BTreeMap;
use std::io::Cursor;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use runlag_perfdata::{Body, Reader, SampleId, Writer, kind};
use runlag_sched::latency::Latency;
use runlag_sched::{Event, Filter, Kind, Row, TimehistOptions, Window};
use runlag_schedfile::Error;

use crate::simulation::{CPUS, schedules};
use crate::{read, rows, rows_with, write};

fn values(row: &Row) -> (u64, u32, u32, [Option<u64>; 3]) {
    (row.time, row.cpu, row.task.tid, [row.wait, row.delay, row.run])
}

/// Each value of `rows` is the true one, or unknown.
fn assert_true_or_unknown(rows: &[Row], truth: &[Row]) {
    for row in rows {
        let true_row = truth.iter().find(|true_row| true_row.time == row.time).unwrap();
        let pairs = values(row).3.into_iter().zip(values(true_row).3);
        assert!(pairs.into_iter().all(|(ours, truth)| ours.is_none() || ours == truth), "{row:?}");
    }
}

/// Lays a file out as perf does: in each round, one CPU's records after another's. The records of
/// CPU 1 in `dropped` are lost.
fn as_rounds(file: &[u8], round: usize, dropped: std::ops::Range<usize>) -> Vec<u8> {
    let mut reader = Reader::new(Cursor::new(file)).unwrap();
    let mut header = runlag_perfdata::Header::default();
    for attr in reader.header().attrs() {
        let ids = (0..CPUS).map(|cpu| attr.ids[0] + u64::from(cpu) * 1000).collect();
        header.add_attr(runlag_perfdata::Attr { ids, ..attr.clone() });
    }
    let formats = runlag_perfdata::Feature::TRACING_DATA;
    header.set_feature(formats, reader.header().feature(formats).unwrap().to_vec());
    let mut writer = Writer::new(Cursor::new(Vec::new()), header).unwrap();
    let mut records = Vec::new();
    while let Some(record) = reader.next_record().unwrap() {
        if record.kind == kind::SAMPLE {
            records.push((records.len(), record.sample_id().unwrap(), record.body.to_vec()));
        }
    }
    let mut lost = 0;
    for records in records.chunks_mut(round) {
        records.sort_by_key(|(_, id, _)| id.cpu);
        for (number, id, body) in records {
            if id.cpu == Some(1) && dropped.contains(number) {
                lost += 1;
                continue;
            }
            if id.cpu == Some(1) && lost > 0 {
                writer.record(&Body::Lost { id: 0, count: std::mem::take(&mut lost) }, id).unwrap();
            }
            writer.raw_record(kind::SAMPLE, 1, body).unwrap();
        }
        writer.record(&Body::FinishedRound, &SampleId::default()).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn partition(events: &[Event], cuts: &[Index]) -> Vec<Window> {
    let (first, last) = (events[0].time, events[events.len() - 1].time);
    // Half of the cuts fall exactly on an event.
    let cut = |(n, cut): (usize, &Index)| match n % 2 {
        0 => cut.get(events).time,
        _ => first + cut.index((last - first) as usize + 1) as u64,
    };
    let mut edges: Vec<_> = cuts.iter().enumerate().map(cut).map(Some).collect();
    edges.sort();
    let edges = [&[None], &edges[..], &[None]].concat();
    edges.windows(2).map(|pair| Window { start: pair[0], stop: pair[1] }).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn rows_have_the_true_values_through_any_file(schedule in schedules(), round in 1..100_usize) {
        let (events, end) = read(&as_rounds(&write(&schedule.events), round, 0..0));
        end.unwrap();
        let rows = rows(&events);
        prop_assert!(rows.iter().map(values).eq(schedule.rows.iter().map(values)));
        let mut tasks = rows.iter().zip(&schedule.rows).filter(|(row, _)| !row.task.is_idle());
        prop_assert!(tasks.all(|(row, truth)| row.task == truth.task));
    }

    #[test]
    fn runs_and_waits_tile_a_task_s_life(schedule in schedules()) {
        let mut left = BTreeMap::new();
        for row in rows(&schedule.events) {
            let task = (row.task.tid, row.task.is_idle().then_some(row.cpu));
            if let Some(before) = left.insert(task, row.time) {
                prop_assert_eq!(before + row.wait.unwrap() + row.run.unwrap(), row.time);
                prop_assert!(row.delay <= row.wait && row.pre_migration <= row.delay);
            }
        }
    }

    #[test]
    fn windows_that_partition_a_recording_add_up_to_it(
        schedule in schedules(),
        cuts in prop::collection::vec(any::<Index>(), 1..6),
    ) {
        let windows = partition(&schedule.events, &cuts);
        let sums = |windows: &[Window]| {
            let mut sums = BTreeMap::<_, [u64; 4]>::new();
            for &window in windows {
                let options = TimehistOptions { window, ..TimehistOptions::default() };
                for row in rows_with(options, &schedule.events) {
                    sums.entry(row.task.tid).or_default()[0] += row.run.unwrap_or(0);
                }
                let mut latency = Latency::new(window, Filter::default());
                schedule.events.iter().for_each(|event| latency.process(event));
                for entry in latency.report(false, &[]).entries {
                    let sums = sums.entry(entry.task.tid).or_default();
                    sums[1] += entry.runtime;
                    sums[2] += entry.delays.count;
                    sums[3] += entry.delays.total;
                }
            }
            sums.retain(|_, sums| *sums != [0; 4]);
            sums
        };
        prop_assert_eq!(sums(&windows), sums(&[Window::default()]));
    }

    #[test]
    fn a_window_changes_no_wait_or_delay(schedule in schedules(), cuts in any::<[Index; 2]>()) {
        let window = partition(&schedule.events, &cuts)[1];
        let options = TimehistOptions { window, ..TimehistOptions::default() };
        let inside = |row: &&Row| row.run.is_some_and(|run| window.overlaps(row.time - run, row.time));
        let waits = |row: &Row| (row.task.tid, row.wait, row.delay);
        let rows = rows_with(options, &schedule.events);
        prop_assert!(rows.iter().map(waits).eq(schedule.rows.iter().filter(inside).map(waits)));
        prop_assert!(rows.iter().all(|row| window.contains(row.time)));
    }

    #[test]
    fn no_value_spans_lost_events(schedule in schedules(), start in 0..150_usize, count in 1..30_usize) {
        let (events, end) = read(&as_rounds(&write(&schedule.events), 5, start..start + count));
        end.unwrap();
        prop_assume!(events.iter().any(|event| matches!(event.kind, Kind::Lost { .. })));
        assert_true_or_unknown(&rows(&events), &schedule.rows);
    }

    #[test]
    fn a_cut_file_gives_its_rows_and_no_false_value(schedule in schedules(), cut in any::<Index>()) {
        let file = as_rounds(&write(&schedule.events), 40, 0..0);
        let file = &file[..1 + cut.index(file.len() - 1)];
        let (events, end) = read(file);
        let is_cut = matches!(end, Err(Error::File(runlag_perfdata::Error::Truncated { .. })));
        prop_assert!(is_cut, "{end:?}");
        let rows = rows(&events);
        assert_true_or_unknown(&rows, &schedule.rows);

        let mut switches = 0;
        if let Ok(mut reader) = Reader::new(Cursor::new(file)) {
            while let Ok(Some(record)) = reader.next_record() {
                switches += usize::from(record.kind == kind::SAMPLE && record.attr_index() == Some(0));
            }
        }
        prop_assert_eq!(rows.len(), switches);
    }
}
