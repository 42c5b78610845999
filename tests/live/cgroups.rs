//! Which cgroup gets charged, under whichever layout is mounted.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, nap_on, spin};

use crate::scene::{alone, assert_near, glance, ms, usual};

const DELAY: &str = "runlag_cgroup_sched_delay_seconds_sum";
const RUN: &str = "runlag_cgroup_run_seconds_total";

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_delay_is_charged_to_the_victim_and_the_time_to_the_hog() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let (victims, hogs) = (Cgroup::scratch()?, Cgroup::scratch()?);
    let mut victim = named("victim").on(1).within(&victims).spawn(|| spin(ms(900)))?;
    // Real-time tasks may be barred from a new cgroup, so weight does the crowding out.
    let mut hog = named("hog").on(1).within(&hogs).spawn(|| {
        rustix::process::setpriority_process(None, -20).unwrap();
        let _ = std::fs::write(hogs.folder.join("cpu.shares"), "100000");
        spin(ms(1000));
    })?;
    victim.finish()?;
    hog.finish()?;
    let metrics = agent.scrape()?;
    let of = |name, cgroup: &Cgroup| metrics.of_cgroup(name, &cgroup.path).unwrap();
    // What a task did before it entered its cgroup is in the kernel's totals only.
    assert_near("delay", of(DELAY, &victims), victim.kernel_delay()? as f64 / 1e9, 0.2);
    assert_near("run", of(RUN, &hogs), hog.kernel_run()? as f64 / 1e9, 0.2);
    assert!(of(DELAY, &victims) > 2.0 * of(DELAY, &hogs));
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn names_of_any_bytes_stay_distinct_and_a_service_takes_in_its_children() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let parent = Cgroup::scratch()?;
    let names: [(&[u8], &str); 4] = [
        (b"\xff", r"\xff"),
        (br"\xff", r"\x5cxff"),
        ("\"日本\"\x1b[2J".as_bytes(), r#""日本"\x1b[2J"#),
        (b"web.service", "web.service"),
    ];
    let children = names.map(|(name, _)| parent.child(OsStr::from_bytes(name)).unwrap());
    let inner = children[3].child("worker")?;
    let homes = [&children[0], &children[1], &children[2], &inner];
    let _tasks = homes.map(|home| named("napper").within(home).spawn(nap_on).unwrap());

    let rows = glance(&agent, &["--cgroup", &parent.path])?.all;
    let metrics = agent.scrape()?;
    for (_, shown) in names {
        let label = format!("{}/{shown}", parent.path);
        assert!(metrics.of_cgroup(RUN, &label).is_some_and(|run| run > 0.0), "{label}");
        assert!(rows.iter().any(|row| row.cgroup.as_ref().unwrap().starts_with(&label)), "{label}");
    }
    assert!(rows.iter().all(|row| row.is_named("napper")));
    assert!(rows.iter().any(|row| row.cgroup.as_ref() == Some(&inner.path)));
    assert_eq!(metrics.of_cgroup(RUN, &inner.path), None);
    let service = &children[3].path;
    let info = format!("runlag_cgroup_info{{cgroup=\"{service}\",unit=\"web.service\"");
    assert!(metrics.0.keys().any(|series| series.starts_with(&info)));
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn series_follow_a_rename_and_end_with_their_cgroup() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let mut home = Cgroup::scratch()?;
    let task = named("napper").within(&home).spawn(nap_on)?;
    agent.scrape_until("the series", |metrics| metrics.of_cgroup(RUN, &home.path).is_some())?;
    // Only cgroup v1 can rename.
    if home.is_v1() {
        let renamed = home.folder.with_extension("new");
        std::fs::rename(std::mem::replace(&mut home.folder, renamed), &home.folder)?;
        home.path += ".new";
        assert!(agent.scrape()?.of_cgroup(RUN, &home.path).is_some());
    }
    let path = home.path.clone();
    drop((task, home));
    agent.scrape_until("the series to go", |metrics| metrics.of_cgroup(RUN, &path).is_none())?;
    Ok(())
}
