//! What some CPUs send that the manual does not allow.

use runlag_decode::pt::Filter;

use crate::flow::looping;
use crate::harness::{Code, Fixture};

fn flow(trace: &str) -> String {
    Fixture::new(&[&looping()]).flow(trace)
}

#[test]
fn bdm64_a_wrong_target_before_an_abort_is_dropped() {
    assert_eq!(flow("start:1100 tip:5555 tsx:2 fup:1006 tip:100c pgd"), "1100-1103 100c-100e");
}

#[test]
fn bdm64_does_not_excuse_missing_code_where_no_branch_was_traced() {
    let fixture = Fixture::new(&[&Code::new(0x1000).jmp(0x5000).syscall()]);
    assert_eq!(
        fixture.flow("start:1000 tsx:2 fup:5008 tip:1005 pgd"),
        "1000-1005 NoCode 1005-1007"
    );
}

#[test]
fn bdm70_a_sync_point_has_an_address_while_tracing_is_off() {
    assert_eq!(flow("psb mode:1 fup:1000 psbend pge:100c pgd"), "100c-100e");
}

#[test]
fn skd007_an_overflow_cuts_a_cycle_count_short() {
    assert_eq!(flow("start:1000 raw:07 ovf fup:100c pgd"), "Overflow 100c-100e");
}

#[test]
fn skd010_an_overflow_has_no_address_after_it() {
    assert_eq!(flow("start:1000 ovf TT tip:100c pgd"), "Overflow 100c-100e");
}

#[test]
fn skd022_a_vm_entry_that_ends_tracing_has_a_fup() {
    let fixture = Fixture::new(&[&Code::new(0x1000).nop().bytes(&[0x0f, 0x01, 0xc2])]);
    assert_eq!(fixture.flow("start:1000 fup:1001 pgd"), "1000-1001 1001-1004");
}

#[test]
fn skl014_a_direct_branch_out_of_the_filter_has_no_target() {
    let mut fixture = Fixture::default();
    let image = Some(looping().map(&mut fixture.sideband, None, 0));
    assert_eq!(fixture.flow("start:1000 pgd"), "1000-1006 1100-1103");
    fixture.config.filters = vec![Filter { image, range: 0..0x100, stops: false }];
    assert_eq!(fixture.flow("start:1000 pgd"), "1000-1006");
}

#[test]
fn skl168_cycles_that_are_dropped_before_a_sync_point_do_no_harm() {
    let mut fixture = Fixture::new(&[&looping()]);
    fixture.config.nominal_ratio = Some(1);
    let trace = "psb tsc:100 cbr:1 psbend pge:1006 cyc:8 psb tsc:200 cbr:1 fup:1006 psbend cyc:8 T";
    assert_eq!(fixture.decode(&[trace]).events.branches.last().unwrap().0.time, 0x208);
}

#[test]
fn apl11_tracing_ends_straight_after_an_overflow() {
    assert_eq!(flow("start:1000 ovf pgd pge:100c pgd"), "Overflow 100c-100e");
}

#[test]
fn apl12_an_overflow_has_an_address_while_tracing_is_off() {
    assert_eq!(flow("start:1000 ovf fup:5555 pge:100c pgd"), "Overflow 100c-100e");
}

#[test]
fn goldmont_gives_the_address_behind_a_software_interrupt() {
    let fixture = Fixture::new(&[&Code::new(0x1000).nop().bytes(&[0xcd, 0x80]).syscall()]);
    assert_eq!(fixture.flow("start:1000 fup:1003 pgd pge:1003 pgd"), "1000-1003 1003-1005");
}
