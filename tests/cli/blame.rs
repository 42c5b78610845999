//! `blame` on a recording and on a state directory, in each of its forms.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use runlag_blame::{Account, Blocker, Period, ProfileBuilder, Samples, Workload};
use runlag_capture::Cause;
use runlag_incident::blame_history::{BlameHistory, MINUTE_DETAIL};
use runlag_testkit::paths;
use serde_json::Value;

const HOSTILE: &str = r#"</script>";a"#;

fn runlag(folder: &Path, line: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_runlag"));
    let output = command.args(line.split(' ')).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn rows(folder: &Path, line: &str) -> Vec<Value> {
    let lines = runlag(folder, &format!("{line} --json"));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_recordings_blocker_is_the_one_that_its_incident_names() {
    let fixture = paths::workspace().join("tests/fixtures/state-555a166");
    let delays =
        rows(&fixture, "incidents --state-dir state").into_iter().filter(|it| it["call"].is_null());
    let delay = delays.max_by_key(|incident| incident["delay_ns"].as_u64()).unwrap();
    let (id, blocker) = (delay["id"].as_str().unwrap(), &delay["blockers"][0]);
    let line =
        format!("blame -i state/incidents/{id}/perf.data --tid {} --min-delay 50ms", delay["tid"]);
    let first = &rows(&fixture, &line)[0];
    assert_eq!(
        (&first["blocker_comm"], &first["delay_ns"]),
        (&blocker["comm"], &blocker["run_ns"])
    );
}

/// A minute, ten minutes ago, in which /shop waited 30 s for /batch and 10 s for a hostile name.
fn state() -> tempfile::TempDir {
    const SECOND: u64 = 1_000_000_000;
    let (folder, mut minute) = (tempfile::tempdir().unwrap(), ProfileBuilder::default());
    let start_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64 - 600 * SECOND;
    minute.period = Period {
        start_ns,
        end_ns: start_ns + 60 * SECOND,
        covered_ns: 60 * SECOND,
        estimated_ns: 0,
    };
    let [victim, xz, hostile] =
        [("/shop", "redis"), ("/batch", "xz"), ("/batch", HOSTILE)].map(|(cgroup, comm)| {
            minute.workload(&Workload {
                cgroup: Some(cgroup.into()),
                pod: None,
                comm: Some(comm.into()),
            })
        });
    let account = |blocker| Account {
        victim,
        cause: Some(Cause::OtherCgroup),
        blocker: Blocker::Workload(blocker),
        quota: None,
    };
    minute.add_delay(account(hostile), 10 * SECOND);
    let by_xz = minute.add_delay(account(xz), 30 * SECOND);
    for leaf in ["find_match", "encode", "crc"] {
        let stack = minute.stack(&[leaf, "lzma_code", "main"].map(Into::into));
        minute.add_samples(by_xz, stack, Samples { count: 500, weight_ns: 10 * SECOND });
    }
    fs::create_dir(folder.path().join("incidents")).unwrap();
    BlameHistory::new(folder.path(), u64::MAX, Duration::MAX)
        .save(&minute.build(MINUTE_DETAIL))
        .unwrap();
    folder
}

#[test]
fn every_form_gives_the_same_delay_and_names_stay_text() {
    let state = state();
    let blame = |flags: &str| runlag(state.path(), &format!("blame --state-dir . {flags}"));
    let text = blame("--comm redis --html graph.html --pprof delay.pb.gz");
    let verdict = "/shop (redis) waited 40.00 s in 60 s: 100% for /batch, in lzma_code.";
    assert_eq!(text.lines().next(), Some(verdict));
    assert!(
        text.contains("/batch (xz)") && text.contains("lzma_code (100% of 1500 samples)"),
        "{text}"
    );

    let shares = |by| {
        Vec::from_iter(
            rows(state.path(), &format!("blame --state-dir . --by {by}"))
                .iter()
                .map(|row| row["share"].as_f64().unwrap()),
        )
    };
    assert_eq!(
        ["cgroup", "comm", "function"].map(shares),
        [vec![1.0], vec![0.75, 0.25], vec![0.25; 4]]
    );

    let folded = blame("--folded");
    assert!(folded.contains("other_cgroup;/batch;xz;main;lzma_code;crc 10000000\n"), "{folded}");
    assert!(folded.contains("other_cgroup;/batch;</script>\"\\x3ba 10000000\n"), "{folded}");

    let page = fs::read_to_string(state.path().join("graph.html")).unwrap();
    assert_eq!(page.matches("</script>").count(), 2);
    let mut profile = Vec::new();
    let file = fs::File::open(state.path().join("delay.pb.gz")).unwrap();
    flate2::read::GzDecoder::new(file).read_to_end(&mut profile).unwrap();
    assert!(String::from_utf8_lossy(&profile).contains(HOSTILE));
    assert!(blame("--blocker /shop").starts_with("No selected task waited"));
}
