//! The flow of control.

use runlag_decode::pt::{Boundary, Buffer};
use runlag_decode::{Cause, Detail, Gap};

use crate::harness::{Code, Fixture, KERNEL, detail, packets};

/// A loop that calls a function, and then ends with a system call.
pub fn looping() -> Code {
    let main = Code::new(0x1000).nop().call(0x1100).jcc(0x1000).syscall().nop().jmp(0x1000);
    main.at(0x1100).nop().nop().ret()
}

#[test]
fn a_return_is_a_taken_bit_or_an_address() {
    let expected = "1000-1006 1100-1103 1006-100c 1000-1006 1100-1103 1006-100c 100c-100e";
    let fixture = Fixture::new(&[&looping()]);
    assert_eq!(fixture.flow("start:1000 TTTN pgd"), expected);
    assert_eq!(fixture.flow("start:1000 tip:1006 T tip:1006 N pgd"), expected);
}

#[test]
fn a_long_packet_holds_many_decisions() {
    let trace = format!("start:1000 {}N pgd", "T".repeat(45));
    let totals = Fixture::new(&[&looping()]).decode(&[&trace]).totals;
    assert_eq!((totals.instructions, totals.calls, totals.errors), (23 * 6 + 1, 23, 0));
}

#[test]
fn a_target_may_be_deferred_behind_later_decisions() {
    let fixture = Fixture::new(&[&Code::new(0x1000).jcc(0x1010).at(0x1010).jmp_rax()]);
    let expected = "1000-1006 1010-1012 1000-1006 1010-1012 1000-1006";
    assert_eq!(fixture.flow("start:1000 T tip:1000 T tip:1000 T"), expected);
    assert_eq!(fixture.flow("start:1000 TTT tip:1000 mtc:1 tip:1000"), expected);
}

#[test]
fn an_interrupt_comes_between_any_two_instructions() {
    let fixture = Fixture::new(&[&looping(), &Code::new(KERNEL).nop().iret()]);
    let traced = format!("start:1000 fup:1101 tip:{KERNEL:x} tip:1101 TN pgd");
    assert_eq!(fixture.flow(&traced), "1000-1006 1100-1101 0-3 1101-1103 1006-100c 100c-100e");
    let untraced = "start:1000 fup:1101 pgd pge:1101 TN pgd";
    assert_eq!(fixture.flow(untraced), "1000-1006 1100-1101 1101-1103 1006-100c 100c-100e");
}

#[test]
fn a_fup_that_belongs_to_another_packet_is_no_interrupt() {
    let fixture = Fixture::new(&[&looping()]);
    for packet in ["raw:029201020304", "raw:02e2", "raw:02b3", "raw:02138120", "mode:5", "tsx:1"] {
        let flow = fixture.flow(&format!("start:1000 {packet} fup:1101 T"));
        assert_eq!(flow, "1000-1006 1100-1101 1101-1103", "{packet}");
    }
}

#[test]
fn a_transaction_marks_its_branches_and_an_abort_jumps() {
    let decoded = Fixture::new(&[&looping()])
        .decode(&["start:1000 tsx:1 fup:1001 tsx:2 fup:1101 tip:100e fup:1000"]);
    let branches =
        decoded.events.branches.iter().map(|(_, it)| (it.to, it.in_transaction, it.is_abort));
    let expected = [
        (0x1000, false, false),
        (0x1100, true, false),
        (0x100e, false, true),
        (0x1000, false, false),
    ];
    assert_eq!(branches.collect::<Vec<_>>(), expected);
}

#[test]
fn any_branch_can_leave_a_filtered_range() {
    let fixture = Fixture::new(&[&looping()]);
    assert_eq!(fixture.flow("start:1000 pgd:1100 pge:1006 pgd:1000"), "1000-1006 1006-100c");
    assert_eq!(fixture.flow("start:1100 pgd:1006"), "1100-1103");
}

#[test]
fn a_call_out_of_a_filtered_range_does_not_upset_later_returns() {
    let code = Code::new(0x1000).call(0x1010).syscall().at(0x1010).call(0x5000).ret();
    for the_return in ["T", "tip:1005"] {
        let flow =
            Fixture::new(&[&code]).flow(&format!("start:1000 pgd:5000 pge:1015 {the_return} pgd"));
        assert_eq!(flow, "1000-1005 1010-1015 1015-1016 1005-1007");
    }
}

#[test]
fn an_interrupt_where_a_recursive_call_will_return_is_no_return() {
    // The function at 1010 calls itself, or branches past that call.
    let code = Code::new(0x1000).call(0x1010).syscall().at(0x1010).jcc(0x101b).call(0x1010).ret();
    let fixture = Fixture::new(&[&code]);
    let calls = "1000-1005 1010-1016 1016-101b 1010-1016";
    let returns = "101b-101c 101b-101c 1005-1007";
    let interrupted = "NT fup:101b pgd pge:101b TT pgd";
    assert_eq!(fixture.flow(&format!("start:1000 {interrupted}")), format!("{calls} {returns}"));
    // Also with a filter about, and with another thread in between.
    let filtered = fixture.flow(&format!("start:1000 pgd:1010 pge:1010 {interrupted}"));
    assert_eq!(filtered, format!("{calls} {returns}"));
    let switched = "start:1000 NT fup:101b pgd pge:1005 fup:1005 pgd pge:101b TT pgd";
    assert_eq!(fixture.flow(switched), format!("{calls} {returns}"));
}

#[test]
fn the_mode_decides_how_bytes_are_read() {
    // One 64-bit instruction, two 32-bit ones, or three 16-bit ones.
    let fixture =
        Fixture::new(&[&Code::new(0x1000).bytes(&[0x40, 0x05, 0, 0, 0x89, 0xc0]).syscall()]);
    for (mode, instructions) in [(1, 2), (2, 3), (0, 4)] {
        let trace = format!("psb psbend mode:{mode} pge:1000 pgd");
        assert_eq!(fixture.decode(&[&trace]).totals.instructions, instructions);
    }
}

#[test]
fn a_sync_point_in_another_mode_is_a_gap() {
    let trace = "start:1006 psb mode:2 fup:1006 psbend T mode:1 tip:100c pgd";
    assert_eq!(Fixture::new(&[&looping()]).flow(trace), "Mismatch 100c-100e");
}

#[test]
fn a_mov_to_cr3_ends_tracing_unless_it_has_a_pip() {
    let fixture = Fixture::new(&[&Code::new(0x1000).bytes(&[0x0f, 0x22, 0xd8]).nop().iret()]);
    assert_eq!(fixture.flow("start:1000 pgd"), "1000-1003");
    assert_eq!(fixture.flow("start:1000 pip:100"), "1000-1003");
    assert_eq!(fixture.flow("start:1000 pip:100 pgd"), "1000-1003 1003-1006");
}

#[test]
fn a_pip_may_come_before_the_decisions_that_lead_to_its_mov() {
    let code = Code::new(0x1000).jcc(0x1000).bytes(&[0x0f, 0x22, 0xd8]).iret();
    assert_eq!(
        Fixture::new(&[&code]).flow("start:1000 pip:100 N pgd"),
        "1000-1006 1006-1009 1009-100b"
    );
}

#[test]
fn a_call_that_only_reads_its_address_is_not_on_the_return_stack() {
    let code =
        Code::new(0x1000).call(0x1010).syscall().at(0x1010).call(0x1015).bytes(&[0x58]).ret();
    assert_eq!(
        Fixture::new(&[&code]).flow("start:1000 T pgd"),
        "1000-1005 1010-1015 1015-1017 1005-1007"
    );
}

#[test]
fn an_instruction_may_straddle_two_mappings() {
    let halves = [&Code::new(0x1000).nop().bytes(&[0x0f]), &Code::new(0x1002).bytes(&[0x05])];
    assert_eq!(Fixture::new(&halves).flow("start:1000 pgd"), "1000-1001 1001-1003");
}

#[test]
fn each_kind_of_gap_is_named_and_the_flow_recovers() {
    let fixture = Fixture::new(&[&looping(), &Code::new(0x2000).jmp(0x2000)]);
    for (trouble, gap) in [
        ("ovf fup:100c", "Overflow"),
        ("tip:100c", "1006-100c Mismatch"),
        ("fup:1100 tip:100c", "1006-100c Mismatch"),
        ("raw:05 T psb fup:100c psbend", "BadPacket"),
        ("pge:100c", "Lost"),
    ] {
        assert_eq!(fixture.flow(&format!("start:1006 {trouble} pgd")), format!("{gap} 100c-100e"));
    }
    assert_eq!(fixture.flow("start:1100 T T tip:100c pgd"), "1100-1103 UnknownReturn 100c-100e");
    let endless =
        fixture.decode_with(&[packets("start:2000 T tip:100c pgd")], &detail(Detail::Profile));
    assert_eq!(endless.events.flow, ["Loop"]);
}

#[test]
fn missing_code_is_one_gap_that_is_charged_with_its_trace() {
    let decoded = Fixture::new(&[&Code::new(0x1000).jmp_rax().syscall()])
        .decode(&["start:1000 tip:5000 T T tip:5008 T tip:1002 pgd"]);
    assert_eq!(decoded.events.flow.join(" "), "1000-1002 NoCode 1002-1004");
    assert_eq!(decoded.totals.losses, [(Cause { gap: Gap::NoCode, image: None }, (1, 11))].into());
}

#[test]
fn the_flow_may_be_lost_just_as_time_passes() {
    let mut fixture = Fixture::new(&[&Code::new(0x1000).call(0x5000).syscall()]);
    fixture.config.tsc_per_crystal = Some((1, 1));
    assert_eq!(
        fixture.flow("psb tsc:1 tma:0 psbend pge:1000 mtc:5 tip:1005 pgd"),
        "1000-1005 NoCode 1005-1007"
    );
}

#[test]
fn a_missing_kernel_costs_no_user_code() {
    let trace = format!("start:1000 fup:1101 tip:{KERNEL:x} TNT tip:1101 TN pgd");
    assert_eq!(
        Fixture::new(&[&looping()]).flow(&trace),
        "1000-1006 1100-1101 NoCode 1101-1103 1006-100c 100c-100e"
    );
}

#[test]
fn a_virtual_machine_is_not_decoded_with_its_host_s_code() {
    let mut fixture = Fixture::new(&[&looping(), &Code::new(0x2000).bytes(&[0x0f, 0x01, 0xc3])]);
    fixture.config.skips_guests = true;
    let decoded =
        fixture.decode(&["start:2000 pip:1 tip:1000 TT tip:1006 fup:1006 pip:0 tip:100c pgd"]);
    assert_eq!(
        (decoded.events.flow.join(" "), decoded.totals.errors),
        ("2000-2003 Guest 100c-100e".into(), 0)
    );
}

fn flow_of_buffers(texts: [&str; 2], then: Boundary) -> String {
    let (fixture, [first, second]) = (Fixture::new(&[&looping()]), texts.map(packets));
    let [split, len] = [first.len(), second.len()].map(|len| len as u64);
    let buffers = vec![
        Buffer { len: split, then, ..Buffer::default() },
        Buffer { position: split, len, ..Buffer::default() },
    ];
    let stream = fixture.stream(0, &[first, second].concat(), buffers);
    fixture.decode_streams(vec![stream], &detail(Detail::Blocks)).events.flow.join(" ")
}

#[test]
fn after_lost_data_decoding_waits_for_a_sync_point() {
    let flow = flow_of_buffers(["start:1006 N", "T psb fup:100c psbend pgd"], Boundary::Lost);
    assert_eq!(flow, "1006-100c Lost 100c-100e");
}

#[test]
fn what_two_snapshots_share_is_decoded_once() {
    let first = "psb tsc:1 fup:1006 psbend T psb tsc:2 fup:1000 psbend TN raw:0000";
    let overlapping =
        flow_of_buffers([first, "T psb tsc:2 fup:1000 psbend TN pgd"], Boundary::Snapshot);
    assert_eq!(overlapping, "1006-100c 1000-1006 1100-1103 1006-100c 100c-100e");
    let apart = flow_of_buffers([first, "T psb tsc:9 fup:100c psbend pgd"], Boundary::Snapshot);
    assert_eq!(apart, "1006-100c 1000-1006 1100-1103 1006-100c Unrecorded 100c-100e");
}

#[test]
fn a_quick_decode_needs_no_code() {
    let trace = packets("psb tsc:1 fup:10 psbend TNT tip:20 fup:30 tsc:2 tip:40 pgd pge:50");
    let samples = Fixture::default().decode_with(&[trace], &detail(Detail::Quick)).events.samples;
    assert_eq!(samples, [(1, 0x10), (1, 0x20), (2, 0x30), (2, 0x40), (2, 0x50)]);
}
