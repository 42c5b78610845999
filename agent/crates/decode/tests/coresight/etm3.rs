//! ETMv3 and PTM, over [`PROGRAM`].

use runlag_decode::coresight::{Protocol, Unsupported, etm3};
use runlag_decode::{Contents, Detail, Extent, Image, ImageSpan, Options, Sideband};

use crate::harness::{dump, flow_of, run, stream};

const NOP: u32 = 0xe320_f000;

const PROGRAM: [u32; 8] = [
    NOP,         // 1000
    0xeb00_0002, // 1004 bl 1014
    0xf57f_f05b, // 1008 dmb
    0x1aff_fffb, // 100c bne 1000
    0xfa00_0001, // 1010 blx 101c
    NOP,         // 1014
    0xe12f_ff1e, // 1018 bx lr
    0x4770_bf00, // 101c T32: nop; bx lr
];

const SYNC: &[u8] = b"\0\0\0\0\0\x80";
const CYCLE_ACCURATE: u32 = 1 << 12;
const RETURN_STACK: u32 = 1 << 29;
const BINARY_64_BIT_TIME: u32 = 3 << 28;
const BARRIERS: u32 = 1 << 24;
const ETM_3_5: u32 = 0x410c_f250;
const PTM_1_1: u32 = 0x411c_f312;

fn unit(control: u32, ccer: u32, idr: u32) -> Protocol {
    Protocol::Etm3(etm3::Config::new(etm3::Registers { control, ccer, idr }).unwrap())
}

/// A branch to an A32 address from 0x1000 to 0x10fc.
fn to(address: u16) -> [u8; 1] {
    [(address as u8) >> 1 | 1]
}

fn etm(packets: &[&[u8]]) -> String {
    let start = [SYNC, &[0x08, 0x21, 0x00, 0x10, 0, 0], &packets.concat()];
    flow_of(&PROGRAM, unit(0, 0, ETM_3_5), false, &start)
}

fn ptm(control: u32, ccer: u32, packets: &[&[u8]]) -> String {
    let start = [SYNC, &[0x08, 0x00, 0x10, 0, 0, 0x21], &packets.concat()];
    flow_of(&PROGRAM, unit(control, ccer, PTM_1_1), false, &start)
}

#[test]
fn etm_has_an_atom_for_each_instruction() {
    // E, EEE, then EN and E.
    assert_eq!(etm(&[&[0x84, 0x8c], &to(0x1008), &[0xc4, 0x84]]), "1000-1008 1014-101c 1008-1014");
    assert_eq!(etm(&[&[0x8c]]), "1000-1008 1014-1018");
}

#[test]
fn etm_takes_back_a_cancelled_instruction() {
    let irq = |details: u8| [0x8b, 0x90, 0x80, 0x80, 0x48, details, 0x84];
    assert_eq!(etm(&[&[0x88], &irq(0x3c)]), "1000-1004 1014-1018");
    assert_eq!(etm(&[&[0x88], &irq(0x1c)]), "1000-1008 1014-1018");
}

#[test]
fn ptm_has_an_atom_or_an_address_for_each_branch() {
    // E, then N and E, then a return from T32.
    let ranges = ptm(0, 0, &[&[0x84], &to(0x1008), &[0x8c], &to(0x1000)]);
    assert_eq!(ranges, "1000-1008 1014-101c 1008-1014 101c-1020");
}

#[test]
fn ptm_returns_from_its_stack() {
    assert_eq!(ptm(RETURN_STACK, 0, &[&[0x92]]), "1000-1008 1014-101c 1008-1010");
}

#[test]
fn ptm_may_trace_barriers() {
    assert_eq!(ptm(RETURN_STACK, BARRIERS, &[&[0x90]]), "1000-1008 1014-101c 1008-100c");
}

#[test]
fn ptm_says_how_far_it_came_before_an_exception() {
    let ranges = ptm(0, 0, &[&[0x72, 0x01], &[0x8b, 0x50, 0x1c], &to(0x1008)]);
    assert_eq!(ranges, "1000-1004 1014-101c");
}

/// [`PROGRAM`], with functions at 1000 and 1014.
struct Named(Vec<u8>);

impl Contents for Named {
    fn code(&self, offset: u64) -> &[u8] {
        self.0.code(offset)
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        let (start, end) = if offset < 0x14 { (0, 0x14) } else { (0x14, 0x20) };
        Some(Extent { start, end, entry: start, is_stub: false, is_named: true })
    }
}

#[test]
fn a_function_that_is_interrupted_at_its_entry_is_called_once() {
    let mut memory = Sideband::default();
    let code = Named(PROGRAM.iter().flat_map(|word| word.to_le_bytes()).collect());
    let image = memory.add_image(Image::from_contents("program", code));
    memory.map(None, 0, ImageSpan { start: 0x1000, len: 0x20, offset: 0, image });
    // The vector, 0xffff0018, is traced although the kernel is not.
    let irq: &[u8] = &[0x8d, 0x80, 0xfe, 0xff, 0x4f, 0x1c];
    let (etm_on, ptm_on) = (|at| [0x08, 0x21, at, 0x10, 0, 0], |at| [0x08, at, 0x10, 0, 0, 0x21]);
    for (idr, trace) in [
        (ETM_3_5, [SYNC, &etm_on(0), &[0x88], irq, &etm_on(0x14), &[0x88], &to(0x1008)].concat()),
        (PTM_1_1, [SYNC, &ptm_on(0), &[0x84], irq, &ptm_on(0x14), &to(0x1008)].concat()),
    ] {
        for detail in [Detail::Profile, Detail::Blocks] {
            let streams = vec![stream(unit(0, 0, idr), false, &trace)];
            let (_, summary) = run(&memory, streams, &Options { detail, ..Options::default() });
            let mut rows = summary.profile.functions().into_iter();
            let row = rows.find(|row| memory.entry(row.function) == Some((Some(image), 0x14)));
            let counts = row.map(|row| (row.count, row.partial, summary.totals.errors));
            assert_eq!(counts, Some((1, 0, 0)), "{idr:x} {detail:?}");
        }
    }
}

#[test]
fn jazelle_is_a_gap() {
    assert_eq!(etm(&[&[0x90, 0x81, 0x80, 0x80, 0x80, 0x20, 0x88]]), "1000-1008 1014-101c NoCode");
}

fn check_names(protocol: Protocol, cases: &[(&[u8], &str)]) {
    let (packets, names): (Vec<_>, Vec<_>) = cases.iter().copied().unzip();
    assert_eq!(dump(stream(protocol, false, &packets.concat()), 1), names);
}

#[test]
fn every_kind_of_etm_packet_is_named() {
    let cases: &[(&[u8], &str)] = &[
        (SYNC, "ASYNC"),
        (
            &[0x70, 9, 7, 0x49, 1, 0, 0, 0xc0],
            "ISYNC 0xc0000000 thumb non-secure overflow context_id=7 cycles=9",
        ),
        (&[0x08, 7, 0x81, 0, 0, 0, 0xc0, 0x05], "ISYNC 0xc0000008 arm periodic context_id=7"),
        (&[0x83, 0x41], "BRANCH 0xc0004104 arm"),
        (&[0x81, 0x80, 0x80, 0x80, 0xe9], "BRANCH 0x20000000 arm exception=fiq cancels"),
        (&[0xc8], "ATOM EEN cycles=3"),
        (&[0x8a], "ATOM NE cycles=1"),
        (&[0x96], "ATOM N cycles=0"),
        (&[0xbc], "ATOM cycles=8"),
        (&[0x04, 0x80, 0x01], "CYCLE_COUNT cycles=128"),
        // In Gray code.
        (&[0x42, 0x0c], "TIMESTAMP 8"),
        (&[0x6e, 3], "CONTEXT_ID 3"),
        (&[0x3c, 4], "VMID 4"),
        (&[0x76], "EXCEPTION_RETURN"),
        (&[0x0c], "TRIGGER"),
        (&[0x66], "IGNORE"),
        (&[0x02], "BAD header=0x02"),
    ];
    check_names(unit(CYCLE_ACCURATE | 1 << 14, 0, ETM_3_5), cases);
}

#[test]
fn every_kind_of_ptm_packet_is_named() {
    let cases: &[(&[u8], &str)] = &[
        (SYNC, "ASYNC"),
        (&[0x08, 1, 0, 0, 0xc0, 0x21, 0x44, 1], "ISYNC 0xc0000000 thumb trace-on cycles=17"),
        (&[0x8a], "ATOM N cycles=2"),
        (&[0x83, 0x41, 0x15, 0x04], "BRANCH 0xc0000082 thumb non-secure exception=svc cycles=1"),
        (&[0x72, 0x81, 0x80, 0x80, 0x80, 0x09], "WAYPOINT_UPDATE 0x20000000 arm non-secure"),
        (&[0x46, 0x0c, 0x08], "TIMESTAMP 12 cycles=2"),
    ];
    check_names(unit(CYCLE_ACCURATE, BINARY_64_BIT_TIME, PTM_1_1), cases);
}

#[test]
fn data_trace_is_refused() {
    let registers = etm3::Registers { control: 0xc, ccer: 0, idr: ETM_3_5 };
    assert_eq!(etm3::Config::new(registers), Err(Unsupported::DataTrace));
}
