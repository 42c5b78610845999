//! Recordings that perf made in guests, and that `perf sched` refuses or gets wrong.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use xshell::{Shell, cmd};

use super::comparison::perf;
use super::guests::all_kinds;
use super::{command, objects, outcome, rows, runlag};

/// Each switch's time and tid, by `perf script`.
fn switches(file: &Path) -> Vec<(String, String)> {
    let script = perf("script -F trace:time,event,trace --ns", file);
    let switch = |line: &str| {
        let tid = line.split(' ').find_map(|word| word.strip_prefix("prev_pid="))?;
        Some((line.split_once(':')?.0.trim().replace('.', ""), tid.to_owned()))
    };
    script.lines().filter_map(switch).collect()
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn files_that_perf_sched_refuses_or_misnames_give_every_switch() {
    for file in ["pipe.data", "namespace.data"].map(all_kinds) {
        let rows = rows(&file);
        let ours = rows.iter().map(|row| (row["time_ns"].to_string(), row["tid"].to_string()));
        assert_eq!(ours.collect::<Vec<_>>(), switches(&file));
        assert!(rows.iter().any(|row| row["comm"] == "ticker" && row["delay_ns"].is_u64()));
        let piped =
            outcome(command("timehist --json", "-".as_ref()).stdin(File::open(&file).unwrap()));
        assert_eq!(objects(&piped.1), rows);
    }
    // Inside the namespace, threads get their process's id in the root namespace.
    let rows = rows(&all_kinds("namespace.data"));
    let threads = rows.iter().filter(|row| row["pid"].is_u64() && row["pid"] != row["tid"]);
    let leaders: Vec<_> = threads.map(|row| &row["pid"]).collect();
    assert!(leaders.len() > 20);
    for leader in leaders {
        assert!(rows.iter().any(|row| row["tid"] == *leader && row["comm"] == "sched-messaging"));
    }
}

/// Asserts that each known wait and run reach back exactly to the task's previous row.
fn assert_tiled(rows: &[Value]) {
    let (mut left, mut checked) = (HashMap::new(), 0);
    for row in rows.iter().filter(|row| row["tid"].as_u64() > Some(0)) {
        let [time, wait, run] = ["time_ns", "wait_ns", "run_ns"].map(|key| row[key].as_u64());
        if let (before, Some(wait), Some(run)) = (left.insert(row["tid"].as_u64(), time), wait, run)
        {
            assert_eq!(before.flatten().map(|before| before + wait + run), time, "{row}");
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn lost_events_are_shown_and_nothing_spans_them() {
    let file = all_kinds("lossy.data");
    let lines = rows(&file);
    let losses: Vec<_> = (0..lines.len()).filter(|&n| lines[n]["lost"].is_u64()).collect();
    assert!(!losses.is_empty());
    for &loss in &losses {
        let is_next = |row: &&Value| row["cpu"] == lines[loss]["cpu"] && row["tid"].is_u64();
        assert!(lines[loss..].iter().find(is_next).is_none_or(|row| row["run_ns"].is_null()));
    }
    assert_tiled(&lines);
    let lost = |text: String| -> Vec<String> {
        text.lines().filter(|line| line.contains(" lost ")).map(str::to_owned).collect()
    };
    assert_eq!(lost(runlag("timehist", &file)), lost(perf("sched timehist", &file)));
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn what_a_killed_perf_left_is_read() {
    let (status, output, messages) =
        outcome(&mut command("timehist --json", &all_kinds("killed.data")));
    assert!(status == 1 && messages.contains("cut short at offset"), "{messages}");
    let rows = objects(&output);
    let is_woken =
        |row: &&Value| row["comm"] == "pong" && row["delay_ns"].as_u64() < row["wait_ns"].as_u64();
    assert!(rows.iter().filter(is_woken).any(|row| row["delay_ns"].is_u64()));
    assert_tiled(&rows);

    // Without its formats, a file gives what it gave with them.
    for file in ["churn.data", "wakeup.data", "mixed.data"].map(all_kinds) {
        let mut bytes = std::fs::read(&file).unwrap();
        let word = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
        bytes.truncate((word(40) + word(48)) as usize);
        let cut = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&cut, bytes).unwrap();
        let flags = "timehist -w -M -n --state --show-prio";
        let (status, output, _) = outcome(&mut command(flags, cut.path()));
        assert!(status == 1 && output == runlag(flags, &file), "{}", file.display());
    }
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn a_profile_is_named_for_what_it_is() {
    let (status, output, messages) = outcome(&mut command("latency", &all_kinds("profile.data")));
    assert_eq!((status, &*output), (1, ""));
    assert!(messages.contains("only cpu-clock") && messages.contains("perf sched record"));
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn the_reference_perf_loads_no_plugin() {
    let (sh, folder) = (Shell::new().unwrap(), tempfile::tempdir().unwrap());
    let plugin = folder.path().join("plugin.so");
    let source = "void _exit(int); int tep_plugin_loader(void *tep) { _exit(42); }";
    cmd!(sh, "cc -shared -fPIC -o {plugin} -x c -").stdin(source).quiet().run().unwrap();
    let status = |mut perf: Command| {
        perf.args(["script", "-f", "-i"]).arg(all_kinds("switches.data"));
        outcome(perf.env("TRACEEVENT_PLUGIN_DIR", folder.path())).0
    };
    assert_eq!(status(Command::new(runlag_testkit::tools::perf().unwrap())), 42);
    assert_eq!(status(runlag_testkit::perf::command().unwrap()), 0);
}
