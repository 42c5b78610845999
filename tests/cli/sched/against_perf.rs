//! Flag by flag against perf 6.12, on what it recorded in guests.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use runlag_testkit::guest::Kernel;
use serde_json::Value;

use super::comparison::{Exceptions, is_equal_but, is_same_name, label, perf, same_rows};
use super::guests::{all_kinds, steady};
use super::{command, objects, outcome, runlag};

fn rows(file: &Path) -> Vec<Value> {
    objects(&runlag("timehist --json", file))
}

fn tid_of(name: &str, file: &Path) -> Value {
    rows(file).into_iter().find(|row| row["comm"] == name).unwrap()["tid"].clone()
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn every_flag_gives_perf_s_rows() {
    for file in ["steady.data", "churn.data"].map(all_kinds) {
        let exceptions = Exceptions::of(&file);
        let (ping, spinner) = (tid_of("ping", &file), tid_of("spinner", &file));
        let filters = [format!("-p {ping},{spinner}"), format!("-t {ping} -w -M")];
        let flags = ["", "-w", "-n", "-M", "-V", "-I", "--state", "--show-prio", "-C 1", "-C 0-1"];
        let together = ["--prio 89", "--prio 0-99,125", "-w -n -M -V --state --show-prio"];
        for flags in flags.into_iter().chain(together).chain(filters.iter().map(|it| &**it)) {
            assert!(same_rows(flags, &file, &exceptions) > 5, "{flags}");
        }
    }
    // perf forgets an exiting task's priority.
    let file = all_kinds("steady.data");
    assert!(same_rows("--prio 0-99,125 -w -M", &file, &Exceptions::of(&file)) > 5);
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn every_kind_of_file_gives_perf_s_rows() {
    for file in ["zstd", "threads", "wakeup", "mixed", "switches"] {
        let file = all_kinds(&format!("{file}.data"));
        assert!(same_rows("-w --state", &file, &Exceptions::of(&file)) > 50);
    }
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn slow_other_kernels_give_perf_s_rows() {
    for file in [Kernel::V5_10, Kernel::V6_1, Kernel::V6_12_RT].map(steady) {
        assert!(same_rows("-w -M -n --state --show-prio", &file, &Exceptions::of(&file)) > 50);
    }
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn summaries_are_perf_s() {
    let file = all_kinds("steady.data");
    let exceptions = Exceptions::of(&file);
    let one_task = format!("-s -M -p {}", tid_of("ping", &file));
    // perf counts migrations only with -M.
    for flags in ["-s -M", "-S -M", "-s --state", "-s -I -M", "-s -M -C 1", &one_task] {
        let summary = |text: &str| {
            let title = text.find(" summary\n").unwrap();
            let mut lines: Vec<_> = text[title..].lines().map(str::to_owned).collect();
            // perf lists tasks in the order of a hash table.
            lines.sort_by_key(|line| {
                line.split_whitespace().find_map(label).map(|it| it.1.to_owned())
            });
            lines
        };
        let expected = summary(&perf(&format!("sched timehist {flags}"), &file));
        let actual = summary(&runlag(&format!("timehist {flags}"), &file));
        assert_eq!(expected.len(), actual.len(), "{flags}");
        for (perf, ours) in expected.iter().zip(&actual) {
            let task = ours.split_whitespace().find_map(label);
            let may_differ = |column, perf: &str, ours: &str| {
                let difference = perf.parse().and_then(|perf: f64| Ok(ours.parse::<f64>()? - perf));
                let (Some((_, tid)), Ok(difference)) = (task, difference) else { return false };
                match (flags.contains("--state"), column) {
                    (true, 7) => exceptions.woken_early.contains(tid) && difference > 0.0,
                    // perf's running mean and variance round differently.
                    (false, 5) => difference.abs() < 0.0011,
                    (false, 7) => difference.abs() < 0.011,
                    _ => false,
                }
            };
            assert!(is_equal_but(perf, ours, may_differ), "{flags}\n{perf}\n{ours}");
        }
    }
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn windows_select_and_clip_as_perf_s_and_keep_waits_true() {
    let file = all_kinds("steady.data");
    let whole = runlag("timehist", &file);
    let whole: Vec<Vec<&str>> =
        whole.lines().map(|line| line.split_whitespace().collect()).collect();
    let (start, stop) = (whole[whole.len() / 3][0], whole[whole.len() / 2][0]);
    let exceptions = Exceptions::of(&file);
    assert!(same_rows(&format!("-w --time ,{stop}"), &file, &exceptions) > 20);
    for window in [format!("{start},{stop}"), format!("{start},")] {
        let expected = perf(&format!("sched timehist --time {window}"), &file);
        let actual = runlag(&format!("timehist --time {window}"), &file);
        assert_eq!(expected.lines().count(), actual.lines().count());
        for (perf, ours) in expected.lines().zip(actual.lines()).skip(3) {
            assert!(is_equal_but(perf, ours, |column, _, _| matches!(column, 3 | 4)), "{ours}");
            let ours: Vec<_> = ours.split_whitespace().collect();
            assert!(whole.iter().any(|row| row.get(1..5) == ours.get(1..5)), "{ours:?}");
        }
    }
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn latency_is_perf_s_table() {
    let file = all_kinds("steady.data");
    let Exceptions { woken_early, unannounced } = Exceptions::of(&file);
    let table = |text: &str| -> Vec<(String, String)> {
        let rows = text.lines().filter(|line| line.contains("avg:"));
        let rows = rows.map(|line| line.split_once('|').unwrap());
        rows.map(|(task, values)| (task.trim().to_owned(), values.to_owned())).collect()
    };
    for flags in ["", "-p", "-p -s max", "-p -s runtime", "-p -s switch,pid", "-p -s pid"] {
        let mut expected = table(&perf(&format!("sched latency {flags}"), &file));
        let mut actual = table(&runlag(&format!("latency {flags}"), &file));
        let is_comparable = |(task, values): &(String, String)| {
            let tid = task.rsplit_once(':').unwrap().1;
            let is_excepted = woken_early.contains(tid) || unannounced.contains(tid);
            // perf has no run time for a task that the scheduler did not charge.
            !is_excepted && !tid.starts_with('(') && !values.contains("|        0 |")
        };
        expected.retain(is_comparable);
        actual.retain(is_comparable);
        assert!(
            expected.len() >= 3 && expected.len() == actual.len(),
            "{expected:#?}\n{actual:#?}"
        );
        for (perf, ours) in expected.iter().zip(&actual) {
            let [perf_task, our_task] = [perf, ours].map(|row| row.0.rsplit_once(':').unwrap());
            assert!(perf_task.1 == our_task.1 && is_same_name(perf_task.0, our_task.0), "{flags}");
            assert!(ours.1.starts_with(&perf.1), "{flags}\n{perf:?}\n{ours:?}");
        }
    }
}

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
    let mut left = HashMap::new();
    for row in rows.iter().filter(|row| row["tid"].as_u64() > Some(0)) {
        let [time, wait, run] = ["time_ns", "wait_ns", "run_ns"].map(|key| row[key].as_u64());
        if let (before, Some(wait), Some(run)) = (left.insert(row["tid"].as_u64(), time), wait, run)
        {
            assert_eq!(before.flatten().map(|before| before + wait + run), time, "{row}");
        }
    }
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
