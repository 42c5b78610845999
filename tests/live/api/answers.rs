//! The API gives what the commands give, and profiles that pprof reads.

use std::time::SystemTime;

use anyhow::{Context, Result};
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::tools;
use runlag_testkit::workload::{named, spin_on};
use serde_json::Value;
use xshell::{Shell, cmd};

use super::{Neighbour, Past, TOKEN, encoded, remote, start_in};
use crate::scene::{alone, json_lines, ms, output, stdout};

#[test]
#[ignore = "needs root and curl: cargo xtask test"]
fn host_only_the_api_and_url_give_what_the_socket_gives() -> Result<()> {
    tools::apt_install(&["curl"])?;
    let _alone = alone();
    let (Past { agent, victim, neighbour, until }, sh) = (Past::stage()?, Shell::new()?);
    let (base, header) = (agent.api_url()?, format!("Authorization: Bearer {TOKEN}"));
    let get = |path: &str| {
        let curl = cmd!(sh, "curl -s --noproxy '*' --compressed -H {header} {base}api/v1/{path}");
        curl.args(["-w", "%{http_code}"]).read()
    };
    let selection = ["--cgroup", &victim, "--until", &until];
    let listed = json_lines(agent.command("incidents").args(selection))?;
    let id = listed[0]["id"].as_str().context("no id")?;
    let query = format!("cgroup={}&until={until}", encoded(&victim));
    for (command, flags, path) in [
        ("blame", &["--by", "function"][..], format!("blame?{query}&by=function")),
        (
            "blame",
            &["--blocker", &neighbour],
            format!("blame?{query}&blocker={}", encoded(&neighbour)),
        ),
        (
            "incidents",
            &["--cause", "other_cgroup"],
            format!("incidents?{query}&cause=other_cgroup"),
        ),
        ("explain", &[id], format!("incidents/{id}")),
    ] {
        let flags = [flags, if command == "explain" { &[] } else { &selection }].concat();
        for form in [&[][..], &["--json"]] {
            let local = stdout(agent.command(command).args(&flags).args(form))?;
            assert!(!local.is_empty());
            assert_eq!(stdout(remote(&agent, command)?.args(&flags).args(form))?, local);
        }
        assert_eq!(get(&path)?, stdout(agent.command(command).args(&flags).arg("--json"))? + "200");
    }
    let worst = json_lines(agent.command("explain").args(selection))?.remove(0);
    let explained = get(&format!("explain?{query}"))?;
    let explained: Value = serde_json::from_str(explained.trim_end_matches("200"))?;
    let by_url = json_lines(remote(&agent, "explain")?.args(selection))?.remove(0);
    assert_eq!([&explained["delay_ns"], &by_url["delay_ns"]], [&worst["delay_ns"]; 2]);

    for (path, status, reason) in [
        ("incidents?cause=slow_call", "200", ""),
        ("incidents/99999", "404", "there is no incident 99999"),
        ("incidents/1/perf.data", "404", "try /"),
        ("incidents/-1", "404", "an incident's id"),
        ("blame?unit=no-such-unit", "404", "nothing matched --unit no-such-unit"),
        ("blame?since=3d&until=2d", "404", "the history covers nothing"),
        ("blame?since=1m&until=2m", "400", "--until"),
        ("blame?html=graph", "400", "there is no parameter html"),
    ] {
        let answer = get(path)?;
        assert!(answer.starts_with(reason) && answer.ends_with(status), "{path}: {answer}");
    }
    let (_, error) = output(remote(&agent, "blame")?.args(["--unit", "no-such-unit"]))?;
    assert!(error.contains("no such unit on the agent's host"), "{error}");
    let headers = cmd!(sh, "curl -sI --noproxy '*' -H {header} {base}api/v1/blame").read()?;
    assert!(headers.contains("runlag-note: This covers "), "{headers}");

    let address = &agent.address;
    let metrics =
        cmd!(sh, "curl -si --noproxy '*' --compressed http://{address}/metrics").read()?;
    assert!(metrics.contains("content-encoding: gzip") && metrics.contains("\nrunlag_build_info"));
    Ok(())
}

#[test]
#[ignore = "needs root and Go: cargo xtask test"]
fn host_only_pprof_reads_the_delay_of_the_next_seconds_by_victim_and_blocker() -> Result<()> {
    tools::apt_install(&["curl", "golang-go"])?;
    let (_alone, sh) = (alone(), Shell::new()?);
    let agent = start_in(tempfile::tempdir()?, &["--sample-rate=499"])?;
    sh.change_dir(&agent.folder);
    let (home, neighbour) = (Cgroup::favoured()?, Neighbour::start()?);
    let earlier = named("earlier").on(1).within(&home).spawn(spin_on)?;
    earlier.run_for(ms(100))?;
    drop(earlier);
    let victim = named("victim").on(1).within(&home).spawn(spin_on)?;
    // A task can be reaped just before its last time slice ends.
    victim.run_for(ms(100))?;

    let url = format!("{}debug/pprof/delay?seconds=2&cgroup={}", agent.api_url()?, home.path);
    let before = SystemTime::now();
    cmd!(sh, "curl -sf --noproxy '*' --oauth2-bearer {TOKEN} -o profile {url}").quiet().run()?;
    let elapsed = before.elapsed()?.as_secs_f64();
    let profile = cmd!(sh, "go tool pprof -raw -symbolize=none profile").read()?;
    for expected in [
        "delay/nanoseconds",
        "PeriodType: delay nanoseconds",
        "hog_the_cpu",
        "comm:[victim]",
        &format!(" cgroup:[{}]", home.path),
        &format!("blocker_cgroup:[{}]", neighbour.path),
    ] {
        assert!(profile.contains(expected), "no {expected} in {profile}");
    }
    assert!(!profile.contains("comm:[earlier]"), "{profile}");
    let duration = profile.lines().find_map(|line| line.strip_prefix("Duration: "));
    let seconds: f64 = duration.context("no duration")?.trim_end_matches('s').parse()?;
    assert!((1.95..elapsed + 0.05).contains(&seconds), "{seconds}");
    Ok(())
}
