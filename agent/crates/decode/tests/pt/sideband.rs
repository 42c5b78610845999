//! Threads, address spaces and patched code.

use runlag_decode::Thread;

use crate::flow::looping;
use crate::harness::{Code, Fixture, KERNEL};

const fn task(id: u32) -> Thread {
    Thread { pid: id, tid: id }
}

#[test]
fn each_process_runs_the_code_that_it_had_at_the_time() {
    let mut fixture = Fixture::default();
    let [short, long, longest] =
        [0, 1, 2].map(|nops| Code::new(0x1000).at(0x1000 + nops).syscall().at(0x1010).nop());
    short.map(&mut fixture.sideband, Some(1), 0);
    fixture.sideband.switch_in(Some(0), 1, task(1));
    fixture.sideband.fork(task(1), task(2), 0x10);
    long.map(&mut fixture.sideband, Some(1), 0x20);
    fixture.sideband.switch_in(Some(0), 0x30, task(2));
    fixture.sideband.exec(2, 0x40);
    longest.map(&mut fixture.sideband, Some(2), 0x41);
    let visits =
        [0x18, 0x28, 0x38, 0x48].map(|time| format!("tsc:{time:x} pge:1000 pgd")).join(" ");
    assert_eq!(
        fixture.flow(&format!("psb psbend {visits}")),
        "1000-1002 1000-1003 1000-1002 1000-1004"
    );
}

#[test]
fn a_stack_follows_its_thread_to_another_cpu() {
    let mut fixture = Fixture::new(&[&looping().function(0x1000, "main").function(0x1100, "leaf")]);
    fixture.sideband.switch_in(Some(1), 0x10, task(1));
    fixture.sideband.switch_out(Some(1), 0x21, task(1), None);
    fixture.sideband.switch_in(Some(0), 0x4f, task(1));
    let decoded = fixture.decode(&[
        "psb tsc:50 psbend pge:1101 tsc:60 tip:1006 N pgd",
        "psb tsc:10 psbend pge:1000 tsc:20 fup:1101 pgd",
    ]);
    let leaf = decoded.functions["leaf"];
    assert_eq!(decoded.events.tree.concat(), "main(leaf()+)");
    assert_eq!((leaf.max, leaf.off_cpu, leaf.own), (Some(0x50), 0x2e, 0x22));
}

#[test]
fn a_thread_s_trace_may_start_before_the_record_of_its_arrival() {
    let mut fixture = Fixture::new(&[&looping()]);
    fixture.sideband.switch_out(Some(0), 0x10, task(1), None);
    fixture.sideband.switch_in(Some(0), 0x21, task(2));
    let branches = fixture.decode(&["psb tsc:20 psbend pge:100c pgd"]).events.branches;
    assert_eq!(branches[0].0.thread, Some(task(2)));
}

#[test]
fn the_thread_changes_at_the_branch_to_switch_to() {
    let kernel = Code::new(KERNEL).jcc(KERNEL).jmp(KERNEL + 0x10).at(KERNEL + 0x10).jmp(KERNEL);
    // The trace's clock may have passed the record's time before the branch, or not yet after it.
    for before in [0x18, 0x28] {
        let mut fixture = Fixture::new(&[&kernel]);
        fixture.sideband.set_switch_address(KERNEL + 0x10);
        fixture.sideband.switch_out(Some(0), 0x20, task(1), Some(task(2)));
        fixture.sideband.switch_in(Some(0), 0x30, task(2));
        let trace = format!("psb tsc:10 psbend pge:{KERNEL:x} tsc:{before:x} TNT tsc:38 T");
        let branches = fixture.decode(&[&trace]).events.branches;
        let tids: Vec<_> =
            branches.iter().map(|(context, _)| context.thread.unwrap().tid).collect();
        assert_eq!(tids, [1, 1, 1, 2, 2, 2]);
    }
}

#[test]
fn a_flow_that_begins_in_the_middle_of_a_switch_does_not_count_it_twice() {
    let kernel = Code::new(KERNEL).jcc(KERNEL).jmp(KERNEL + 0x10).at(KERNEL + 0x10).jmp(KERNEL);
    let mut fixture = Fixture::new(&[&kernel]);
    fixture.sideband.set_switch_address(KERNEL + 0x10);
    for (time, from, to) in [(0x20, 1, 2), (0x50, 2, 3)] {
        fixture.sideband.switch_out(Some(0), time, task(from), Some(task(to)));
        fixture.sideband.switch_in(Some(0), time + 0x10, task(to));
    }
    let trace = format!("psb tsc:28 psbend pge:{KERNEL:x} NT tsc:40 T tsc:58 NT");
    let branches = fixture.decode(&[&trace]).events.branches;
    let tids: Vec<_> = branches.iter().map(|(context, _)| context.thread.unwrap().tid).collect();
    assert_eq!(tids, [2, 2, 2, 2, 2, 2, 3, 3]);
}

#[test]
fn a_text_poke_holds_from_its_time_whichever_bytes_the_image_has() {
    let (old, new) = ([0x90, 0x90], [0x0f, 0x05]);
    for copied in [old, new] {
        let mut fixture = Fixture::new(&[&Code::new(KERNEL).bytes(&copied).syscall()]);
        fixture.sideband.text_poke(0x20, KERNEL, &old, &new);
        assert_eq!(
            fixture
                .flow(&format!("psb tsc:10 psbend pge:{KERNEL:x} pgd tsc:30 pge:{KERNEL:x} pgd")),
            "0-4 0-2"
        );
    }
}
