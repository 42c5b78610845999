//! `export`, as read back with Perfetto's own schema.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use runlag_sched::{Event, Kind, State, Switch, Task};
use runlag_testkit::tools;
use serde_json::{Value, json};
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::coresight::runlag;
use crate::pt;
use crate::sched::files::{recording, scene};
use crate::sched::guests::all_kinds;

const START: u64 = 8_000_000_000;

/// The packets of an export, which must hold no field that the schema lacks.
fn packets(flags: &str, input: &Path) -> Vec<Value> {
    tools::apt_install(&["python3-pip"]).unwrap();
    let install = "-m pip install --quiet --target . perfetto==0.60.0 protobuf".split(' ');
    let schema = tools::cached("perfetto-0.60.0", |sh| Ok(cmd!(sh, "python3 {install...}").run()?));
    let (sh, folder) = (Shell::new().unwrap(), TempDir::new().unwrap());
    let trace = folder.path().join("trace");
    let outcome = runlag(&format!("export -o {}{flags}", trace.display()), input);
    assert_eq!(outcome.status, Some(0), "{}", outcome.messages);
    let to_json = "import sys
from google.protobuf.json_format import MessageToJson
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
trace = Trace.FromString(sys.stdin.buffer.read())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size
print(MessageToJson(trace, preserving_proto_field_name=True))";
    let python = cmd!(sh, "python3 -c {to_json}").env("PYTHONPATH", schema.unwrap());
    let text = python.stdin(fs::read(trace).unwrap()).read().unwrap();
    serde_json::from_value(serde_json::from_str::<Value>(&text).unwrap()["packet"].take()).unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_str().unwrap().parse().unwrap()
}

/// Microseconds into the scene, and the event. Each switch must continue from the last.
fn ftrace(packets: &[Value]) -> Vec<String> {
    let bundles = packets.iter().filter_map(|packet| packet["ftrace_events"]["event"].as_array());
    let mut running = json!(0);
    let line = |event: &Value| {
        let time = (number(&event["timestamp"]) - START) / 1000;
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        if let Some(switch) = event.get("sched_switch") {
            assert_eq!(
                std::mem::replace(&mut running, switch["next_pid"].clone()),
                switch["prev_pid"]
            );
            format!(
                "{time} state {} to {}",
                text(&switch["prev_state"]),
                text(&switch["next_comm"])
            )
        } else if let Some(waking) = event.get("sched_waking") {
            format!("{time} {} wakes {}", event["pid"], waking["pid"])
        } else {
            format!("{time} moves to {}", event["sched_migrate_task"]["dest_cpu"])
        }
    };
    bundles.flatten().map(line).collect()
}

/// Each slice and instant, in the order of their ends.
fn slices(packets: &[Value]) -> Vec<(String, u64, u64)> {
    let (mut names, mut open, mut slices) =
        (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for packet in packets {
        if let Some(name) = packet.pointer("/interned_data/event_names/0") {
            names.insert(number(&name["iid"]), name["name"].as_str().unwrap().to_owned());
        } else if let Some(track) = packet.get("track_descriptor") {
            open.insert(number(&track["uuid"]), Vec::new());
        } else if let Some(event) = packet.get("track_event") {
            let (stack, time) = (
                open.get_mut(&number(&event["track_uuid"])).unwrap(),
                number(&packet["timestamp"]),
            );
            if event["type"] != "TYPE_SLICE_END" {
                stack.push((names[&number(&event["name_iid"])].clone(), time));
            }
            if event["type"] != "TYPE_SLICE_BEGIN" {
                let (name, start) = stack.pop().unwrap();
                slices.push((name, start, time));
            }
        }
    }
    assert!(open.values().all(Vec::is_empty));
    slices
}

#[test]
#[ignore = "needs Perfetto's schema: cargo xtask test"]
fn scheduling_becomes_ftrace_events_and_a_window_keeps_the_time_slice_that_reaches_into_it() {
    let file = recording(scene(b"w\n\xff"));
    let whole = packets("", file.path());
    let expected = [
        r"0 state 1 to w\x0a\xff",
        "0 state 2 to hog",
        "1000 10 wakes 21",
        "1250 moves to 1",
        r"5021 state 0 to w\x0a\xff",
        "7021 state 1 to swapper",
    ];
    assert_eq!(ftrace(&whole), expected);
    let thread = json!({"tid": 21, "tgid": 20, "name": r"w\x0a\xff"});
    assert!(whole.iter().any(|packet| packet["process_tree"]["threads"][0] == thread));
    assert_eq!(
        ftrace(&packets(" --time 8.002,8.006", file.path())),
        ["2000 state 1 to hog", expected[4]]
    );
}

#[test]
#[ignore = "needs Perfetto's schema: cargo xtask test"]
fn nobody_is_shown_running_where_events_are_missing() {
    let at = |time: u64, kind| Event { time: START + time * 1000, cpu: 1, kind };
    let switch = |prev, next| {
        let [prev, next] = [prev, next].map(|tid| Task::new(tid, Some(tid), b"task"));
        Kind::Switch(Switch { prev, next, state: State::RUNNABLE, ..Switch::default() })
    };
    let events = [
        at(0, switch(1, 2)),
        at(50, Kind::Lost { count: 9 }),
        at(60, switch(3, 4)),
        at(90, switch(5, 1)),
    ];
    let packets = packets("", recording(events).path());
    let unknown = ftrace(&packets).into_iter().filter(|line| line.contains("[unknown]"));
    assert_eq!(Vec::from_iter(unknown), ["0 state 1 to [unknown]", "60 state 1 to [unknown]"]);
    assert_eq!(slices(&packets), [("events lost".into(), START, START + 50_000)]);
}

#[test]
#[ignore = "needs Perfetto's schema: cargo xtask test"]
fn a_process_keeps_its_track_when_it_is_renamed() {
    let other = Task::new(9, Some(9), b"other");
    let turns = [&b"sh"[..], b"python", b"worker"].map(|name| Task::new(7, Some(7), name));
    let switches = turns.into_iter().flat_map(|task| [(other, task), (task, other)]);
    let events = switches.zip(START..).map(|((prev, next), time)| Event {
        time,
        cpu: 0,
        kind: Kind::Switch(Switch { prev, next, state: State::RUNNABLE, ..Switch::default() }),
    });
    let packets = packets("", recording(events).path());
    let tracks = packets.iter().map(|packet| &packet["track_descriptor"]);
    let (ours, others): (Vec<_>, Vec<_>) = tracks.partition(|track| track["process"]["pid"] == 7);
    assert!(
        ours.iter()
            .map(|track| &track["process"]["process_name"])
            .eq(["sh", "python", "worker"].iter())
    );
    assert!(ours.iter().all(|track| track["uuid"] == ours[0]["uuid"]));
    assert!(others.iter().all(|track| track["uuid"] != ours[0]["uuid"]));
}

#[test]
#[ignore = "needs Perfetto's schema, perf and QEMU: cargo xtask test"]
fn a_recording_of_a_command_shows_its_time_slices_and_no_other_task() {
    let file = all_kinds("command.data");
    let packets = packets("", &file);
    let events = packets.iter().filter_map(|packet| packet["ftrace_events"]["event"].as_array());
    let mut switches = Vec::from_iter(events.flatten().filter(|it| it["sched_switch"].is_object()));
    switches.sort_by_key(|switch| number(&switch["timestamp"]));
    let rows = crate::sched::rows(&file);
    assert_eq!(switches.len(), 2 * rows.len());
    for (pair, row) in switches.chunks(2).zip(&rows) {
        assert_eq!(pair[0]["sched_switch"]["next_pid"], row["tid"]);
        assert_eq!(pair[1]["sched_switch"]["next_comm"], "[unknown]");
        let length = number(&pair[1]["timestamp"]) - number(&pair[0]["timestamp"]);
        assert_eq!(length, row["run_ns"].as_u64().unwrap_or(0));
    }
}

#[test]
#[ignore = "needs Perfetto's schema: cargo xtask test"]
fn calls_and_gaps_become_slices_of_their_thread() {
    let recording = pt::Recording::new(&[pt::SYNC, pt::RUN, pt::OVERFLOW], None, false);
    let export = |flags: &str| {
        let flags = format!(" --symfs {}{flags}", recording.0.path().join("root").display());
        packets(&flags, &recording.0.path().join("perf.data"))
    };
    let calls = |packets: &[Value]| {
        let calls = slices(packets).into_iter().filter(|(name, ..)| name == "program+0x9");
        Vec::from_iter(calls.map(|(_, start, end)| (start, end)))
    };
    let all = export("");
    assert_eq!(calls(&all), [(1000, 1000), (1000, 3000)]);
    assert!(slices(&all).iter().any(|(name, ..)| name.starts_with("gap: ")));
    assert!(all.iter().any(|packet| packet["track_descriptor"]["thread"]["tid"] == "7"));
    assert_eq!(calls(&export(" --min-duration 1us")), [(1000, 3000)]);
}

#[test]
fn a_failure_leaves_the_output_as_it_was() {
    let (folder, good) = (TempDir::new().unwrap(), recording(scene(b"worker")));
    let [output, junk] = ["out", "junk"].map(|name| folder.path().join(name));
    fs::write(&output, "precious").unwrap();
    fs::write(&junk, "this is no recording at all").unwrap();
    let export = format!("export -o {}", output.display());
    for (flags, input, status) in [
        ("", &*junk, 1),
        ("", &folder.path().join("absent"), 1),
        (" --time 1,2", good.path(), 1),
        ("", &output, 2),
    ] {
        assert_eq!(runlag(&format!("{export}{flags}"), input).status, Some(status));
        assert_eq!(fs::read(&output).unwrap(), b"precious");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }

    assert_eq!(runlag(&export, good.path()).status, Some(0));
    let from_file = fs::read(&output).unwrap();
    let mut piped = Command::new(env!("CARGO_BIN_EXE_runlag"));
    piped.args(export.split(' ')).args(["-i", "-"]).stdin(File::open(&good).unwrap());
    assert!(piped.output().unwrap().status.success());
    assert!(from_file != b"precious" && fs::read(&output).unwrap() == from_file);
}
