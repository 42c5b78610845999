//! `decode` and `dump` on Arm snapshot folders and on the public CoreSight recordings.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::read_to_string;
use std::path::Path;
use std::process::Command;

use flate2::read::GzDecoder;
use runlag_testkit::paths::corpus;
use tempfile::TempDir;

pub struct Outcome {
    pub status: Option<i32>,
    pub data: String,
    pub messages: String,
}

pub fn runlag(arguments: &str, input: &Path) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_runlag"));
    let output = command.args(arguments.split(' ')).arg("-i").arg(input).output().unwrap();
    let [data, messages] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Outcome { status: output.status.code(), data, messages }
}

pub fn data(arguments: &str, input: &Path) -> String {
    let Outcome { status, data, messages } = runlag(arguments, input);
    assert_eq!(status, Some(0), "{}: {messages}", input.display());
    data
}

pub fn stat(name: &str, input: &Path) -> u64 {
    let stats: serde_json::Value =
        serde_json::from_str(&data("decode --stats --json", input)).unwrap();
    stats[name].as_u64().unwrap()
}

/// By source, with each range merged into one that it continues.
fn merged(ranges: &str) -> BTreeMap<&str, Vec<(&str, &str, u64)>> {
    let mut sources = BTreeMap::<_, Vec<(_, _, u64)>>::new();
    for line in ranges.lines() {
        let [source, start, end, count] = Vec::from_iter(line.split(' ')).try_into().unwrap();
        let (ranges, count) = (sources.entry(source).or_default(), count.parse().unwrap());
        match ranges.last_mut() {
            Some(last) if last.1 == start => *last = (last.0, end, last.2 + count),
            _ => ranges.push((start, end, count)),
        }
    }
    sources
}

#[test]
fn every_public_snapshot_gives_the_ranges_that_opencsd_gives() {
    let Some(root) = corpus("coresight") else { return };
    let table = fs::read_to_string(root.join("expected.tsv")).unwrap();
    assert_eq!(table.lines().skip(1).count(), 28);
    for row in table.lines().skip(1) {
        let [name, .., instructions] = row.split('\t').collect::<Vec<_>>()[..] else { panic!() };
        let folder = root.join(name);
        let expected = File::open(folder.join("expected.ranges.gz")).map(GzDecoder::new);
        let expected = expected.and_then(read_to_string).unwrap();
        assert!(merged(&data("decode --ranges", &folder)) == merged(&expected), "{name}");
        assert_eq!(stat("instructions", &folder).to_string(), instructions, "{name}");
    }
}

#[test]
fn a_public_snapshot_reads_alike_on_any_number_of_threads() {
    let Some(folder) = corpus("coresight/juno_r1_1") else { return };
    for view in ["--ranges", "--calls", "--functions", "--stats", "--itrace=bi100ie", "--itrace=q"]
    {
        let [one, three] = [1, 3].map(|n| data(&format!("decode {view} --threads {n}"), &folder));
        assert!(!one.is_empty() && one == three, "{view}");
    }
}

#[test]
fn simpleperf_recordings_have_the_packets_that_opencsd_finds() {
    let Some(root) = corpus("coresight-perf") else { return };
    // OpenCSD also counts as a packet the bytes before a sync, which `perf_kernel` has twice.
    let files = [("etm", 27), ("kernel", 23_609 - 2), ("with_unformatted_trace", 21)];
    for (name, packets) in files {
        let file = root.join(format!("perf_{name}.data"));
        assert_eq!(data("dump", &file).lines().count() as u64, packets, "{name}");
        assert_eq!(stat("packets", &file), packets, "{name}");
    }
    let Outcome { status, messages, .. } =
        runlag("decode", &root.join("perf_with_missing_aux_data.data"));
    assert_eq!(status, Some(0));
    assert!(messages.contains("1535344 bytes of trace that the file does not have"), "{messages}");
}

const CORE: &str = "[device]\nname=core\nclass=core\ntype=Cortex-A710\n\
    [dump]\nfile=code.bin\naddress=0x1000\noffset=4\n";
const SOURCE: &str = "[device]\nname=ete\nclass=trace_source\ntype=ETM4\n[regs]\n\
    TRCCONFIGR(id:0x4)=0x801\nTRCTRACEIDR=0x1a\nTRCIDR0=0x28000ea1\nTRCIDR2=0x488\n";
const TRACE: &str = "[trace_buffers]\nbuffers=b\n[b]\nname=etb\nfile=trace.bin\n\
    format=source_data\n[source_buffers]\nete=etb\n[core_trace_sources]\ncore=ete\n";

/// A NOP and a branch back to it, run once in Non-secure state and once in Secure state.
fn snapshot(edit: impl Fn(&str) -> String) -> TempDir {
    let folder = TempDir::new().unwrap();
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let index = "[device_list]\nd0=core.ini\nd1=source.ini\n[trace]\nmetadata=trace.ini\n";
    let texts =
        [("snapshot.ini", index), ("core.ini", CORE), ("source.ini", SOURCE), ("trace.ini", TRACE)];
    texts.into_iter().for_each(|(name, text)| write(name, edit(text).as_bytes()));
    let code = [0, 0xd503_201f, 0x17ff_ffff, 0x1400_0000].map(u32::to_le_bytes);
    write("code.bin", code.as_flattened());
    let start = b"\0\0\0\0\0\0\0\0\0\0\0\x80\x01\x00\x82\0\x08\0\0\x31\x02\x05\xf7";
    write("trace.bin", &[&start[..], b"\x81\x11\xf7\x02\x09"].concat());
    folder
}

const RANGES: &str = "trace.bin:1a 1000 1008 2\ntrace.bin:1a 1000 1008 2\n";

#[test]
fn a_snapshot_reads_alike_however_its_files_were_saved() {
    let plain = snapshot(str::to_owned);
    assert_eq!(data("decode --ranges", plain.path()), RANGES);
    assert_eq!(data("decode --ranges", &plain.path().join("snapshot.ini")), RANGES);
    let saved = snapshot(|text| {
        format!("\u{feff}; note\n{text}").replace('=', " = ").replace('\n', " \r\n\r\n")
    });
    assert_eq!(data("decode --ranges", saved.path()), RANGES);
}

#[test]
fn a_snapshots_times_are_called_relative() {
    let Outcome { messages, .. } = runlag("decode --itrace=b", snapshot(str::to_owned).path());
    assert!(messages.contains("times are relative"), "{messages}");
}

#[test]
fn dumps_of_one_address_are_told_apart_by_security_state() {
    let secure = "offset=4\nspace=N\n[dump2]\nfile=code.bin\naddress=0x1000\noffset=12\nspace=S\n";
    let folder = snapshot(|text| text.replace("offset=4\n", secure));
    let ranges = data("decode --ranges", folder.path());
    assert_eq!(ranges, "trace.bin:1a 1000 1008 2\ntrace.bin:1a 1000 1004 1\n");
}

#[test]
fn a_missing_dump_is_named_and_is_no_failure() {
    let folder = snapshot(|text| text.replace("code.bin", "gone.bin"));
    let Outcome { status, messages, .. } = runlag("decode --ranges", folder.path());
    assert_eq!(status, Some(0));
    assert!(messages.contains("gone.bin"), "{messages}");
}

#[test]
fn a_snapshot_that_cannot_be_decoded_is_refused_with_the_cause() {
    for (good, bad, message) in [
        ("Cortex-A710", "Cortex-M55", "ete: M-profile cores are not supported"),
        ("=0x801", "=0x10807", "ete: data trace is not supported"),
        ("TRCIDR0", "TRCIDR5", "source.ini has no TRCIDR0 in [regs]"),
        ("0x1000", "far", "core.ini: address cannot be 'far'"),
        ("source_data", "zip", "trace.ini: format cannot be 'zip'"),
        ("[regs]", "regs", "source.ini: line 5 is neither"),
        ("trace.bin", "gone.bin", "cannot read gone.bin"),
        ("core.ini", ".", "not a regular file"),
    ] {
        let folder = snapshot(|text| text.replace(good, bad));
        let Outcome { status, messages, .. } = runlag("decode", folder.path());
        assert_eq!(status, Some(1), "{bad}");
        assert!(messages.contains(message), "{messages}");
    }
}
