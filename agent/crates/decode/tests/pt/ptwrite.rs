//! The values of PTWRITE instructions.

use runlag_decode::Detail;

use crate::harness::{Code, Events, Fixture, detail, packets};

const PTWRITE: [u8; 4] = [0xf3, 0x0f, 0xae, 0xe0];

/// PTWRITE is at 1001, 1100 and 1104, and the function at 1100 is called in a loop.
fn fixture() -> Fixture {
    let main = Code::new(0x1000).nop().bytes(&PTWRITE).call(0x1100).jcc(0x1005).syscall();
    Fixture::new(&[&main.at(0x1100).bytes(&PTWRITE).bytes(&PTWRITE).ret()])
}

/// Each value as `PAYLOAD@ADDRESS`.
fn values(events: &Events) -> String {
    let values = events.ptwrites.iter().map(|(_, it)| match it.address {
        Some(address) => format!("{:x}@{address:x}", it.payload),
        None => format!("{:x}", it.payload),
    });
    Vec::from_iter(values).join(" ")
}

#[test]
fn each_value_has_its_instruction_with_or_without_a_fup() {
    for trace in [
        "start:1000 ptw:a ptw:b ptw:c TT ptw:d ptw:e TN pgd",
        "start:1000 ptw_ip:a fup:1001 ptw_ip:b fup:1100 ptw:c TT ptw:d ptw_ip:e fup:1104 TN pgd",
    ] {
        let decoded = fixture().decode(&[trace]);
        assert_eq!(values(&decoded.events), "a@1001 b@1100 c@1104 d@1100 e@1104");
        assert_eq!((decoded.totals.instructions, decoded.totals.errors), (13, 0));
    }
}

#[test]
fn a_value_has_the_time_of_its_packet() {
    let events = fixture().decode(&["start:1000 tsc:10 ptw:a tsc:20 ptw:b"]).events;
    assert_eq!(Vec::from_iter(events.ptwrites.iter().map(|(time, _)| *time)), [0x10, 0x20]);
}

#[test]
fn a_value_outlives_its_code_and_its_fup() {
    for (trace, expected) in [
        ("start:5000 ptw:a ptw_ip:b fup:5004", "a b@5004"),
        ("start:100a ptw:a", "a"),
        ("start:5000 ptw_ip:a ovf fup:1100 ptw:b", "a b@1100"),
    ] {
        assert_eq!(values(&fixture().decode(&[trace]).events), expected);
    }
}

#[test]
fn without_branch_tracing_no_code_is_shown() {
    let events = fixture().decode(&["psb psbend ptw_ip:a fup:1001 ovf ptw_ip:b fup:1100"]).events;
    assert_eq!((values(&events), events.flow), ("a@1001 b@1100".into(), vec!["Overflow".into()]));
}

#[test]
fn a_quick_decode_has_the_addresses_that_fups_give() {
    let trace = packets("start:1000 ptw:a ptw_ip:b fup:1100");
    let events = Fixture::default().decode_with(&[trace], &detail(Detail::Quick)).events;
    assert_eq!(values(&events), "a b@1100");
}
