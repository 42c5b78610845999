//! The default `max-series` has room for a full Kubernetes node.

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::named;

use crate::scene::{alone, ms, start};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_110_pods_and_20_units_all_have_their_buckets() -> Result<()> {
    let (_alone, top) = (alone(), Cgroup::scratch()?);
    // This host's own cgroups would come on top of the node's.
    let agent = start(&["--cgroup-include", &format!("{}/*", top.path)])?;
    let kubepods = top.child("kubepods")?;
    let pods =
        (0..110).map(|pod| kubepods.child(format!("pod{pod:08x}-0000-4000-8000-000000000000")));
    let units = (0..20).map(|unit| top.child(format!("unit{unit}.service")));
    let cgroups = pods.chain(units).collect::<Result<Vec<_>>>()?;
    let visit = || {
        for cgroup in &cgroups {
            cgroup.enter().unwrap();
            std::thread::sleep(ms(1));
        }
    };
    named("visitor").spawn(visit)?.finish()?;

    let metrics = agent.scrape()?;
    for Cgroup { path, .. } in &cgroups {
        let count = |name: &str| {
            let start = format!(r#"runlag_cgroup_{name}{{cgroup="{path}""#);
            metrics.0.keys().filter(|series| series.starts_with(&start)).count()
        };
        let counts = ["sched_delay_seconds_bucket", "delay_cause_seconds_total", "info"].map(count);
        assert_eq!(counts, [8, 7, 1], "{path}");
    }
    println!("{} series", metrics.0.len());
    assert!(metrics.0.len() <= 3500 && metrics.value("runlag_cgroups_in_other") == 0.0);
    Ok(())
}
