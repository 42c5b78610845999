//! ETMv4 and ETE, over [`PROGRAM`].

use runlag_decode::coresight::{Unsupported, etm4};
use runlag_decode::{Context, Detail, Options, Sink, Taken, decode};

use crate::harness::*;

const TRACE_ON: &[u8] = &[0x04];
const IRQ: &[u8] = &[0x06, 0x1d];
const IRQ_AT_TARGET: &[u8] = &[0x06, 0x5c];

fn with(configr: u32, speculation: u32, packets: &[&[u8]]) -> String {
    let start = [SYNC, TRACE_ON, &enter(0x1000), &packets.concat()];
    flow_of(&PROGRAM, ete(configr, speculation), false, &start)
}

fn plain(packets: &[&[u8]]) -> String {
    with(0, 0, packets)
}

#[test]
fn atoms_and_addresses() {
    let ranges = plain(&[E, E, &to(0x1008), N, E, &to(0x101c), E]);
    assert_eq!(ranges, "1000-1008 1020-102c 1008-1020");
}

#[test]
fn a_return_without_an_address_comes_from_the_stack() {
    assert_eq!(with(RETURN_STACK, 0, &[E, E, N]), "1000-1008 1020-102c 1008-1010");
    // With an address, the stack is left alone.
    let ranges = with(RETURN_STACK, 0, &[E, E, &to(0x1028), E, N]);
    assert_eq!(ranges, "1000-1008 1020-102c 1028-102c 1008-1010");
}

#[test]
fn a_return_that_is_pending_at_a_sync_is_kept() {
    let ranges = with(RETURN_STACK, 0, &[E, E, SYNC, N, &enter(0x1010), E]);
    assert_eq!(ranges, "1000-1008 1020-102c 1008-101c");
}

#[test]
fn the_return_stack_is_not_trusted_after_unseen_code() {
    let packets: &[&[u8]] = &[E, E, &to(0x9000), E, &to(0x1028), E, N];
    let ranges = with(RETURN_STACK, 0, packets);
    assert_eq!(ranges, "1000-1008 1020-102c NoCode 1028-102c UnknownReturn");
}

#[test]
fn an_exception_ends_a_block_early() {
    assert_eq!(plain(&[IRQ, &to(0x1004), &to(0x101c), E]), "1000-1004 101c-1020");
}

#[test]
fn an_exception_at_a_branch_target_pops_nothing() {
    let packets: &[&[u8]] = &[E, E, IRQ_AT_TARGET, &to(0x1010), &to(0x1028), E, N];
    assert_eq!(with(RETURN_STACK, 0, packets), "1000-1008 1020-102c 1028-102c 1008-1010");
}

#[test]
fn a_source_address_passes_branches_that_were_not_taken() {
    let ranges = plain(&[E, E, &to(0x1008), &[0xb4, 0x06], &to(0x101c), E]);
    assert_eq!(ranges, "1000-1008 1020-102c 1008-1020");
}

#[test]
fn a_q_element_is_followed_only_where_the_path_is_certain() {
    assert_eq!(plain(&[&[0xa5, 0x08, 2], E]), "1000-1008 1020-102c");
    assert_eq!(plain(&[&[0xa5, 0x02, 5], N]), "Unrecorded 1008-1010");
    assert_eq!(plain(&[&[0xaf], &to(0x1008), N]), "Unrecorded 1008-1010");
}

#[test]
fn a_failed_transaction_goes_on_at_its_next_address() {
    let ranges = plain(&[&[0x0a], E, &[0x06, 0x31, 0x70], &to(0x1008), N]);
    assert_eq!(ranges, "1000-1010");
}

#[test]
fn only_committed_atoms_run() {
    assert_eq!(with(0, 8, &[E, E]), "");
    assert_eq!(with(0, 8, &[&[0xdb, 0x2d, 1]]), "1000-1008");
    // A cycle count commits, and so does exceeding the depth.
    assert_eq!(with(0, 8, &[&[0xdb, 0x14]]), "1000-1008 1020-102c");
    assert_eq!(with(0, 1, &[E, E]), "1000-1008");
}

#[test]
fn cancelled_elements_take_their_addresses_with_them() {
    let packets: &[&[u8]] = &[E, E, &to(0x1010), E, &[0x2e, 2], E, &to(0x101c), E, &[0x2d, 3]];
    assert_eq!(with(0, 8, packets), "1000-1008 1020-102c 101c-1020");
}

#[test]
fn a_mispredict_inverts_the_newest_atom() {
    let packets: &[&[u8]] = &[E, E, &to(0x1008), E, E, &[0x34], E, &[0x2d, 4]];
    assert_eq!(with(0, 8, packets), "1000-1008 1020-102c 1008-101c");
}

#[test]
fn elements_from_before_the_first_sync_are_committed_unseen() {
    let packets: &[&[u8]] = &[&SYNC[..13], &[0x04, 2], &enter(0x1000), E, E, &[0x2d, 3]];
    assert_eq!(flow_of(&PROGRAM, ete(0, 8), false, packets), "1000-1008");
}

#[test]
fn committing_too_much_is_an_error() {
    assert_eq!(with(0, 8, &[E, &[0x2d, 2]]), "BadPacket");
}

#[test]
fn an_overflow_or_a_bad_packet_loses_the_flow_until_the_next_sync() {
    for (packet, gap) in [(&[0x00, 0x05][..], "Overflow"), (&[0x60], "BadPacket")] {
        let ranges = plain(&[E, packet, &to(0x1000), E, SYNC, &enter(0x1008), N]);
        assert_eq!(ranges, format!("1000-1008 {gap} 1008-1010"));
    }
}

#[test]
fn trace_that_contradicts_the_code_is_reported() {
    // A call that is not taken, a return without a target, a jump that no branch explains, and an
    // exception beyond a branch.
    assert_eq!(plain(&[N, N, &to(0x101c), E]), "Mismatch 101c-1020");
    assert_eq!(plain(&[E, E, E]), "1000-1008 1020-102c Mismatch");
    assert_eq!(plain(&[E, &to(0x101c), E]), "1000-1008 Mismatch 101c-1020");
    assert_eq!(plain(&[IRQ, &to(0x100c)]), "Mismatch");
}

#[test]
fn a_tolerant_decoder_reports_and_goes_on() {
    let packets: &[&[u8]] = &[SYNC, &enter(0x1000), N, N];
    assert_eq!(flow_of(&PROGRAM, ete(0, 0), true, packets), "Mismatch 1000-1010");
}

#[test]
fn a_context_after_an_address_decides_its_instruction_set() {
    // br x0; then T32: nop; bx lr.
    let packets: &[&[u8]] = &[SYNC, &enter(0x1000), E, &[0x96, 0x02, 0x81, 0x20], E];
    assert_eq!(flow_of(&[0xd61f_0000, 0x4770_bf00, 0], ete(0, 0), false, packets), "1000-1008");
}

#[test]
fn code_after_a_pause_takes_the_next_timestamp() {
    let packets: &[&[u8]] =
        &[SYNC, &timestamp(5), &enter(0x1000), E, TRACE_ON, &to(0x101c), E, &timestamp(900)];
    let streams = vec![stream(ete(0, 0), false, &packets.concat())];
    let (flow_text, _) = run(&memory(&PROGRAM), streams, &in_full());
    assert_eq!(Vec::from_iter(flow_text.lines.iter().map(|(context, _)| context.time)), [5, 900]);
}

#[test]
fn a_quick_decode_gives_addresses_and_needs_no_code() {
    #[derive(Default)]
    struct Seen(Vec<String>);
    impl Sink for Seen {
        fn sample(&mut self, _: &Context, address: u64) {
            self.0.push(format!("{address:x}"));
        }
        fn branch(&mut self, _: &Context, taken: &Taken) {
            self.0.push(format!("{:x}>{:x}", taken.from, taken.to));
        }
    }
    let trace = [SYNC, TRACE_ON, &enter(0x20), E, &to(0x40), IRQ, &to(0x48), &to(0x80)].concat();
    let (streams, mut seen) = (vec![stream(ete(0, 0), false, &trace)], Seen::default());
    let options = Options { detail: Detail::Quick, ..Options::default() };
    let summary = decode(&memory(&[]), streams, &options, &mut seen).unwrap();
    assert_eq!((seen.0.join(" ").as_str(), summary.totals.errors), ("0>20 20 40 48>80 80", 0));
}

#[test]
fn every_kind_of_packet_is_named() {
    let cases: &[(&[u8], &str)] = &[
        (&SYNC[..12], "ASYNC"),
        (&[1, 0x09, 0x41, 4], "TRACE_INFO speculation=0 cycle_threshold=4 in-transaction"),
        (
            &[3, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 7],
            "TIMESTAMP 18446744073709551615 cycles=7",
        ),
        (&[2, 0], "TIMESTAMP 18446744073709551488"),
        (&[0x9d, 1, 1, 3, 4, 5, 6, 7, 8], "ADDRESS 0x807060504030204"),
        (&[0x9b, 1, 2, 3, 9], "ADDRESS 0x807060509030202 thumb"),
        (&[0x95, 0x81, 0xff], "ADDRESS 0x80706050903fe04"),
        (&[0xb2], "SOURCE_ADDRESS 0x807060504030204"),
        (&[0x81, 0xfa, 1, 0, 0, 0, 2, 1, 0, 0], "CONTEXT el2 aarch64 realm vmid=1 context_id=258"),
        (&[0x80], "CONTEXT unchanged"),
        (&[0xdc], "ATOM NEEE"),
        (&[0xe1], "ATOM EEEEN"),
        (&[0xf9], "ATOM ENN"),
        (&[0x0c, 0x23], "CYCLE_COUNT cycles=7 commit=3"),
        (&[0x0d, 0xe0], "CYCLE_COUNT cycles=4 commit=19"),
        (&[0x0f, 2], "CYCLE_COUNT commit=2"),
        (&[0x32], "MISPREDICT after=EE"),
        (&[0x3d], "CANCEL 4 after=E mispredict"),
        (&[0xac, 9], "Q instructions=9"),
        (&[0x06, 0x05], "EXCEPTION call number=2"),
        (&[0x06, 0x01, 0x70], "PE_RESET"),
        (&[0x09, 1, 0xab, 0, 0, 0, 0, 0, 0, 0], "INSTRUMENTATION el1 0xab"),
        (&[0x88], "TIMESTAMP_MARKER"),
        (&[0x75], "EVENT 0b0101"),
        (&[0x70], "IGNORE"),
        (&[0x00, 0x03], "DISCARD"),
        (&[0x07], "BAD header=0x07"),
    ];
    let (packets, names): (Vec<_>, Vec<_>) = cases.iter().copied().unzip();
    assert_eq!(dump(stream(ete(0, 20), false, &packets.concat()), 1), names);
}

#[test]
fn data_trace_is_refused() {
    let etm4 = |configr| etm4::Config::new(etm4::Registers { configr, idr1: 0x4100_f403, ..ETE });
    assert_eq!(etm4(0x1_0007), Err(Unsupported::DataTrace));
    assert_eq!(etm4(0x701), Err(Unsupported::ConditionalTrace));
}
