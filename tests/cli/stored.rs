//! A state directory that commit 555a166 wrote, and what that commit's commands said of it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use runlag_testkit::paths;
use serde_json::Value;

fn fixture() -> PathBuf {
    paths::workspace().join("tests/fixtures/state-555a166")
}

/// Whether it succeeded, its standard output and its standard error.
fn runlag(line: &str) -> (bool, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_runlag"));
    let output = command.args(line.split(' ')).current_dir(fixture()).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.success(), out, errors)
}

fn answer(line: &str) -> String {
    let (is_ok, out, errors) = runlag(line);
    assert!(is_ok && errors.is_empty(), "{line}: {errors}");
    out
}

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Later versions may add fields, and nothing else.
fn assert_holds(new: &Value, old: &Value) {
    match old {
        Value::Object(fields) => fields.iter().for_each(|(name, old)| {
            assert_holds(new.get(name).unwrap_or_else(|| panic!("{name} is missing")), old);
        }),
        Value::Array(items) => {
            assert_eq!(new.as_array().map(Vec::len), Some(items.len()));
            items.iter().enumerate().for_each(|(at, old)| assert_holds(&new[at], old));
        }
        _ => assert_eq!(new, old),
    }
}

#[test]
fn the_released_formats_incidents_call_and_history_open_whole() {
    let recorded = |name| parse(&fs::read_to_string(fixture().join(name)).unwrap());
    let listed = parse(&answer("incidents --state-dir state --json"));
    assert_holds(&listed.into(), &recorded("incidents.json").into());
    let from_history = answer("explain --state-dir state --since 100y --cgroup /shop/db --json");
    assert_holds(&parse(&from_history)[0], &recorded("db.json")[0]);

    let [delay, call] = [2, 4].map(|id| answer(&format!("explain {id} --state-dir state")));
    assert!(delay.contains("296.4 ms") && delay.contains("compress_block"), "{delay}");
    assert!(call.contains("415.8 ms in serve_request"), "{call}");
    let again = answer("explain -i state/incidents/2/perf.data --comm api --json");
    assert_eq!(parse(&again)[0]["delay_ns"], recorded("incidents.json")[1]["delay_ns"]);
    let folder = tempfile::tempdir().unwrap();
    for id in 1..=4 {
        let output = folder.path().join(id.to_string());
        let (is_ok, _, errors) =
            runlag(&format!("export {id} --state-dir state -o {}", output.display()));
        assert!(is_ok && output.metadata().unwrap().len() > 0, "{errors}");
    }
}

#[test]
fn a_mistyped_name_is_told_in_a_state_directory_and_in_a_recording() {
    for command in [
        "incidents --state-dir state",
        "explain --state-dir state --since 100y",
        "explain -i state/incidents/2/perf.data",
        "timehist -i state/incidents/2/perf.data",
        "latency -i state/incidents/2/perf.data",
    ] {
        let (_, _, errors) = runlag(&format!("{command} --comm aip"));
        let is_told = errors.contains("nothing matched --comm aip");
        assert!(is_told && errors.contains("did you mean api?"), "{command}: {errors}");
        answer(&format!("{command} --comm api"));
    }
}

fn listed_ids(flags: &str) -> Vec<String> {
    let (is_ok, out, errors) = runlag(&format!("incidents --state-dir state --json {flags}"));
    assert!(is_ok, "{errors}");
    parse(&out).iter().map(|it| it["id"].as_str().unwrap().into()).collect()
}

#[test]
fn a_period_has_two_ends_and_its_coverage_is_told() {
    let all = parse(&answer("incidents --state-dir state --json"));
    let [second, fourth] = [1, 3].map(|at| all[at]["time"].as_str().unwrap());
    assert_eq!(listed_ids(&format!("--since {second} --until {fourth}")), ["2", "4"]);
    let first = all[0]["time"].as_str().unwrap();
    let worst = parse(&answer(&format!("explain --state-dir state --json --until {first}")));
    assert!(worst[0]["time"].as_str().unwrap() <= first, "{worst:?}");
    assert!(worst[0]["coverage"].to_string().contains("the history covers only"));

    for command in ["incidents", "explain"] {
        let line = format!("{command} --state-dir state --since 2001-01-01 --until");
        assert!(runlag(&format!("{line} 2002-01-01")).2.contains("covers none of the period"));
        let (is_ok, _, errors) = runlag(&format!("{line} 2000-01-01"));
        assert!(!is_ok && errors.contains("must be later than --since"), "{errors}");
    }
}

#[test]
fn incidents_are_chosen_by_pattern_cause_and_blocker() {
    assert_eq!(listed_ids("--comm a?i --cgroup /sh*"), ["1", "2", "4"]);
    assert_eq!(listed_ids("--cause own_cgroup,slow_call"), ["3", "4"]);
    for blocker in ["/batch", "backup", "back*"] {
        assert_eq!(listed_ids(&format!("--blocker {blocker}")), ["1", "2"]);
    }
    let listing = answer("incidents --state-dir state --cause other_cgroup");
    assert!(listing.contains("BLOCKER") && listing.ends_with("] in /batch\n"), "{listing}");
    for (flags, message) in
        [("--blocker bakcup", "no incident matched"), ("--unit api", "no such unit")]
    {
        assert!(runlag(&format!("incidents --state-dir state {flags}")).2.contains(message));
    }
    assert!(!answer("timehist -i state/incidents/2/perf.data --comm ba*up").contains("api["));
    assert!(answer("timehist -i state/incidents/2/perf.data --comm ba*up").contains("backup["));
}
