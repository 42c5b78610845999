//! From perf's records to streams.

use std::sync::Arc;

use runlag_decode::coresight::perf::{Aux, Auxtrace, Error, Owner, Recording};
use runlag_decode::coresight::{Opened, Unsupported};
use runlag_decode::{Clock, Options, Storage, Thread};

use crate::frames::format;
use crate::harness::*;

const TRUNCATED: u64 = 1;
const OVERWRITE: u64 = 2;
const UNFORMATTED: u64 = 0x100;

/// A recording of two CPUs, and its file.
struct Made(Recording, Vec<u8>);

fn header(version: u64, configr: u32, time_source: u64) -> Vec<u64> {
    let mut words = vec![version, 8 << 32 | 2, 0];
    for cpu in 0..2 {
        words.extend([0x4040_4040_4040_4040, cpu]);
        words.extend((version > 0).then_some(9));
        let registers = [configr, 0, ETE.idr0, 0x4100_f440, ETE.idr2, 0, 0];
        words.extend(registers.map(u64::from));
        // A count allows for words that are not known yet.
        words.extend(if version > 0 { vec![time_source, 77] } else { vec![] });
    }
    words
}

impl Made {
    fn new() -> Self {
        Self(Recording { info: header(2, 0, 0), ..Recording::default() }, Vec::new())
    }

    /// One capture, with its AUX and AUXTRACE records.
    fn add(&mut self, cpu: u32, flags: u64, bytes: &[u8]) -> &mut Self {
        let (offset, size) = (self.1.len() as u64, bytes.len() as u64);
        let (time, thread) = (Some(offset + 1), Some(Thread { pid: 7, tid: 7 }));
        self.0.aux.push(Aux { offset, size, flags, cpu: Some(cpu), thread, time });
        self.0.auxtrace.push(Auxtrace {
            owner: Owner::Cpu(cpu),
            offset,
            size,
            file_offset: offset,
        });
        self.1.extend(bytes);
        self
    }

    fn open(&self) -> Result<Opened, Error> {
        self.0.open(&(Arc::new(self.1.clone()) as Arc<dyn Storage>))
    }

    /// Each range with its stream, and then the notes.
    fn flow_of(&self) -> String {
        let Opened { streams, notes, unknown_ids } = self.open().unwrap();
        let names = Vec::from_iter(streams.iter().map(|stream| stream.source().name));
        let (flow_text, _) = run(&memory(&PROGRAM), streams, &in_full());
        let lines = flow_text.lines.iter().map(|(at, line)| format!("{}:{line}", names[at.source]));
        Vec::from_iter(lines.chain(notes).chain(unknown_ids.note())).join(" ")
    }
}

/// One block of the program.
fn block(address: u16) -> Vec<u8> {
    [SYNC, &enter(address), E].concat()
}

fn framed(parts: &[(u8, u16)]) -> Vec<u8> {
    let with_id = |&(id, address): &(u8, u16)| block(address).into_iter().map(move |it| (id, it));
    format(parts.iter().flat_map(with_id))
}

#[test]
fn a_shared_sink_leaves_all_trace_in_the_last_ring() {
    for version in 0..=2 {
        let mut made = Made::new();
        made.0.info = header(version, 0, 0);
        made.add(1, 0, &framed(&[(0x10, 0x1000), (0x12, 0x1020)]));
        made.add(0, 0, &framed(&[(0x12, 0x101c)]));
        assert_eq!(made.flow_of(), "cpu0:1000-1008 cpu1:1020-102c cpu1:101c-1020");
    }
}

#[test]
fn ids_from_the_kernel_replace_those_of_the_header() {
    let mut made = Made::new();
    made.add(0, 0, &framed(&[(0x10, 0x1000), (3, 0x1020)])).0.hardware_ids = vec![(Some(1), 3)];
    let stray = "trace with the ids 0x10 comes from no known trace unit, and is left out";
    assert_eq!(made.flow_of(), format!("cpu1:1020-102c {stray}"));
}

#[test]
fn sinks_may_use_the_same_id() {
    let mut made = Made::new();
    made.0.hardware_ids = vec![(Some(0), 1 << 56 | 0xa01), (Some(1), 1 << 56 | 0xb01)];
    made.add(1, 0, &framed(&[(1, 0x1000)])).add(0, 0, &framed(&[(1, 0x1020)]));
    assert_eq!(made.flow_of(), "cpu1:1000-1008 cpu0:1020-102c");
}

#[test]
fn each_record_chooses_its_format_and_starts_afresh() {
    let mut made = Made::new();
    made.add(0, UNFORMATTED, &block(0x1000)).add(0, 0, &framed(&[(0x10, 0x101c)]));
    made.add(0, UNFORMATTED, &[E, &block(0x1020)].concat());
    assert_eq!(made.flow_of(), "cpu0:1000-1008 cpu0:101c-1020 cpu0:Unrecorded cpu0:1020-102c");
}

#[test]
fn a_thousand_resets_print_nothing() {
    let mut made = Made::new();
    for _ in 0..1000 {
        made.add(0, UNFORMATTED, &[&block(0x1000)[..], &[0x70]].concat());
    }
    let lines = dump(made.open().unwrap().streams.remove(0), 1 << 16);
    let kinds = lines.iter().map(|line| line.split(' ').next().unwrap());
    assert!(kinds.eq(["ASYNC", "TRACE_INFO", "ADDRESS_CONTEXT", "ATOM", "IGNORE"].repeat(1000)));
}

#[test]
fn barriers_and_truncation_are_gaps() {
    let barrier = b"\xff\xff\xff\x7f".repeat(4);
    let frames = [framed(&[(0x10, 0x1000)]), barrier, framed(&[(0x10, 0x101c)])].concat();
    let told = Made::new().add(0, TRUNCATED, &frames).flow_of();
    assert_eq!(told, "cpu0:1000-1008 cpu0:Lost cpu0:101c-1020 cpu0:Lost");
}

#[test]
fn a_snapshot_keeps_what_was_not_overwritten_and_decodes_it_once() {
    let mut made = Made::new();
    made.0.info[2] = 1;
    for address in [0x1000, 0x101c, 0x1000] {
        made.add(0, UNFORMATTED | OVERWRITE, &block(address));
    }
    made.0.aux.iter_mut().for_each(|aux| aux.offset += aux.size);
    let size = block(0).len() as u64;
    let snapshot =
        |size, offset| Auxtrace { owner: Owner::Cpu(0), offset, size, file_offset: offset };
    made.0.auxtrace = vec![snapshot(size + 5, size), snapshot(2 * size - 3, size + 3)];
    assert_eq!(made.flow_of(), "cpu0:101c-1020 cpu0:1000-1008");
}

#[test]
fn a_thread_is_followed_across_cpus() {
    let mut made = Made::new();
    made.add(1, 0, &framed(&[(0x12, 0x1020)])).add(0, 0, &framed(&[(0x10, 0x1000)]));
    made.0.auxtrace.iter_mut().for_each(|record| record.owner = Owner::Thread(7));
    assert_eq!(made.flow_of(), "tid7:1020-102c tid7:1000-1008");
}

#[test]
fn trace_and_records_that_lack_each_other_are_noted() {
    let mut made = Made::new();
    made.add(0, 0, &[0; 32]).add(0, 0, &[0; 64]).0.aux.remove(0);
    made.0.auxtrace.pop();
    let notes = made.open().unwrap().notes;
    assert!(
        notes[0].contains("announce 64 bytes") && notes[1].starts_with("32 bytes"),
        "{notes:?}"
    );
}

#[test]
fn padding_that_trbe_skips_is_not_noted() {
    let mut made = Made::new();
    made.add(0, UNFORMATTED, &[0x70; 40]).add(0, UNFORMATTED, &block(0x1000)).0.aux.remove(0);
    assert_eq!(made.flow_of(), "cpu0:1000-1008");
}

#[test]
fn time_is_the_kernels_only_if_every_unit_says_so() {
    let clock = |info| {
        let mut made = Made::new();
        made.0.info = info;
        made.0.to_kernel_time = Some(Arc::new(|ticks| ticks));
        made.add(0, 0, &[0; 16]).open().unwrap().streams[0].source().clock
    };
    assert_eq!(clock(header(2, 0x800, 1)), Clock::Kernel);
    assert_eq!(clock(header(2, 0x800, 2)), Clock::Relative);
    assert_eq!(clock(header(0, 0x800, 1)), Clock::Relative);
    assert_eq!(clock(header(2, 0, 1)), Clock::None);
}

#[test]
fn a_window_leaves_out_earlier_pieces_and_nothing_else() {
    let tick = |time| [SYNC, &timestamp(time), &enter(0x1000), E, E, &to(0x101c), E].concat();
    let mut made = Made::new();
    made.0.info = header(2, 0x800, 1);
    made.0.to_kernel_time = Some(Arc::new(|ticks| ticks));
    made.add(0, UNFORMATTED, &Vec::from_iter((1..=3000).flat_map(tick))).0.aux[0].time = Some(4000);
    let options = Options { window: Some(2000..=2009), ..in_full() };
    let (_, summary) = run(&memory(&PROGRAM), made.open().unwrap().streams, &options);
    assert_eq!(summary.totals.instructions, 10 * 6);
    assert!(summary.totals.bytes < made.1.len() as u64 / 3);
}

#[test]
fn a_guests_code_is_not_taken_for_the_hosts() {
    let at_level = |level: u8, address| [&[0x82], &to(address)[1..], &[0x30 | level], E].concat();
    let guest = [at_level(1, 0x1000), at_level(0, 0x1000)].concat();
    let mut made = Made::new();
    made.0.info = header(2, 0x8080, 0);
    made.add(0, UNFORMATTED, &[SYNC, &at_level(2, 0x1018), &guest, &at_level(2, 0x1020)].concat());
    assert_eq!(made.flow_of(), "cpu0:1018-101c cpu0:NoCode cpu0:1020-102c");
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    let refusal = |info, hardware_ids| {
        Made(Recording { info, hardware_ids, ..Recording::default() }, vec![]).open().err()
    };
    let good = || header(2, 0, 0);
    assert_eq!(refusal(header(3, 0, 0), vec![]), Some(Error::Version(3)));
    assert_eq!(refusal(good()[..9].to_vec(), vec![]), Some(Error::Short));
    let data_trace = Error::Unsupported { cpu: 0, cause: Unsupported::DataTrace };
    assert_eq!(refusal(header(2, 0x1_0006, 0), vec![]), Some(data_trace));
    assert_eq!(refusal(good(), vec![(Some(0), 1 << 60)]), Some(Error::IdVersion(1)));
    assert_eq!(refusal(good(), vec![(Some(0), 1), (Some(0), 2)]), Some(Error::IdChanged(0)));
}
