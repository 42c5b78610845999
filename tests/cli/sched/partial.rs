//! Recordings that hold less than every switch of a host, and those of Android's simpleperf.

use std::collections::BTreeMap;
use std::path::Path;

use runlag_testkit::paths;
use serde_json::Value;

use super::comparison::perf;
use super::guests::all_kinds;
use super::{command, objects, outcome, rows, runlag};

/// Asserts exit status 1, no output, and a message with each of `phrases`.
fn assert_refused(words: &str, file: &Path, phrases: &[&str]) {
    let (status, output, messages) = outcome(&mut command(words, file));
    assert_eq!((status, &*output), (1, ""), "{words}: {messages}");
    assert!(phrases.iter().all(|phrase| messages.contains(phrase)), "{words}: {messages}");
}

fn assert_every_command_refuses(file: &Path, phrases: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let export = format!("export -o {}/trace", folder.path().display());
    for words in ["timehist -s", "latency", &export] {
        assert_refused(words, file, phrases);
    }
}

fn switch_count(file: &Path) -> usize {
    perf("script -F event", file).matches("sched:sched_switch").count()
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn a_sample_of_the_switches_is_refused() {
    for (name, option) in
        [("frequency.data", "-F 99"), ("period.data", "-c 10"), ("filtered.data", "--filter")]
    {
        assert_refused("timehist", &all_kinds(name), &[option]);
        assert_every_command_refuses(&all_kinds(name), &["only some of", "perf sched record"]);
    }
    // With -P the kernel records every switch despite -c: each follows from the one before.
    let rows = rows(&all_kinds("every.data"));
    assert!(rows.len() > 50 && rows.iter().filter(|row| row["run_ns"].is_null()).count() <= 2);
}

/// A time in which a recording of the whole host has the job on a CPU.
struct TimeSlice {
    start: u64,
    end: u64,
    state: Value,
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn a_recording_of_a_command_agrees_with_one_of_the_whole_host() {
    let file = all_kinds("command.data");
    let ours = rows(&file);
    let tid = &ours[0]["tid"];
    assert!(ours.iter().all(|row| row["tid"] == *tid));
    assert_eq!(ours.len(), switch_count(&file) + 1, "the last row ends at the exit");

    let number = |row: &Value, key| row[key].as_u64().unwrap();
    let host = rows(&all_kinds("around.data"));
    let host = host.iter().filter(|row| row["tid"] == *tid).map(|row| {
        let end = number(row, "time_ns");
        TimeSlice { start: end - number(row, "run_ns"), end, state: row["state"].clone() }
    });
    let host = BTreeMap::from_iter(host.map(|slice| (slice.start, slice)));
    // A switch record is written after the tracepoint, so each row starts within a time slice,
    // and successive rows within successive ones.
    let start = |row| number(row, "time_ns") - number(row, "run_ns");
    let first = *host.range(..=start(&ours[1])).next_back().unwrap().0;
    let slices = Vec::from_iter(host.range(first..).map(|(_, slice)| slice));
    assert!(ours.len() > 12 && slices.len() >= ours.len() - 1);
    for (pair, slice) in ours.windows(2).zip(slices) {
        let (before, row) = (&pair[0], &pair[1]);
        assert!((slice.start..slice.end).contains(&start(row)), "{row}");
        assert_eq!(number(before, "time_ns") + number(row, "wait_ns"), start(row), "{row}");
        // The kernel leaves out the timer's wakeups, so only a preemption has a known delay.
        assert!(before["state"] != "R" || row["delay_ns"] == row["wait_ns"], "{row}");
        assert!(row["state"] == slice.state || row["state"] == "X", "{row}");
    }

    let summary = runlag("timehist -S", &file);
    assert!(summary.contains("job[") && !summary.contains("idle"), "{summary}");
    assert!(summary.lines().nth(3).unwrap().trim_end().ends_with('-'), "{summary}");
    let [job, _total] = &objects(&runlag("latency --json", &file))[..] else { panic!() };
    assert_eq!(number(job, "count") + number(job, "unknown_delays"), ours.len() as u64 - 1);
    assert_eq!(job["run_ns"], ours[1..].iter().map(|row| number(row, "run_ns")).sum::<u64>());
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn switch_records_count_for_a_running_process_and_in_a_pid_namespace() {
    for (name, comm) in [("attached.data", "spinner"), ("command-namespace.data", "job")] {
        let rows = rows(&all_kinds(name));
        assert!(rows.len() > 2 && rows.last().unwrap()["comm"] == comm, "{name}");
        for row in &rows[1..] {
            assert!(row["tid"] == rows[0]["tid"] && row["wait_ns"].is_u64(), "{name}: {row}");
            assert!(row["run_ns"].as_u64() > Some(0), "{name}: {row}");
        }
    }
}

/// Asserts that only the times of the switch-outs are given, and gives their number.
fn rows_without_switch_records(file: &Path) -> usize {
    assert_every_command_refuses(file, &["--switch-events --sample-cpu"]);
    let (status, output, messages) = outcome(&mut command("timehist -S", file));
    assert!(status == 0 && messages.contains("--switch-events --sample-cpu"), "{messages}");
    for row in output.lines().skip(3) {
        assert!(row.split_whitespace().rev().take(3).eq(["-"; 3]), "{row}");
    }
    output.lines().count() - 3
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn a_recording_of_a_command_without_switch_records_says_what_is_missing() {
    let file = all_kinds("command-bare.data");
    assert_eq!(rows_without_switch_records(&file), switch_count(&file));
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn no_idle_time_is_given_for_what_was_not_recorded() {
    let (_, summary, messages) = outcome(&mut command("timehist -s", &all_kinds("one-cpu.data")));
    assert!(summary.contains("CPU  1 idle") && !summary.contains("CPU  0"), "{summary}");
    assert!(messages.contains("only CPU 1 was recorded"), "{messages}");
    assert_eq!(outcome(&mut command("timehist -s", &all_kinds("switches.data"))).2, "");
}

#[test]
fn simpleperf_s_recordings_are_read_or_get_the_true_reason() {
    let Some(folder) = paths::corpus("simpleperf-sched") else { return };
    let file = |name| folder.join(format!("perf_{name}.data"));
    assert_eq!(rows_without_switch_records(&file("with_tracepoint_event")), 31);
    assert_every_command_refuses(&file("sched_stat_runtime"), &["only sched:sched_stat_runtime"]);
    assert_every_command_refuses(&file("with_trace_offcpu"), &["without their raw data"]);

    // The times of the file's first three switch records: in, out and in again.
    let [start, end, again] = [0x2_6728_d095_9a16_u64, 0x2_6728_d0d4_898a, 0x2_6728_d150_7358];
    let rows = rows(&file("with_trace_offcpu_v2"));
    assert_eq!((&rows[0]["time_ns"], &rows[0]["run_ns"]), (&end.into(), &(end - start).into()));
    assert_eq!((&rows[1]["tid"], &rows[1]["wait_ns"]), (&6525.into(), &(again - end).into()));
}
