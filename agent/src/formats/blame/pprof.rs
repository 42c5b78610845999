//! A delay profile in pprof's format: the few messages of its `profile.proto` that it needs.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;
use runlag_blame::{Entry, Period};

use super::folded;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
}

fn number<'a>(table: &mut IndexSet<&'a str>, text: &'a str) -> u64 {
    table.insert_full(text).0 as u64
}

pub fn write(out: impl Write, period: Period, entries: &[Entry]) -> io::Result<()> {
    // The format reserves the first string, and the id 0.
    let (mut strings, mut functions) = (IndexSet::from([""]), IndexSet::new());
    // Viewers show the last one by default.
    let sample_type = [("samples", "count"), ("delay", "nanoseconds")].map(|(kind, unit)| {
        ValueType { kind: number(&mut strings, kind), unit: number(&mut strings, unit) }
    });
    let mut profile = Profile {
        sample_type: sample_type.into(),
        time_nanos: period.start_ns,
        duration_nanos: period.end_ns - period.start_ns,
        ..Profile::default()
    };
    for entry in entries {
        let (victim, blocker) = (entry.account.victim, entry.account.blocker.workload().copied());
        let labels = [
            ("cgroup", victim.cgroup.as_deref()),
            ("pod", victim.pod.as_deref()),
            ("comm", victim.comm.as_deref()),
            ("cause", entry.account.cause.map(|cause| cause.name())),
            ("blocker_cgroup", blocker.and_then(|it| it.cgroup.as_deref())),
            ("blocker_pod", blocker.and_then(|it| it.pod.as_deref())),
            ("blocker_comm", blocker.and_then(|it| it.comm.as_deref())),
        ];
        let labels = labels.into_iter().filter_map(|(key, text)| {
            Some(Label { text: number(&mut strings, text?), key: number(&mut strings, key) })
        });
        let frames = folded::frames(entry).into_iter().rev();
        profile.sample.push(Sample {
            location_id: frames.map(|frame| number(&mut functions, frame) + 1).collect(),
            value: vec![entry.samples, entry.delay_ns],
            label: labels.collect(),
        });
    }
    for (id, name) in (1..).zip(functions) {
        profile.location.push(Location { id, line: vec![Line { function_id: id }] });
        profile.function.push(Function { id, name: number(&mut strings, name) });
    }
    profile.string_table = strings.into_iter().map(String::from).collect();
    let mut compressed = GzEncoder::new(out, Compression::fast());
    compressed.write_all(&profile.encode_to_vec())?;
    compressed.finish().map(drop)
}
