//! `doctor --self-test`. Only x86-64 has the stepper, which gives runlag's own code a trace.

#![cfg(target_arch = "x86_64")]

use super::*;
use crate::scene::start;

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_the_self_test_passes_with_trace_and_fails_without() -> Result<()> {
    let _pmu = Pmu::load(NATIVE)?;
    let agent = start(&[])?;
    let doctor = || {
        let mut doctor = agent.command("doctor");
        doctor.args(["--self-test", "--report", "perf.data"]).current_dir(&agent.folder);
        doctor
    };
    let silent = doctor().output()?;
    let text = String::from_utf8(silent.stdout)?;
    assert!(!silent.status.success() && text.contains("gave no trace"), "{text}");
    assert_eq!(text.matches("fail  test_").count(), 3, "{text}");
    assert!(shell(&agent.folder, "strings perf.data")?.contains("fail  self_test"));

    let libraries = stdout(Command::new(RUNLAG).arg("-V").env("LD_TRACE_LOADED_OBJECTS", "1"))?;
    if !libraries.contains("libc.so") {
        runlag_testkit::skip::report(
            "the half with trace: a static binary cannot preload the stepper",
        );
        return Ok(());
    }
    // It keeps starting programs, which the sideband records.
    let mut bystander = Command::new("sh");
    bystander.args(["-c", "ln -sf /bin/busybox /tmp/sleep; while true; do /tmp/sleep 0.2; done"]);
    let _bystander = Running(bystander.spawn()?);
    let output = doctor().env("LD_PRELOAD", "/opt/bin/stepper.so").output()?;
    let text = String::from_utf8(output.stdout)?;
    println!("{text}");
    for expected in [
        "ok    trace_access",
        "ok    self_test      10 of 10 outer and 70 of 70 inner",
        "ok    test_container 10 of 10 outer and 70 of 70 inner",
        "ok    test_filter",
        "ok    test_full_ring",
    ] {
        assert!(output.status.success() && text.contains(expected), "{expected}");
    }
    let report = shell(&agent.folder, "strings perf.data")?;
    assert!(report.contains("ok    test_filter") && !report.contains("busybox"), "{report}");
    assert!(shell(&agent.folder, "runlag decode --functions")?.contains("known_outer"));
    Ok(())
}
