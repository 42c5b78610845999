//! Incidents, the history and `explain`.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{ENDLESS, Process, monotonic_ns, named, nap_on, ping_pong, spin_on};
use rustix::process::Signal;
use serde_json::Value;

use crate::scene::{
    RUNLAG, alone, assert_near, ended_incident, hog_the_cpu, is_guest, json_lines, ms,
    staged_cause, start, stdout,
};

/// A real-time task that takes CPU 1. Its victim should be real-time too, and so run right after it:
/// some kernels keep the switches of certain tasks from eBPF, and one of those could come between.
pub struct Hog {
    pub process: Process,
    /// A moment at which every other task of that CPU is waiting for it.
    pub middle_ns: u64,
}

impl Hog {
    pub fn run(length: Duration) -> Result<Self> {
        Self::run_as(b"hog", length)
    }

    pub fn run_as(name: &[u8], length: Duration) -> Result<Self> {
        let mut hog = Self::start(name, length, || ())?;
        hog.process.wait_for_work()?;
        Ok(hog)
    }

    fn start(name: &[u8], length: Duration, then: impl FnOnce()) -> Result<Self> {
        let (mut began, mut report) = std::io::pipe()?;
        let process = named(name).on(1).real_time(5).spawn(|| {
            report.write_all(&monotonic_ns().to_ne_bytes()).unwrap();
            hog_the_cpu(length);
            then();
        })?;
        let mut time = [0; 8];
        began.read_exact(&mut time)?;
        Ok(Self { process, middle_ns: u64::from_ne_bytes(time) + length.as_nanos() as u64 / 2 })
    }
}

fn incidents_of(agent: &Agent, task: &Process) -> Result<Vec<Value>> {
    json_lines(agent.command("incidents").args(["--pid", &task.pid().to_string()]))
}

fn spans(incident: &Value, moment_ns: u64) -> bool {
    let [end, length] = ["time_ns", "delay_ns"].map(|field| incident[field].as_u64().unwrap());
    (end - length..=end).contains(&moment_ns)
}

/// The incident of the delay that the task was in at that moment, once the delay has ended.
pub fn incident_at(agent: &Agent, task: &Process, moment_ns: u64) -> Result<Value> {
    eventually("an incident", || {
        let mut listed = incidents_of(agent, task)?.into_iter();
        Ok(listed.find(|it| spans(it, moment_ns) && it["is_ongoing"] == false))
    })
}

fn assert_blames_the_hog(incident: &Value, hog: u32) {
    let blocker = &incident["blockers"][0];
    assert_eq!((&blocker["tid"], &blocker["comm"]), (&hog.into(), &"hog".into()), "{incident}");
    assert!(
        blocker["run_ns"].as_f64().unwrap() > 0.8 * incident["delay_ns"].as_f64().unwrap(),
        "{incident}"
    );
}

fn assert_names_its_function(incident: &Value) {
    assert!(
        incident["blockers"][0]["functions"][0]
            .as_str()
            .is_some_and(|name| name.ends_with("hog_the_cpu")),
        "{incident}"
    );
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn an_incident_names_a_hog_that_has_exited_and_outlives_the_agent() -> Result<()> {
    let (_alone, mut agent) = (alone(), start(&[])?);
    agent.pin_threads(|_| 0)?;
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let Hog { process: hog, middle_ns } = Hog::start(b"hog", ms(400), || {
        let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
    })?;
    let listed = incident_at(&agent, &victim, middle_ns)?;
    assert_eq!(
        (&staged_cause(&listed), &listed["cgroup"]),
        (&"other_cgroup".into(), &home.path.as_str().into())
    );
    let age = humantime::parse_rfc3339(listed["time"].as_str().unwrap())?.elapsed()?;
    assert!(age < ms(60_000));
    let id = listed["id"].as_str().unwrap();
    let incident = &json_lines(agent.command("explain").arg(id))?[0];
    assert_blames_the_hog(incident, hog.pid());
    assert_names_its_function(incident);
    let counter = format!("runlag_incidents_total{{cause={}}}", listed["cause"]);
    assert!(agent.scrape()?.value(&counter) >= 1.0);

    agent.process.stop(Signal::KILL)?;
    let state = agent.folder.path().join("state");
    let text = stdout(Command::new(RUNLAG).args(["explain", id, "--state-dir"]).arg(&state))?;
    let verdict = text.lines().next().unwrap();
    assert!(
        verdict.starts_with("victim[")
            && verdict.contains("for hog[")
            && verdict.contains("hog_the_cpu"),
        "{text}"
    );
    assert!(text.contains("functions from stack samples"), "{text}");

    let recording = state.join("incidents").join(id).join("perf.data");
    for private in [&state, &recording] {
        assert_eq!(fs::metadata(private)?.permissions().mode() & 0o077, 0);
    }
    let mut from_file = Command::new(RUNLAG);
    let again =
        &json_lines(from_file.args(["explain", "--comm", "victim", "-i"]).arg(&recording))?[0];
    assert_near(
        "the delay",
        again["delay_ns"].as_f64().unwrap(),
        incident["delay_ns"].as_f64().unwrap(),
        1e-6,
    );
    assert_blames_the_hog(again, hog.pid());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_hogs_function_is_found_in_its_own_container() -> Result<()> {
    const AS_HOG: &str = "RUNLAG_TEST_AS_HOG";
    if let Some(report) = std::env::var_os(AS_HOG) {
        let hog = Hog::run(ms(400))?;
        fs::write(report, hog.middle_ns.to_string())?;
        // Under emulation the agent can spend the hog's whole life on one symbol table.
        sleep(ms(if is_guest() { 5000 } else { 0 }));
        return Ok(());
    }
    let (_alone, agent) = (alone(), start(&[])?);
    // The investigator is held up for the hog's whole life, as it would be by a slow disk.
    agent.pin_threads(|name| usize::from(name == "runlag-incident"))?;
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    // This very test, from a copy that exists only inside the container's mounts.
    let script = format!(
        "mount -t tmpfs none {0} && cp {1} {0}/hog && exec {0}/hog --ignored in_its_own_container",
        agent.folder.path().display(),
        std::env::current_exe()?.display()
    );
    let report = tempfile::NamedTempFile::new()?;
    stdout(Command::new("unshare").args(["-mpf", "sh", "-c", &script]).env(AS_HOG, report.path()))?;
    assert_names_its_function(&incident_at(&agent, &victim, fs::read_to_string(report)?.parse()?)?);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_task_that_is_still_waiting_becomes_one_incident_that_is_completed_later() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let victim = named("victim").on(1).real_time(1).spawn(nap_on)?;
    let hog = named("hog").on(1).real_time(2).spawn(|| hog_the_cpu(ENDLESS))?;
    let moment_ns = monotonic_ns() + 100_000_000;
    let ongoing = eventually("an incident", || {
        Ok(incidents_of(&agent, &victim)?.into_iter().find(|it| spans(it, moment_ns)))
    })?;
    assert_eq!(ongoing["is_ongoing"], true);
    assert_blames_the_hog(&ongoing, hog.pid());
    assert_names_its_function(&ongoing);
    drop(hog);
    let ended = incident_at(&agent, &victim, moment_ns)?;
    assert_eq!(ended["id"], ongoing["id"]);
    assert!(ended["delay_ns"].as_u64() > ongoing["delay_ns"].as_u64());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_delay_below_the_threshold_is_explained_after_a_wrap_and_a_restart() -> Result<()> {
    // Keeps the agent, and the commands that this test runs, off the victim's CPU.
    runlag_testkit::workload::pin(0)?;
    let flags = ["--recorder-memory", "256KiB", "--incident-threshold", "1h"];
    let (_alone, mut agent) = (alone(), start(&flags)?);
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let hog = Hog::run(ms(400))?.process;
    let history = agent.folder.path().join("state/history");
    eventually("the delay to be in the history", || {
        let mut texts = Vec::new();
        for file in fs::read_dir(&history)? {
            texts.extend(fs::read(file?.path()).and_then(|it| zstd::decode_all(&it[..])));
        }
        let minutes = texts.iter().flat_map(|text| serde_json::from_slice::<Value>(text));
        let mut worsts = minutes.map(|minute| minute["worst"][&home.path]["delay_ns"].as_u64());
        Ok(worsts.find(|&worst| worst > Some(200_000_000)))
    })?;
    drop(victim);
    let wrap = || ping_pong(named("partner"), |pipes| (0..5000).for_each(|_| pipes.ping()));
    named("player").on(1).spawn(wrap)?.finish()?;
    assert!(agent.process.stop(Signal::TERM)?.success());

    let agent = Agent::start_in(RUNLAG.path(), agent.folder, &[])?;
    let incident =
        &json_lines(agent.command("explain").args(["--cgroup", &home.path, "--since", "30m"]))?[0];
    assert_eq!(
        (&incident["comm"], &staged_cause(incident)),
        (&"victim".into(), &"other_cgroup".into())
    );
    assert_eq!(incident["id"], Value::Null);
    assert_blames_the_hog(incident, hog.pid());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_task_that_is_throttled_again_and_again_keeps_only_its_new_worsts() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let limited = Cgroup::favoured()?;
    let _quota = limited.limit(10)?;
    let spinner = named("spinner").on(1).within(&limited).spawn(spin_on)?;
    let id = ended_incident(&agent, &spinner, ms(50))?["id"].clone();
    let text = stdout(agent.command("explain").arg(id.as_str().unwrap()))?;
    assert!(text.lines().next().unwrap().contains("quota"), "{text}");
    sleep(ms(1500));
    let lengths = incidents_of(&agent, &spinner)?;
    let lengths = Vec::from_iter(lengths.iter().map(|it| it["delay_ns"].as_f64().unwrap()));
    assert!(lengths.is_sorted_by(|earlier, later| *later >= earlier * 1.05), "{lengths:?}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_lesser_victim_is_explained_from_the_flight_recorder_with_its_migration() -> Result<()> {
    // With its state directory locked, the agent has only the flight recorder.
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    fs::create_dir(folder.path().join("state"))?;
    let lock = fs::File::open(folder.path().join("state"))?;
    lock.lock()?;
    let agent = Agent::start_in(RUNLAG.path(), folder, &[])?;
    let worse = named("worse").on(1).real_time(1).spawn(nap_on)?;
    let victim = named("victim").on(1).real_time(1).spawn(nap_on)?;
    let mut hog = named("hog").on(1).real_time(2).spawn(|| {
        hog_the_cpu(ms(150));
        victim.move_to(0).unwrap();
        hog_the_cpu(ms(150));
    })?;
    hog.finish()?;
    let incident =
        &json_lines(agent.command("explain").args(["--pid", &victim.pid().to_string()]))?[0];
    assert_blames_the_hog(incident, hog.pid());
    assert_eq!(
        (&incident["migrations"][0]["to_cpu"], &staged_cause(incident)),
        (&0.into(), &"own_cgroup".into())
    );
    assert!(incident["coverage"].to_string().contains("another agent is using it"), "{incident}");
    drop(worse);
    Ok(())
}
