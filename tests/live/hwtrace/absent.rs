//! Hosts with no trace hardware, such as a guest without the replay PMU.

use std::process::Command;

use anyhow::Result;

use crate::scene::{RUNLAG, alone, start, stdout};

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn guest_only_sample_carries_on_and_the_others_say_what_is_missing() -> Result<()> {
    let (_alone, agent) = (alone(), start(&["--hw-trace", "sample"])?);
    let metrics = agent.scrape()?;
    assert_eq!(metrics.value(r#"runlag_hwtrace_info{source="none",mode="off"}"#), 1.0);
    assert_eq!(metrics.value("runlag_hwtrace_traced_ratio"), 0.0);
    assert_eq!(agent.log()?.matches("no trace hardware").count(), 1);

    let in_mode = |mode| {
        let mut other = Command::new(RUNLAG);
        other.args([
            "agent",
            "--listen",
            "127.0.0.1:0",
            "--socket",
            "other",
            "--state-dir",
            "other.d",
        ]);
        other.args(["--hw-trace", mode]).current_dir(&agent.folder).output()
    };
    let record = agent.command("record").arg("--hw-trace").current_dir(&agent.folder).output()?;
    for failure in [
        in_mode("stream")?,
        in_mode("snapshot")?,
        agent.command("tail").arg("--calls").output()?,
        record,
    ] {
        let message = String::from_utf8(failure.stderr)?;
        assert!(
            failure.status.code() == Some(1) && message.contains("no intel_pt or cs_etm"),
            "{message}"
        );
    }
    assert!(
        stdout(&mut agent.command("doctor"))?.contains("warn  hw_trace       no trace hardware")
    );
    Ok(())
}
