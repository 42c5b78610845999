//! Perf maps and jitdumps, as they grow, are written anew and reuse addresses.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use runlag_symbols::{CodeMap, CodeMapFormat};

const SECOND: u64 = 1_000_000_000;

fn empty(format: CodeMapFormat) -> (Arc<File>, CodeMap) {
    let file = Arc::new(tempfile::tempfile().unwrap());
    (file.clone(), CodeMap::new(format, file))
}

fn name(map: &CodeMap, address: u64, seconds: u64) -> String {
    map.name(address, seconds * SECOND).as_deref().unwrap_or("-").into()
}

fn jitdump_header() -> Vec<u8> {
    [0x4a69_5444_u32, 1, 40, 62, 0, 7, 0, 0, 0, 0].map(u32::to_le_bytes).concat()
}

fn jitdump_record(kind: u64, seconds: u64, words: &[u64], rest: &[u8]) -> Vec<u8> {
    let size = (32 + size_of_val(words) + rest.len()) as u64;
    let words = [&[kind | size << 32, seconds * SECOND, 0, 0], words].concat();
    words.iter().flat_map(|word| word.to_le_bytes()).chain(rest.iter().copied()).collect()
}

fn jitdump_load(seconds: u64, start: u64, len: u64, name: &str) -> Vec<u8> {
    jitdump_record(0, seconds, &[start, len, 0], &[name.as_bytes(), b"\0code"].concat())
}

#[test]
fn a_sample_from_when_an_address_changed_hands_in_a_perf_map_gets_neither_name() {
    let (file, mut map) = empty(CodeMapFormat::PerfMap);
    write!(&*file, "0x100 0x20 long A.old(int)\nnonsense\n200 10 \x1b[2J\n").unwrap();
    map.update(1000 * SECOND);
    write!(&*file, "110 20 new\n300 10 half writ").unwrap();
    map.update(2000 * SECOND);
    assert_eq!([500, 1500, 2001].map(|at| name(&map, 0x118, at)), ["long A.old(int)", "-", "new"]);
    assert_eq!(
        [0x100, 0x130, 0x200, 0x300].map(|it| name(&map, it, 2001)),
        ["-", "-", r"\x1b[2J", "-"]
    );
}

#[test]
fn a_perf_map_that_is_written_anew_loses_its_old_names() {
    let (file, mut map) = empty(CodeMapFormat::PerfMap);
    file.write_all_at(b"100 10 first\n200 10 second\n", 0).unwrap();
    map.update(1000 * SECOND);
    file.write_all_at(b"300 10 third\n100 10 fourth\n400 10 fifth\n", 0).unwrap();
    map.update(2000 * SECOND);
    assert_eq!([0x100, 0x200, 0x300].map(|it| name(&map, it, 2001)), ["fourth", "-", "third"]);
}

#[test]
fn only_the_end_of_a_huge_perf_map_is_read_and_a_long_name_is_cut() {
    let (file, mut map) = empty(CodeMapFormat::PerfMap);
    file.write_all_at(b"100 10 early\n", 0).unwrap();
    let end = format!("\n200 10 {}\n300 10 late\n", "x".repeat(200_000));
    file.write_all_at(end.as_bytes(), 1 << 36).unwrap();
    map.update(1000 * SECOND);
    let long = format!("{}...", "x".repeat(1024));
    assert_eq!([0x100, 0x200, 0x300].map(|it| name(&map, it, 1001)), ["-", &long, "late"]);
}

#[test]
fn a_jitdump_s_times_say_which_function_a_sample_was_in() {
    let (file, mut map) = empty(CodeMapFormat::Jitdump);
    let records = [
        jitdump_header(),
        jitdump_load(10, 0x100, 0x20, "old"),
        jitdump_record(2, 11, &[1, 2], b"debug information"),
        jitdump_record(1, 15, &[0x100, 0x500, 0x20, 0], b""),
        jitdump_load(20, 0x100, 0x20, "new"),
    ];
    (&*file).write_all(&records.concat()).unwrap();
    map.update(1000 * SECOND);
    let names =
        [(0x110, 12), (0x110, 21), (0x510, 21)].map(|(address, at)| name(&map, address, at));
    assert_eq!(names, ["old", "new", "old"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), ..ProptestConfig::default() })]

    #[test]
    fn a_map_gives_the_same_names_wherever_its_writes_were_split(
        functions in prop::collection::vec((0..60_u64, 1..9_u64, "[a-z][a-z :*]{0,20}[a-z]"), 1..20),
        step in 1..200_usize,
    ) {
        let lines = functions.iter().map(|(start, len, name)| format!("{start:x} {len:x} {name}\n"));
        let loads = functions.iter().flat_map(|(start, len, name)| jitdump_load(1, *start, *len, name));
        let files = [
            (CodeMapFormat::PerfMap, String::from_iter(lines).into_bytes()),
            (CodeMapFormat::Jitdump, jitdump_header().into_iter().chain(loads).collect()),
        ];
        for (format, bytes) in files {
            let (file, mut map) = empty(format);
            for part in bytes.chunks(step) {
                (&*file).write_all(part).unwrap();
                map.update(1000 * SECOND);
            }
            for address in 0..70 {
                let last = functions.iter().rposition(|it| (it.0..it.0 + it.1).contains(&address));
                let expected = last.map(|at| (&functions[at], &functions[at + 1..])).filter(|(own, later)| {
                    later.iter().all(|other| other.0 + other.1 <= own.0 || own.0 + own.1 <= other.0)
                });
                prop_assert_eq!(name(&map, address, 1001), expected.map_or("-", |(own, _)| &own.2));
            }
        }
    }
}
