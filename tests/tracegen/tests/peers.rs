//! The reference decoders find the ground truth in what the generator writes.

use std::path::Path;

use anyhow::Result;
use runlag_tracegen::harness::check_each;
use runlag_tracegen::peers;
use runlag_tracegen::recording::Recording;
use runlag_tracegen::scenarios::{Scenario, Tracer};
use runlag_tracegen::timeline::kernel;

fn small_but(left_out: &[&str]) -> Vec<Scenario> {
    let mut scenarios = Scenario::small();
    scenarios.retain(|scenario| !left_out.contains(&&*scenario.name));
    scenarios
}

fn library_finds_the_truth(
    scenario: &Scenario,
    recording: &Recording,
    folder: &Path,
) -> Result<()> {
    let library = match scenario.tracer {
        Tracer::Pt(_) => peers::libipt(folder, "list")?,
        Tracer::CoreSight(_) => peers::opencsd(folder, "list")?,
    };
    recording.truth().check(&peers::parse_ranges(&peers::stdout(library)?)?)
}

fn perf_finds_the_truth(scenario: &Scenario, recording: &Recording, folder: &Path) -> Result<()> {
    let mut output = peers::perf_instructions(folder, recording.event.scope)?;
    // After an overflow perf changes thread by the records' times, no longer at `__switch_to`.
    if scenario.loses_trace() {
        let in_kernel = output.values_mut().flatten().filter(|it| it.start >= kernel::BASE);
        in_kernel.for_each(|instruction| instruction.tid = None);
    }
    recording.truth().check(&output)
}

#[test]
#[ignore = "needs QEMU, libipt and OpenCSD: cargo xtask test"]
fn libipt_and_opencsd_find_the_truth() -> Result<()> {
    // Their harnesses read no sideband, and so know of one piece of code at each address.
    let changing_code = ["pt-fork-exec", "pt-kernel-pokes", "ete-fork-exec"];
    check_each(small_but(&changing_code), library_finds_the_truth)
}

#[test]
#[ignore = "needs QEMU and perf: cargo xtask test"]
fn slow_perf_finds_the_truth() -> Result<()> {
    // perf decodes CoreSight with the mappings that a process has at its end. It also withholds
    // a PTM's identity registers from OpenCSD, which then cannot read its timestamps.
    let left_out = [
        "ete-fork-exec",
        "etm3-and-ptm",
        "ptm-threads",
        "ptm-a32-return-stack",
        "ptm-frantic",
        "ptm-broadcast-overflow",
    ];
    check_each(small_but(&left_out), perf_finds_the_truth)
}

#[test]
#[ignore = "needs QEMU, libipt, OpenCSD and real programs: cargo xtask test"]
fn slow_libipt_and_opencsd_find_the_truth_of_real_programs() -> Result<()> {
    let starts = Scenario::large().into_iter().map(|scenario| scenario.cut_to(100_000));
    check_each(starts, library_finds_the_truth)
}
