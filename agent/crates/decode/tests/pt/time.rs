//! Timing packets, and the durations that come of them.

use runlag_decode::Detail;
use runlag_decode::pt::{Buffer, Config, Conversion};

use crate::flow::looping;
use crate::harness::{Code, Fixture, detail, packets};

/// The times of the branches that the `T` of `trace` take.
fn times(config: Config, trace: &str) -> Vec<u64> {
    let fixture = Fixture { config, ..Fixture::new(&[&Code::new(0x1000).jcc(0x1000)]) };
    fixture.decode(&[trace]).events.branches[1..].iter().map(|(context, _)| context.time).collect()
}

#[test]
fn mtc_counts_on_from_the_tma_and_wraps() {
    let config = Config { mtc_period: 3, tsc_per_crystal: Some((250, 3)), ..Config::default() };
    // Three crystal ticks (250 of the TSC) and 6 fast ones into period 0xfe.
    let trace = "psb tsc:10100 tma:060007f3 psbend pge:1000 T mtc:ff T mtc:1 T mtc:1 T";
    assert_eq!(times(config, trace), [0x10100, 0x10000 + 666, 0x10000 + 2000, 0x10000 + 172_666]);
}

#[test]
fn a_tma_lacks_the_top_bits_of_a_long_period() {
    let config = Config { mtc_period: 9, tsc_per_crystal: Some((1, 1)), ..Config::default() };
    assert_eq!(
        times(config, "psb tsc:1000 tma:fe00 psbend pge:1000 mtc:0 T mtc:81 T"),
        [0x1200, 0x11400]
    );
}

#[test]
fn cycles_are_scaled_by_the_core_s_frequency() {
    let config = Config { nominal_ratio: Some(20), ..Config::default() };
    let trace = "psb tsc:1000 cbr:28 psbend pge:1000 cyc:40 T cyc:80 T cbr:a cyc:8 T";
    assert_eq!(times(config, trace), [0x1020, 0x1060, 0x1070]);
}

#[test]
fn time_never_goes_back() {
    assert_eq!(
        times(Config::default(), "psb tsc:20 psbend pge:1000 T tsc:1f T tsc:21 T"),
        [0x20, 0x20, 0x21]
    );
}

#[test]
fn the_tsc_s_top_byte_comes_from_the_recording_and_time_zero_may_be_negative() {
    let conversion =
        Some(Conversion { shift: 1, mult: 1, zero: (1_u64 << 56).wrapping_neg() + 100 });
    let fixture =
        Fixture { config: Config { conversion, ..Config::default() }, ..Fixture::default() };
    // Saved just after the packets' 56 bits had wrapped.
    let bytes = packets("psb tsc:fffffffffffff0 fup:10 psbend tsc:10 tip:20");
    let buffer =
        Buffer { len: bytes.len() as u64, reference: (2 << 56) + 0x20, ..Buffer::default() };
    let decoded = fixture
        .decode_streams(vec![fixture.stream(0, &bytes, vec![buffer])], &detail(Detail::Quick));
    assert_eq!(decoded.events.samples, [(92, 0x10), (108, 0x20)]);
}

#[test]
fn durations_have_their_sums_and_percentiles() {
    let code = looping().function(0x1000, "main").function(0x1100, "leaf");
    let (mut trace, mut now) = (String::from("psb tsc:1 psbend pge:1000"), 1);
    for duration in (1..=100).map(|step| step * 1000) {
        trace += &format!(" tsc:{:x} T tsc:{:x} T", now + duration, now + duration + 7);
        now += duration + 7;
    }
    let functions = Fixture::new(&[&code]).decode(&[&trace]).functions;
    let (leaf, main) = (functions["leaf"], functions["main"]);
    assert_eq!(
        (leaf.count, leaf.total, leaf.own, leaf.max),
        (100, 5_050_000, 5_050_000, Some(100_000))
    );
    assert!(leaf.p50.unwrap().abs_diff(50_000) <= 500 && leaf.p99.unwrap().abs_diff(99_000) <= 990);
    assert_eq!((main.partial, main.total, main.own, main.max), (1, 5_050_700, 700, None));
}

#[test]
fn a_window_cuts_the_calls_at_its_edges() {
    let fixture = Fixture::new(&[&looping().function(0x1000, "main").function(0x1100, "leaf")]);
    let trace = packets("psb tsc:10 psbend pge:1000 tsc:20 TT tsc:30 TT tsc:40 TT tsc:50 TT");
    let options = runlag_decode::Options { window: Some(0x28..=0x40), ..detail(Detail::Calls) };
    let decoded = fixture.decode_with(&[trace], &options);
    assert_eq!(decoded.events.tree.concat(), "?main(?leaf(+)leaf()leaf(+)+)");
    assert_eq!(decoded.functions["main"].total, 0x18);
}
