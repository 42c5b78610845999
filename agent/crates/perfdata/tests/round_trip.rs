//! What is written is read back, in every container, and damage is an error.

use std::io::{Cursor, Write};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use runlag_perfdata::*;

const ID: SampleId =
    SampleId { pid: Some(7), tid: Some(8), time: Some(99), id: Some(21), cpu: Some(3) };
const FORMAT: &str = "name: tick\nID: 5\nformat:\n\
    \tfield:int pid;\toffset:0;\tsize:4;\tsigned:1;\n\
    \tfield:__data_loc char[] comm;\toffset:4;\tsize:4;\tsigned:0;\n\nprint fmt: \"x\"\n";
const RAW: &[u8] = b"\xfe\xff\xff\xff\x08\0\x04\0abc\0";

fn bodies() -> Vec<Body<'static>> {
    let task = Task { pid: 1, ppid: 2, tid: 3, ptid: 4, timestamp: 5 };
    let mmap = Mmap { address: 4096, is_executable: true, path: b"/bin/sh", ..Mmap::default() };
    vec![
        Body::Mmap(Mmap { build_id: Some(vec![9; 16]), cpu_mode: 2, ..mmap.clone() }),
        Body::Mmap(mmap),
        Body::Comm(Comm { pid: 1, tid: 2, name: b"12345678", is_exec: true }),
        Body::Fork(task.clone()),
        Body::Exit(task),
        Body::Lost { id: 21, count: 6 },
        Body::LostSamples { count: 7 },
        Body::Switch(ContextSwitch { is_out: true, is_preempted: true, other: Some((1, 2)) }),
        Body::Switch(ContextSwitch { is_out: false, is_preempted: false, other: None }),
        Body::Aux(Aux { offset: 1, size: 2, flags: 3 }),
        Body::ItraceStart { pid: 1, tid: 2 },
        Body::AuxOutputHwId(16),
        Body::Ksymbol { address: 1, length: 2, symbol_type: 1, flags: 0, name: b"bpf_prog" },
        Body::TextPoke { address: 1, old: b"abc", new: b"de" },
        Body::IdIndex(vec![IdIndexEntry { id: 21, index: 0, cpu: 3, tid: -1 }]),
        Body::AuxtraceInfo { trace_type: 1, words: vec![1, 2] },
        Body::TimeConv(TimeConv { shift: 1, mult: 2, has_zero: true, ..TimeConv::default() }),
    ]
}

fn recording(trace: &[u8]) -> Vec<u8> {
    let mut header = Header::default();
    header.add_attr(Attr::new("intel_pt//", 8, 0x300, vec![10, 11]));
    let mut tick = Attr::new("test:tick", constants::PERF_TYPE_TRACEPOINT, 5, vec![20, 21]);
    tick.sample_format |= SampleFormat::RAW;
    header.add_attr(tick);
    header.set_tracepoint_formats("test", &[FORMAT]);
    header.add_build_id(BuildId { path: b"/bin/sh", id: &[9; 16], cpu_mode: 2 });
    header.set_pmus(&[(8, "intel_pt")]);
    let mut writer = Writer::new(Cursor::new(Vec::new()), header).unwrap();
    for body in bodies() {
        writer.record(&body, &ID).unwrap();
    }
    writer.auxtrace(Auxtrace { cpu: 3, tid: -1, ..Auxtrace::default() }, trace).unwrap();
    writer.sample(&Sample { id: ID, raw: RAW, ..Sample::default() }).unwrap();
    writer.finish().unwrap().into_inner()
}

/// The kinds of the records, each parsed, and how the recording ended.
fn read(reader: Result<Reader>) -> (Vec<u32>, Result<()>) {
    let mut kinds = Vec::new();
    let end = reader.and_then(|mut reader| {
        reader.header().tracepoint_formats();
        while let Some(record) = reader.next_record()? {
            record.parse()?;
            record.sample_id()?;
            kinds.push(record.kind);
        }
        Ok(())
    });
    (kinds, end)
}

fn record(kind: u32, body: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &[0, 0], &(body.len() as u16 + 8).to_le_bytes(), body].concat()
}

#[test]
fn everything_written_is_read_back() {
    let trace: Vec<u8> = (0..600_000_u32).map(|n| (n % 251) as u8).collect();
    let file = recording(&trace);
    let mut reader = Reader::new(Cursor::new(&file)).unwrap();
    let header = reader.header().clone();
    assert_eq!(header.attrs()[0], Attr::new("intel_pt//", 8, 0x300, vec![10, 11]));
    assert_eq!(header.build_ids().next().unwrap().id, [9; 16]);
    assert_eq!(header.pmus().collect::<Vec<_>>(), [(8, &b"intel_pt"[..])]);
    for body in bodies() {
        let record = reader.next_record().unwrap().unwrap();
        assert_eq!(record.parse().unwrap(), body);
        let id = if record.kind < kind::HEADER_ATTR { ID } else { SampleId::default() };
        assert_eq!(record.sample_id().unwrap(), id);
    }
    let Ok(Body::Auxtrace(aux)) = reader.next_record().unwrap().unwrap().parse() else { panic!() };
    assert_eq!(file[aux.file_offset as usize..][..aux.size as usize], trace);
    let mut payload = Vec::new();
    reader.read_payload(&mut payload).unwrap();
    assert_eq!(payload, trace);

    let record = reader.next_record().unwrap().unwrap();
    let raw = record.sample(record.attr().unwrap()).unwrap().raw;
    let format = &header.tracepoint_formats().unwrap()[0];
    assert_eq!(format.field("pid").unwrap().integer(raw, header.endian), Some(-2));
    assert_eq!(format.field("comm").unwrap().bytes(raw, header.endian), Some(&b"abc\0"[..]));
    assert_eq!(read(Reader::new(Cursor::new(&file))).0.len(), bodies().len() + 3);
}

#[test]
fn streams_and_archives_read_as_the_file_does() {
    let file = recording(b"trace");
    let expected = read(Reader::new(Cursor::new(&file))).0;
    let archive = zstd::encode_all(&file[..], 1).unwrap();
    for reader in [
        Reader::from_stream(&file[..]),
        Reader::from_stream(&archive[..]),
        Reader::new(Cursor::new(&archive)),
    ] {
        let (kinds, end) = read(reader);
        assert_eq!(kinds, expected);
        end.unwrap();
    }
}

#[test]
fn a_record_may_span_compressed_records_of_either_kind() {
    let plain = record(kind::LOST_SAMPLES, &[1; 8]).repeat(40_000);
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    let mut pipe = b"PERFILE2\x10\0\0\0\0\0\0\0".to_vec();
    for (piece, kind) in plain.chunks(400_003).zip([kind::COMPRESSED, kind::COMPRESSED2]) {
        encoder.write_all(piece).and_then(|()| encoder.flush()).unwrap();
        let mut body = std::mem::take(encoder.get_mut());
        if kind == kind::COMPRESSED2 {
            body = [&(body.len() as u64).to_le_bytes()[..], &body, &[0; 3]].concat();
        }
        pipe.extend(record(kind, &body));
    }
    let (kinds, end) = read(Reader::from_stream(&pipe[..]));
    assert_eq!(kinds, [kind::LOST_SAMPLES; 40_000]);
    end.unwrap();
}

#[test]
fn every_cut_gives_the_records_before_it_and_an_offset() {
    let file = recording(b"trace");
    let whole = read(Reader::new(Cursor::new(&file))).0;
    let mut most = 0;
    for length in 1..file.len() {
        let (kinds, end) = read(Reader::new(Cursor::new(&file[..length])));
        assert!(matches!(end, Err(Error::Truncated { offset }) if offset <= length as u64));
        assert!(whole.starts_with(&kinds) && kinds.len() >= most);
        most = kinds.len();
    }
    assert_eq!(most, whole.len());
}

#[test]
fn other_files_are_named() {
    let message = |file: &[u8]| Reader::from_stream(file).err().unwrap().to_string();
    assert_eq!(message(b""), "the file is empty");
    assert!(message(b"\x7fELF\x02\x01").contains("ELF"));
    assert!(message(b"swapper 0 [000] 1.0: sched").contains("text"));
}

#[test]
fn the_public_recordings_are_read_to_their_end() {
    for folder in ["sched", "intel-pt", "coresight-perf"] {
        let Some(folder) = runlag_testkit::paths::corpus(folder) else { return };
        let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let files: Vec<_> =
            files.filter(|path| std::fs::read(path).unwrap().starts_with(b"PERFILE2")).collect();
        assert!(!files.is_empty());
        for path in files {
            let (kinds, end) = read(Reader::open(&path));
            assert!(end.is_ok() && !kinds.is_empty(), "{}: {end:?}", path.display());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default()
    })]

    #[test]
    fn damage_never_panics_or_yields_more_than_the_file_holds(
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6)
    ) {
        let mut file = recording(b"trace");
        for (place, byte) in edits {
            *place.get_mut(&mut file) = byte;
        }
        prop_assert!(read(Reader::new(Cursor::new(&file))).0.len() <= file.len() / 8);
    }
}
