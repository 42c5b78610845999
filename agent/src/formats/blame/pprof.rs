//! A delay profile in pprof's format: the few messages of its `profile.proto` that it needs.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::{IndexMap, IndexSet};
use prost::Message;
use runlag_blame::{Entry, Period};

use super::folded;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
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
    /// Profile stores name a series by it.
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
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

/// It does not claim to have its functions' names, so that readers look for better ones.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    memory_start: u64,
    #[prost(uint64, tag = "3")]
    memory_limit: u64,
    #[prost(uint64, tag = "4")]
    file_offset: u64,
    #[prost(uint64, tag = "5")]
    filename: u64,
    #[prost(uint64, tag = "6")]
    build_id: u64,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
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

/// Gives the id of the function's mapping, and its address. A profile adds up many processes, so each
/// file is put where it would be if it were loaded at the addresses of its symbols.
fn add_to_mapping<'a>(
    mappings: &mut IndexMap<(u64, u64, u64), Mapping>,
    strings: &mut IndexSet<&'a str>,
    place: &'a runlag_symbols::Location,
) -> (u64, u64) {
    const PAGE: u64 = 4096;
    let filename = number(strings, place.file.trim_end_matches(" (deleted)"));
    let build_id = number(strings, place.build_id.as_deref().unwrap_or_default());
    let (id, memory_start) = (mappings.len() as u64 + 1, place.segment_address);
    let file_offset = place.offset.wrapping_sub(place.address.wrapping_sub(memory_start));
    let new = || Mapping { id, filename, build_id, memory_start, file_offset, memory_limit: 0 };
    let mapping = mappings.entry((filename, build_id, memory_start)).or_insert_with(new);
    mapping.memory_limit = mapping.memory_limit.max((place.address | (PAGE - 1)).saturating_add(1));
    (mapping.id, place.address)
}

pub fn write(out: impl Write, period: Period, entries: &[Entry]) -> io::Result<()> {
    // The format reserves the first string, and the id 0.
    let (mut strings, mut functions) = (IndexSet::from([""]), IndexSet::new());
    // Viewers show the last one by default.
    let sample_type = [("samples", "count"), ("delay", "nanoseconds")].map(|(kind, unit)| {
        ValueType { kind: number(&mut strings, kind), unit: number(&mut strings, unit) }
    });
    let mut profile = Profile {
        period_type: Some(ValueType { ..sample_type[1] }),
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
        let locations = entry.locations.iter().copied().chain(std::iter::repeat(None));
        let frames = folded::frames(entry).into_iter().rev().zip(locations);
        profile.sample.push(Sample {
            location_id: frames.map(|frame| functions.insert_full(frame).0 as u64 + 1).collect(),
            value: vec![entry.samples, entry.delay_ns],
            label: labels.collect(),
        });
    }
    let mut mappings = IndexMap::new();
    for (id, (name, place)) in (1..).zip(functions) {
        let mut location =
            Location { id, line: vec![Line { function_id: id }], ..Location::default() };
        if let Some(place) = place {
            (location.mapping_id, location.address) =
                add_to_mapping(&mut mappings, &mut strings, place);
        }
        profile.location.push(location);
        profile.function.push(Function { id, name: number(&mut strings, name) });
    }
    profile.mapping = mappings.into_values().collect();
    profile.string_table = strings.into_iter().map(String::from).collect();
    let mut compressed = GzEncoder::new(out, Compression::fast());
    compressed.write_all(&profile.encode_to_vec())?;
    compressed.finish().map(drop)
}
