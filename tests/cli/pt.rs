//! `decode` and `dump` on Intel PT: the public recording, and small ones that are written here.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use runlag_perfdata::{Attr, Aux, Auxtrace, Body, Comm, Header, Mmap, SampleId, Writer};
use runlag_testkit::paths::corpus;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::coresight::{Outcome, data, runlag, stat};

fn public_recording() -> Option<PathBuf> {
    Some(corpus("intel-pt")?.join("perf.data.intel_pt-4.14"))
}

fn objects(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_public_recording_has_the_packets_that_libipt_finds() {
    let Some(file) = public_recording() else { return };
    let (dump, mut counts) = (data("dump", &file), BTreeMap::<_, u64>::new());
    dump.lines().for_each(|line| *counts.entry(line.split(' ').nth(2).unwrap()).or_default() += 1);
    let found = ["TIP", "TNT", "MTC", "FUP", "TSC", "PSB"].map(|kind| counts[kind]);
    assert_eq!(found, [12_039, 69_516, 2_802, 149, 24, 10]);
    assert_eq!(stat("packets", &file), counts.values().sum::<u64>());
}

#[test]
fn the_public_recording_has_perf_s_timed_samples() {
    let Some(file) = public_recording() else { return };
    let samples = objects(&data("decode --itrace=qi --json", &file));
    let times: Vec<_> = samples.iter().map(|it| it["time_ns"].as_u64().unwrap()).collect();
    assert!(times.is_sorted());
    // From `perf script --itrace=qi --ns` of Linux 6.12.
    assert_eq!(samples.iter().filter(|sample| sample["tid"] != 3174).count(), 223);
    assert_eq!(
        (times.len(), times[0], times.iter().sum::<u64>()),
        (12_198, 641_256_845_844, 7_822_058_493_786_453)
    );
}

#[test]
fn each_image_that_the_public_recording_lacks_is_named_once() {
    let Some(file) = public_recording() else { return };
    let Outcome { status, messages, .. } = runlag("decode --calls", &file);
    for name in ["[kernel.kallsyms]", "/lib64/ld-2.23.so", "/usr/bin/coreutils"] {
        assert_eq!(messages.matches(name).count(), 1, "{messages}");
    }
    assert!(status == Some(0) && messages.contains("bytes of trace (45.0%)"), "{messages}");
}

/// At 0x1000: `call 1f; jz 0x1000; syscall; 1: nop; ret`.
const CODE: &[u8] = b"\xe8\x04\0\0\0\x74\xf9\x0f\x05\x90\xc3";
pub const SYNC: &[u8] = b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
/// TSC 1000, PSBEND, TIP.PGE 0x1000, TNT TT, TSC 3000, TNT TN, TIP.PGD.
pub const RUN: &[u8] =
    b"\x19\xe8\x03\0\0\0\0\0\x02\x23\x31\0\x10\x0e\x19\xb8\x0b\0\0\0\0\0\x0c\x01";
pub const OVERFLOW: &[u8] = b"\x02\xf3";

pub struct Recording(pub TempDir);

impl Recording {
    /// perf.data, whose program is under the folder `root`, and the bare `trace`.
    pub fn new(trace: &[&[u8]], build_id: Option<Vec<u8>>, is_truncated: bool) -> Self {
        let (folder, trace) = (TempDir::new().unwrap(), trace.concat());
        fs::create_dir_all(folder.path().join("root/opt")).unwrap();
        fs::write(folder.path().join("root/opt/program"), CODE).unwrap();
        fs::write(folder.path().join("trace"), &trace).unwrap();
        let mut header = Header::default();
        header.add_attr(Attr::new("intel_pt//", 8, 1 << 10, vec![1]));
        let file = File::create(folder.path().join("perf.data")).unwrap();
        let mut writer = Writer::new(file, header).unwrap();
        let (path, size) = (b"/opt/program", trace.len() as u64);
        let map = Mmap { pid: 7, tid: 7, address: 0x1000, length: 0x1000, path, ..Mmap::default() };
        let id = SampleId { pid: Some(7), tid: Some(7), time: Some(1), id: Some(1), cpu: Some(2) };
        for body in [
            Body::AuxtraceInfo { trace_type: 1, words: vec![8, 0, 1, 0, 1, 1 << 10, 0, 0, 0, 1] },
            Body::Comm(Comm { pid: 7, tid: 7, name: b"a\"\n\x1b", is_exec: true }),
            Body::Mmap(Mmap { is_executable: true, cpu_mode: 2, build_id, ..map }),
            Body::ItraceStart { pid: 7, tid: 7 },
            Body::Aux(Aux { offset: 0, size, flags: is_truncated.into() }),
        ] {
            writer.record(&body, &id).unwrap();
        }
        writer.auxtrace(Auxtrace { cpu: 2, tid: -1, ..Auxtrace::default() }, &trace).unwrap();
        writer.finish().unwrap();
        Self(folder)
    }

    fn plain() -> Self {
        Self::new(&[SYNC, RUN], None, false)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_runlag"));
        command.current_dir(&self.0).args(arguments.split(' '));
        command
    }

    fn run(&self, arguments: &str) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        let [data, messages] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Outcome { status: output.status.code(), data, messages }
    }

    /// The output, with runs of spaces made single.
    fn decode(&self, arguments: &str) -> Vec<String> {
        let Outcome { status, data, messages } =
            self.run(&format!("decode --symfs root {arguments}"));
        assert_eq!(status, Some(0), "{messages}");
        data.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }
}

#[test]
fn each_view_shows_the_run() {
    let recording = Recording::plain();
    let ranges =
        ["1000 1005 1", "1009 100b 2", "1005 1007 1", "1000 1005 1", "1009 100b 2", "1005 1009 2"];
    assert_eq!(recording.decode("--ranges"), ranges.map(|range| format!("cpu2 {range}")));
    let calls = ["0.000 | program+0x9();", "2.000 | program+0x9();"];
    assert_eq!(
        recording.decode("--calls"),
        calls.map(|call| format!(r#"a"\x0a\x1b 7 [002] 0.000001000: {call}"#))
    );
    let row = "2 2.000 2.000 0.000 2.000 2.000 0.000 0 program+0x9 (/opt/program)";
    assert_eq!(recording.decode("--functions")[1..], [row]);
    assert_eq!(
        recording.decode("--stats")[..5],
        ["bytes 40", "packets 8", "instructions 9", "calls 2", "errors 0"]
    );
}

#[test]
fn json_keeps_names_as_text_and_times_as_nanoseconds() {
    let calls = objects(&Recording::plain().decode("--calls --json").join("\n"));
    let fields =
        ["comm", "tid", "cpu", "time_ns", "duration_ns"].map(|field| calls[1][field].clone());
    assert_eq!(json!(fields), json!(["a\"\\x0a\\x1b", 7, 2, 1000, 2000]));
}

#[test]
fn itrace_letters_choose_the_samples() {
    let recording = Recording::plain();
    let field = |itrace: &str, pointer: &str| {
        let samples = objects(&recording.decode(&format!("--json --itrace={itrace}")).join("\n"));
        json!(samples.iter().map(|it| it.pointer(pointer).cloned()).collect::<Vec<_>>())
    };
    assert_eq!(
        field("b", "/kind"),
        json!(["tr strt", "call", "return", "jcc", "call", "return", "tr end syscall"])
    );
    assert_eq!(field("c", "/kind"), json!(["call", "call", "tr end syscall"]));
    assert_eq!(field("r", "/kind"), json!(["tr strt", "return", "return"]));
    assert_eq!(field("i3i", "/ip/address"), json!(["0x100a", "0x1009", "0x1007"]));
    assert_eq!(field("q", "/ip/address"), json!(["0x1000"]));
    assert_eq!(recording.decode("--itrace=b --time 0.000002,").len(), 2);
}

#[test]
fn overflows_and_losses_can_be_left_out_of_the_errors() {
    let recording = Recording::new(&[SYNC, RUN, OVERFLOW], None, true);
    for (itrace, expected) in [("e", [true, true]), ("e-o", [false, true]), ("e-l", [true, false])]
    {
        let Outcome { data, messages, .. } =
            recording.run(&format!("decode --symfs root --itrace={itrace}"));
        for text in [data, messages] {
            assert_eq!(
                ["overflow", "lost trace"].map(|word| text.contains(word)),
                expected,
                "{itrace}: {text}"
            );
        }
    }
}

#[test]
fn the_log_has_what_its_flags_ask_for() {
    let (clean, broken) = (Recording::plain(), Recording::new(&[SYNC, RUN, OVERFLOW], None, false));
    let contents = |text: &str| {
        ["TIP.PGE 0x1000", "insn 1009: 90", "PERF_RECORD_MMAP"].map(|it| text.contains(it))
    };
    assert_eq!(contents(&clean.decode("--itrace=d+o").join("\n")), [true; 3]);
    assert!(!clean.0.path().join("intel_pt.log").exists());
    for (recording, arguments, expected) in [
        (&clean, "d", [true, true, true]),
        (&clean, "d-a", [true, true, false]),
        (&clean, "d --time 0.000001,", [true, true, false]),
        (&clean, "d+a --time 0.000001,", [true, true, true]),
        (&clean, "d+e", [false, false, false]),
        (&broken, "d+e", [true, true, true]),
    ] {
        assert!(recording.decode(&format!("--itrace={arguments}")).is_empty());
        let log = fs::read_to_string(recording.0.path().join("intel_pt.log")).unwrap();
        assert_eq!(contents(&log), expected, "{arguments}");
    }
}

#[test]
fn a_bare_buffer_is_decoded_with_the_images_that_are_given() {
    let recording = Recording::plain();
    for (input, address) in [("trace", "0x1000"), ("-", "1000")] {
        let arguments =
            format!("decode -i {input} --raw pt --image root/opt/program@{address} --stats --json");
        let trace = File::open(recording.0.path().join("trace")).unwrap();
        let stats: Value = serde_json::from_slice(
            &recording.command(&arguments).stdin(trace).output().unwrap().stdout,
        )
        .unwrap();
        assert_eq!(
            json!([stats["instructions"], stats["end_ticks"], stats["end_ns"]]),
            json!([9, 3000, null])
        );
    }
    assert!(
        recording
            .run("dump -i trace --raw pt")
            .data
            .starts_with("raw 00000000 PSB\nraw 00000010 TSC 0x3e8\n")
    );
}

#[test]
fn ptwrite_values_are_listed_with_their_instructions() {
    // TSC 1000, PSBEND, TIP.PGE 0x1000, a PTW of 8 bytes, TIP.PGD.
    let trace = b"\x19\xe8\x03\0\0\0\0\0\x02\x23\x31\0\x10\x02\x32\x01\0\0\0\0\0\0\xff\x01";
    let recording = Recording::new(&[SYNC, trace], None, false);
    // `nop; ptwrite %rax; syscall`.
    let code = b"\x90\xf3\x48\x0f\xae\xe0\x0f\x05";
    fs::write(recording.0.path().join("root/opt/program"), code).unwrap();
    let line = "0.000001000: ptwrite: payload: 0xff00000000000001 1001 [unknown] (/opt/program)";
    assert_eq!(recording.decode("--itrace=w"), [format!(r#"a"\x0a\x1b 7 [002] {line}"#)]);
    let [object] = &objects(&recording.decode("--itrace=w --json").join("\n"))[..] else {
        panic!()
    };
    assert_eq!(
        json!([object["event"], object["payload"], object["ip"]["address"]]),
        json!(["ptwrite", "0xff00000000000001", "0x1001"])
    );
}

#[test]
fn what_cannot_be_shown_has_a_reason() {
    let (plain, other_build) =
        (Recording::plain(), Recording::new(&[SYNC, RUN], Some(vec![9; 20]), false));
    let (empty, unsynced) = (Recording::new(&[], None, false), Recording::new(&[RUN], None, false));
    let altered = Recording::plain();
    for (recording, arguments, status, reason) in [
        (
            &plain,
            "decode --ranges",
            0,
            "/opt/program: not found; pass --symfs with the folder that holds it: 1 gap, ",
        ),
        (&other_build, "decode --symfs root", 0, "/opt/program: this is another build"),
        (&plain, "decode --symfs root --time 5,6", 0, "no code was traced within --time"),
        (&plain, "decode --symfs root --itrace=w", 0, "no PTWRITE values"),
        (&plain, "decode --symfs root --itrace=e", 0, "no errors"),
        (&plain, "decode -i trace --raw pt", 0, "no image is mapped"),
        (&empty, "decode", 0, "holds no trace data"),
        (&unsynced, "decode --calls", 0, "no sync point"),
        (&unsynced, "dump", 0, "no sync point"),
        (&plain, "decode -i trace", 1, "not a perf.data file"),
        (&plain, "decode --symfs nowhere", 1, "nowhere is not a folder"),
        (&plain, "decode -i trace --raw pt --image gone@0", 1, "gone"),
        (&plain, "decode --itrace=bx", 2, "`x` is not supported"),
        (&plain, "decode --itrace=q --calls", 2, "does not follow the code"),
        (&plain, "decode --calls --stats", 2, "cannot be used with"),
        (&plain, "decode --raw pt --image a", 2, "FILE@ADDR"),
    ] {
        let outcome = recording.run(arguments);
        assert!(outcome.messages.contains(reason), "{arguments}: {}", outcome.messages);
        assert_eq!((outcome.status, outcome.data.as_str()), (Some(status), ""), "{arguments}");
    }
    fs::write(altered.0.path().join("root/opt/program"), b"\x74\x00\xff\xe0").unwrap();
    let messages = altered.run("decode --symfs root").messages;
    assert!(messages.contains("/opt/program: the trace disagrees with this file"), "{messages}");
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let recording = Recording::new(&[SYNC, RUN].repeat(5000), None, false);
    for arguments in ["decode --symfs root --itrace=b", "dump"] {
        let mut command = recording.command(arguments);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    }
}
