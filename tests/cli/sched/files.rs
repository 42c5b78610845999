//! Layouts, messages and exit statuses, on small recordings.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use runlag_perfdata::Header;
use runlag_sched::{Event, Kind, Migration, State, Switch, Task, Wakeup};
use runlag_schedfile::EventWriter;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{command, objects, outcome, runlag};

pub fn recording(events: impl IntoIterator<Item = Event>) -> NamedTempFile {
    let mut header = Header::default();
    header.set_cpus(2, 2);
    let mut writer = EventWriter::new(NamedTempFile::new().unwrap(), header).unwrap();
    events.into_iter().for_each(|event| writer.write(&event).unwrap());
    writer.finish().unwrap()
}

/// A worker is woken, is migrated, waits behind a hog, and runs.
pub fn scene(worker: &[u8]) -> Vec<Event> {
    let (hog, worker) = (Task::new(10, Some(10), b"hog"), Task::new(21, Some(20), worker));
    let switch = |prev, state, next| {
        let (prev_prio, next_prio, state) = (Some(120), Some(120), State(state));
        Kind::Switch(Switch { prev, next, state, prev_prio, next_prio, ..Switch::default() })
    };
    let events = [
        (0, switch(worker, b'D', hog)),
        (
            1000,
            Kind::Wakeup(Wakeup { task: worker, by: Some(hog), is_new: false, target_cpu: None }),
        ),
        (1250, Kind::Migration(Migration { task: worker, by: Some(hog), from: 0, to: 1 })),
        (5021, switch(hog, b'R', worker)),
        (7021, switch(worker, b'S', Task::default())),
    ];
    let event = |(time, kind): (u64, _)| Event { time: 8_000_000_000 + time * 1000, cpu: 1, kind };
    events.map(event).into()
}

#[test]
fn text_has_perf_s_layout() {
    let text = runlag("timehist -P --state", recording(scene(b"worker")).path());
    let expected = [
        "           time    cpu  task name                       wait time  sch delay   run time  pre-mig time  state",
        "                        [tid/pid]                          (msec)     (msec)     (msec)     (msec)       ",
        "--------------- ------  ------------------------------  ---------  ---------  ---------  ---------  -----",
        "       8.000000 [0001]  worker[21/20]                       0.000      0.000      0.000      0.000      D ",
        "       8.005021 [0001]  hog[10]                             0.000      0.000      5.021      0.000      R ",
        "       8.007021 [0001]  worker[21/20]                       5.021      4.021      2.000      0.250      S ",
    ];
    assert_eq!(text.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn json_has_null_for_the_unknown_and_a_window_clips_only_the_run() {
    let file = recording(scene(b"worker"));
    let first = &objects(&runlag("timehist --json", file.path()))[0];
    assert!(
        ["wait_ns", "delay_ns", "run_ns"].iter().all(|key| first.get(key) == Some(&json!(null)))
    );
    let expected = json!({
        "time_ns": 8_007_000_000_u64, "cpu": 1, "tid": 21, "pid": 20, "comm": "worker",
        "wait_ns": 5_021_000, "delay_ns": 4_021_000, "run_ns": 1_000_000, "state": "S",
    });
    assert_eq!(objects(&runlag("timehist --json --time 8.006,8.007", file.path())), [expected]);
}

#[test]
fn every_line_of_json_is_an_object_whatever_a_task_is_called() {
    let file = recording(scene(b"a\"\n\x1b[2J\xff\xe6\x97"));
    let name = r#"a"\x0a\x1b[2J\xff\xe6\x97"#;
    let lines = objects(&runlag("timehist --json -S -w -M -n -P --show-prio", file.path()));
    for field in ["/comm", "/awakened/comm", "/migrated/comm", "/next/comm"] {
        assert!(lines.iter().any(|line| line.pointer(field) == Some(&json!(name))), "{field}");
    }
    assert_eq!(lines.last().unwrap()["switches"], 3);
    for words in ["timehist -S -w -M -n", "latency"] {
        let text = runlag(words, file.path());
        assert!(text.contains(name) && !text.contains('\x1b'));
    }
}

#[test]
fn latency_counts_the_delays_that_are_known() {
    let file = recording(scene(b"worker"));
    let [worker, hog, total] = &objects(&runlag("latency --json", file.path()))[..] else {
        panic!()
    };
    assert_eq!(
        (&worker["p99_delay_ns"], &worker["run_ns"]),
        (&json!(4_021_000), &json!(2_000_000))
    );
    assert_eq!((&hog["max_delay_ns"], &hog["unknown_delays"]), (&json!(null), &json!(1)));
    assert_eq!(total["histogram"], json!([{ "below_ns": 4_096_000, "count": 1 }]));
    assert!(runlag("latency", file.path()).contains("2048 .. 4096               1  ####"));
    assert_eq!(objects(&runlag("latency --json -s runtime", file.path()))[0]["comm"], "hog");
}

#[test]
fn text_summaries_leave_out_what_is_unknown() {
    let file = recording(scene(b"worker"));
    let line = |words: &str, key: &str| {
        let text = runlag(words, file.path());
        let line = text.lines().find(|line| line.contains(key)).unwrap();
        Vec::from_iter(line.split_whitespace()).join(" ")
    };
    // The first of the worker's two time slices began before the recording.
    assert_eq!(line("timehist -s", "worker"), "worker[21/20] -1 2 2.000 2.000 2.000 2.000 0.00 1");
    assert_eq!(
        line("timehist -s", "CPU  0"),
        "CPU 0 idle for an unknown time: no switch was recorded on it"
    );
    assert!(line("timehist -s --state", "hog").ends_with(" -"));
    assert!(line("latency", "hog").contains("| 0 | avg: - ms | max: - ms | max start: - s"));

    let file = recording(scene(b"worker").into_iter().take(1));
    let text = runlag("timehist -s", file.path());
    let worker = text.lines().find(|line| line.contains("worker")).unwrap();
    assert!(worker.split_whitespace().skip(3).eq(["-", "-", "-", "-", "-", "0"]), "{worker}");
}

#[test]
fn wrong_usage_is_exit_2() {
    let file = recording(scene(b"worker"));
    for words in [
        "timehist --time 9,8",
        "latency --time 9,8",
        "timehist --time soon,",
        "timehist --time -1,2",
        "timehist -s -w",
        "timehist -C 3-1",
        "timehist --prio 140",
        "latency -s speed",
    ] {
        let (status, output, _) = outcome(&mut command(words, file.path()));
        assert_eq!((status, &*output), (2, ""), "{words}");
    }
}

#[test]
fn a_window_outside_the_recording_gets_the_recording_s_span() {
    let file = recording(scene(b"worker"));
    for words in ["timehist --time 9,", "timehist -s --time ,7", "latency --time 1,2"] {
        let (status, output, messages) = outcome(&mut command(words, file.path()));
        assert_eq!((status, &*output), (1, ""), "{words}");
        assert!(messages.contains("spans 8.000000,8.007021"), "{messages}");
    }
}

#[test]
fn other_files_are_named_with_how_to_record() {
    let no_events = fs::read(recording([]).path()).unwrap();
    for (bytes, what) in [(&b""[..], "empty"), (b"hello\n", "text"), (&no_events, "no switches")] {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        let (status, output, messages) = outcome(&mut command("timehist", file.path()));
        assert_eq!((status, &*output), (1, ""));
        assert!(messages.contains(what) && messages.contains("runlag record"), "{messages}");
    }
}

#[test]
fn a_cut_file_gives_its_rows_and_the_offset() {
    let file = recording(scene(b"worker"));
    let bytes = fs::read(&file).unwrap();
    let last_switch = bytes.windows(9).position(|name| name == b"swapper/1").unwrap();
    File::options().write(true).open(&file).unwrap().set_len(last_switch as u64).unwrap();
    let (status, output, messages) = outcome(&mut command("timehist --json", file.path()));
    assert_eq!((status, objects(&output).len()), (1, 2));
    let record_start = last_switch - 100;
    assert!(messages.contains(&format!("cut short at offset {record_start}")), "{messages}");
}

#[test]
fn a_file_may_come_through_a_pipe_and_a_closed_pipe_is_no_error() {
    let shifted = |n: u64| {
        // The worker comes back, so that each scene follows from the one before.
        let mut scene = scene(b"worker");
        let next = Task::new(21, Some(20), b"worker");
        let kind = Kind::Switch(Switch { next, ..Switch::default() });
        scene.push(Event { time: 8_009_000_000, cpu: 1, kind });
        scene.into_iter().map(move |event| Event { time: event.time + n * 10_000_000, ..event })
    };
    let file = recording((0..2000).flat_map(shifted));
    for closes in [false, true] {
        let mut command = command("timehist", "-".as_ref());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        if closes {
            child.stdout = None;
        }
        child.stdin.take().unwrap().write_all(&fs::read(&file).unwrap()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty());
        assert!(closes || output.stdout == runlag("timehist", file.path()).as_bytes());
    }
}

#[test]
fn the_public_recording_from_a_pid_namespace_has_285_named_rows() {
    let Some(folder) = runlag_testkit::paths::corpus("sched") else { return };
    let file = folder.join("pid-namespace.perf.data");
    let rows = objects(&runlag("timehist --json", &file));
    assert_eq!(rows.len(), 285);
    // A switch's raw data has the name, in 16 bytes, and then the tid.
    let bytes = fs::read(&file).unwrap();
    for row in rows.iter().filter(|row| row["tid"] != 0) {
        let (name, tid) = (row["comm"].as_str().unwrap(), row["tid"].as_u64().unwrap() as u32);
        let is_recorded = |raw: &[u8]| {
            runlag_text::until_nul(&raw[..16]) == name.as_bytes() && raw[16..] == tid.to_le_bytes()
        };
        assert!(name != "swapper" && bytes.windows(20).any(is_recorded), "{row}");
    }
}
