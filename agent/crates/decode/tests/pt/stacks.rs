//! Call stacks. `f()` is a whole call, `?f(` an entry that was not seen, `+)` a call that is not
//! whole, and `!` a gap.

use crate::harness::{Code, Fixture, KERNEL};

/// `main` calls `a`, then `b`, and then exits.
fn program(a: impl FnOnce(Code) -> Code) -> Fixture {
    let main = Code::new(0x1000).function(0x1000, "main").call(0x1100).call(0x1200).syscall();
    let others = main.function(0x1200, "b").nop().ret().function(0x1300, "c").nop().ret();
    let kernel = Code::new(KERNEL).function(KERNEL, "irq").nop().iret();
    Fixture::new(&[&a(others.function(0x1100, "a")), &kernel])
}

#[test]
fn a_tail_call_nests_and_returns_with_its_caller() {
    assert_eq!(program(|a| a.jmp(0x1300)).tree("start:1000 TT pgd"), "main(a(c())b()+)");
    assert_eq!(program(|a| a.jmp_rax()).tree("start:1000 tip:1300 TT pgd"), "main(a(c())b()+)");
}

#[test]
fn tail_calls_in_a_circle_do_not_pile_up() {
    let fixture = program(|a| a.jmp(0x1400).function(0x1400, "d").jcc(0x1100).ret());
    assert_eq!(fixture.tree("start:1000 TTNTT pgd"), "main(a(d()a(d())a(d()))b()+)");
}

#[test]
fn sharing_another_function_s_code_is_no_call() {
    assert_eq!(program(|a| a.jmp(0x1301)).tree("start:1000 TT pgd"), "main(a()b()+)");
}

#[test]
fn a_stub_gives_way_to_its_target() {
    let stub = |code: Code| code.function(0x1400, "c@plt").jmp_rax();
    for (fixture, returns) in
        [(program(|a| stub(a.call(0x1400).ret())), "TTT"), (program(|a| stub(a.jmp(0x1400))), "TT")]
    {
        assert_eq!(fixture.tree(&format!("start:1000 tip:1300 {returns} pgd")), "main(a(c())b()+)");
    }
}

#[test]
fn a_retpoline_is_an_indirect_branch() {
    let trap = [0xf3, 0x90, 0x0f, 0xae, 0xe8, 0xeb, 0xf9];
    let fixture = program(|a| a.call(0x110c).bytes(&trap).bytes(&[0x48, 0x89, 0x04, 0x24]).ret());
    assert_eq!(fixture.tree("start:1000 tip:1300 TT pgd"), "main(a(c())b()+)");
    let interrupted = "start:1000 fup:1110 pgd pge:1110 tip:1300 TT pgd";
    assert_eq!(fixture.tree(interrupted), "main(a(c())b()+)");
}

#[test]
fn a_longjmp_ends_the_calls_that_it_leaves() {
    let fixture = program(|a| a.call(0x1400).function(0x1400, "longjmp").jmp_rax());
    assert_eq!(fixture.tree("start:1000 tip:1005 T pgd"), "main(a(longjmp())b()+)");
}

#[test]
fn an_interrupt_is_a_call() {
    let trace = format!("start:1000 fup:1101 tip:{KERNEL:x} tip:1101 TT pgd");
    assert_eq!(program(|a| a.nop().ret()).tree(&trace), "main(a(irq())b()+)");
}

#[test]
fn a_signal_handler_runs_inside_what_it_interrupts() {
    let fixture = program(|a| a.nop().ret().function(0x1400, "restorer").syscall());
    let trace = "start:1000 fup:1101 pgd pge:1300 tip:1400 pgd pge:1101 tip:1005 T pgd";
    assert_eq!(fixture.tree(trace), "main(a(c()?restorer(+))b()+)");
}

#[test]
fn a_start_in_a_signal_handler_leaves_no_frame_behind() {
    let fixture = program(|a| a.nop().ret().function(0x1400, "restorer").syscall());
    let trace = "start:1301 tip:1400 pgd pge:1101 tip:1005 T pgd";
    assert_eq!(fixture.tree(trace), "?c(+)?restorer(+)?a(+)?main(b()+)");
}

#[test]
fn a_start_in_mid_stack_finds_the_callers_as_it_returns() {
    assert_eq!(program(|a| a.nop().ret()).tree("start:1101 tip:1005 T pgd"), "?a(+)?main(b()+)");
}

#[test]
fn a_gap_cuts_the_open_calls_and_no_later_ones() {
    let fixture = program(|a| a.jcc(0x1106).call(0x1300).ret());
    assert_eq!(
        fixture.tree("start:1000 T ovf fup:1301 tip:110b tip:1005 T pgd"),
        "main(a(!?c(+)+)b()+)"
    );
    assert_eq!(fixture.tree("start:1000 T ovf fup:1005 T pgd"), "main(a(!+)b()+)");
}

#[test]
fn code_with_no_symbols_is_named_by_where_calls_enter_it() {
    assert_eq!(Fixture::new(&[&crate::flow::looping()]).tree("start:1000 TTTN pgd"), "100()100()");
    let indirect = Code::new(0x1000).call_rax().jmp(0x1000).at(0x1100).ret();
    assert_eq!(Fixture::new(&[&indirect]).tree("start:1000 tip:1100 T tip:1100 T"), "100()100()");
}

#[test]
fn a_recursion_may_be_deeper_than_every_limit() {
    let fixture = program(|a| a.jcc(0x110b).call(0x1100).ret());
    let trace = format!(
        "start:1000 {} T {} tip:1005 T pgd",
        "NNNNN ".repeat(14_000),
        "tip:110b ".repeat(70_000)
    );
    let functions = fixture.decode(&[&trace]).functions;
    assert_eq!((functions["a"].count, functions["b"].count), (70_001, 1));
}
