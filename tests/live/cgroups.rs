//! Which cgroup gets charged, under whichever layout is mounted.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use runlag_testkit::agent::eventually;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::steal;
use runlag_testkit::workload::{Process, named, nap_on, spin};

use crate::scene::{alone, glance, ms, usual};

const DELAY: &str = "runlag_cgroup_sched_delay_seconds_sum";
const RUN: &str = "runlag_cgroup_run_seconds_total";

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_delay_is_charged_to_the_victim_and_the_time_to_the_hog() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let (victims, hogs) = (Cgroup::scratch()?, Cgroup::scratch()?);
    let (gate, mut opener) = std::io::pipe()?;
    let wait_at_gate = || (&gate).read_exact(&mut [0]).unwrap();
    let mut victim = named("victim").on(1).within(&victims).spawn(|| {
        wait_at_gate();
        spin(ms(900));
    })?;
    // Real-time tasks may be barred from a new cgroup, so weight does the crowding out.
    let mut hog = named("hog").on(1).within(&hogs).spawn(|| {
        let _ = std::fs::write(hogs.folder.join("cpu.shares"), "10000");
        rustix::process::setpriority_process(None, -10).unwrap();
        wait_at_gate();
        spin(ms(1000));
    })?;
    // Both readings are taken while the two sleep, so that nothing is half counted.
    for task in [&victim, &hog] {
        eventually("the gate", || Ok(task.status("State")?.starts_with('S').then_some(())))?;
    }
    let read = |victim: &Process, hog: &Process| {
        let metrics = agent.scrape()?;
        let of = |name, cgroup: &Cgroup| metrics.of_cgroup(name, &cgroup.path).unwrap_or(0.0);
        anyhow::Ok([
            of(DELAY, &victims),
            victim.kernel_delay()? as f64 / 1e9,
            of(RUN, &hogs),
            hog.kernel_run()? as f64 / 1e9,
            of(DELAY, &hogs),
            hog.kernel_delay()? as f64 / 1e9,
            steal::total()?.as_secs_f64(),
        ])
    };
    let before = read(&victim, &hog)?;
    opener.write_all(&[0; 2])?;
    victim.finish()?;
    hog.finish()?;
    let after = read(&victim, &hog)?;
    let [delay, kernel_delay, run, kernel_run, hogs_delay, hogs_kernel_delay, stolen] =
        std::array::from_fn(|at| after[at] - before[at]);
    // The kernel leaves stolen time out of a run, and a CPU's waking up out of a delay.
    let slack = 0.02 + stolen;
    for (ours, kernels) in
        [(delay, kernel_delay), (run, kernel_run), (hogs_delay, hogs_kernel_delay)]
    {
        println!("{ours} against {kernels}");
        assert!((kernels - 0.02..=kernels + slack).contains(&ours));
    }
    assert!(kernel_delay > 0.5 && kernel_run > 0.3, "the scene did not work");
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
