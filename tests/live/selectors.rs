//! A selector that matches nothing gets another answer than a healthy service.

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::named;

use crate::scene::{alone, output, start};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_mistyped_selector_is_named_with_the_near_names() -> Result<()> {
    let (_alone, parent) = (alone(), Cgroup::scratch()?);
    let home = parent.child("checkout")?;
    // It is asleep before the agent starts, so only /proc and the cgroup tree know of it.
    let mut healthy = named("checkout-api").within(&home).spawn(|| ())?;
    healthy.finish()?;
    let agent = start(&[])?;
    let (pid, mistyped) = (healthy.pid().to_string(), format!("{}/chekout", parent.path));
    let selectors = [
        ("--comm", "checkout-api", "chekcout-api", "did you mean checkout-api?".into()),
        ("--cgroup", &home.path, &mistyped, format!("did you mean {}?", home.path)),
        ("--pid", &pid, "4194305", "no such process".into()),
    ];
    let commands: [(_, &[_]); 5] = [
        ("incidents", &[]),
        ("explain", &[]),
        ("tail", &["--duration", "10ms"]),
        ("timehist", &["--last", "1s"]),
        ("latency", &["--last", "1s"]),
    ];
    for (flag, right, wrong, hint) in selectors {
        for (command, flags) in commands {
            let said = |value| output(agent.command(command).args(flags).args([flag, value]));
            let (of_right, of_wrong) = (said(right)?.1, said(wrong)?.1);
            assert!(!of_right.contains("nothing matched"), "{command}: {of_right}");
            let is_told = of_wrong.contains(&format!("nothing matched {flag} {wrong}"));
            assert!(is_told && of_wrong.contains(&hint), "{command}: {of_wrong}");
            assert!(!of_wrong.contains("no incidents"), "{of_wrong}");
        }
    }
    let (_, said) = output(agent.command("incidents").args(["--comm", "checkout-api"]))?;
    assert!(said.contains("no incidents") && said.contains("running since"), "{said}");
    Ok(())
}
