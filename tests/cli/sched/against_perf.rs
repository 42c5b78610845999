//! Flag by flag against perf 6.12, on what it recorded in guests.

use std::path::Path;

use runlag_testkit::guest::Kernel;
use serde_json::Value;

use super::comparison::{Exceptions, is_equal_but, is_same_name, label, perf, same_rows};
use super::guests::{all_kinds, steady};
use super::{objects, rows, runlag};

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
        let sums = objects(&runlag(&format!("timehist --json {flags}"), &file));
        let has_unknown_run = |tid: &str| {
            sums.iter().any(|sum| {
                sum["tid"].as_u64() == tid.parse().ok() && sum["unknown_runs"].as_u64() > Some(0)
            })
        };
        for (perf, ours) in expected.iter().zip(&actual) {
            let task = ours.split_whitespace().find_map(label);
            let may_differ = |column, perf: &str, ours: &str| {
                // perf counts a run of unknown length as 0.
                if task.is_some_and(|(_, tid)| has_unknown_run(tid))
                    && !flags.contains("--state")
                    && (4..=7).contains(&column)
                {
                    return true;
                }
                let ours = if ours == "-" { "0" } else { ours };
                let difference = perf.parse().and_then(|perf: f64| Ok(ours.parse::<f64>()? - perf));
                let (Some((_, tid)), Ok(difference)) = (task, difference) else { return false };
                match (flags.contains("--state"), column) {
                    (true, 4..) if exceptions.incomplete.contains(tid) => difference < 0.0,
                    (true, 7) => exceptions.woken_early.contains(tid) && difference > 0.0,
                    // perf's running mean and variance round differently.
                    (false, 5) => difference.abs() < 0.0011,
                    (false, 7) => difference.abs() < 0.011,
                    _ => difference == 0.0,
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
    let Exceptions { woken_early, unannounced, .. } = Exceptions::of(&file);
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
            // perf lists no task without a known delay.
            !is_excepted && !tid.starts_with('(') && !values.contains("|        0 |")
        };
        expected.retain(is_comparable);
        actual.retain(is_comparable);
        assert!(
            !expected.is_empty() && expected.len() == actual.len(),
            "{expected:#?}\n{actual:#?}"
        );
        for (perf, ours) in expected.iter().zip(&actual) {
            let [perf_task, our_task] = [perf, ours].map(|row| row.0.rsplit_once(':').unwrap());
            assert!(perf_task.1 == our_task.1 && is_same_name(perf_task.0, our_task.0), "{flags}");
            assert!(ours.1.starts_with(&perf.1), "{flags}\n{perf:?}\n{ours:?}");
        }
    }
}

#[test]
#[ignore = "needs perf and QEMU: cargo xtask test"]
fn call_chains_are_perf_s() {
    let (file, kallsyms) = (all_kinds("stacks.data"), all_kinds("kallsyms"));
    let (exceptions, symbols) =
        (Exceptions::of(&file), format!("--kallsyms {}", kallsyms.display()));
    for flags in ["", "-g -w -n", "--no-call-graph", "--max-stack 2", "--max-stack 0"] {
        assert!(same_rows(&format!("{flags} {symbols}"), &file, &exceptions) > 50);
    }
    let text = runlag(&format!("timehist {symbols}"), &file);
    assert!(text.contains(" <- do_sys_poll <- "));

    // perf leaves its table of idle call chains empty, so count them in the rows.
    let rows = objects(&runlag(&format!("timehist --json {symbols}"), &file));
    let sums = objects(&runlag(&format!("timehist --json -I -s -C 0 {symbols}"), &file));
    let rows: Vec<_> = rows.iter().filter(|row| row["cpu"] == 0).collect();
    let longest = sums.iter().find(|line| line["summary"] == "idle_after_stack").unwrap();
    let after = |pair: &&[&Value]| pair[0]["stack"] == longest["stack"] && pair[1]["tid"] == 0;
    let idle: u64 = rows.windows(2).filter(after).filter_map(|it| it[1]["run_ns"].as_u64()).sum();
    assert!(idle > 0 && longest["idle_ns"] == idle);

    // perf's own frames are named from its file, which the guest had at the same path.
    assert!(runlag(&format!("timehist --max-stack 64 {symbols}"), &file).contains("cmd_record"));

    // The symbols of another boot, found under --symfs.
    let symfs = tempfile::tempdir().unwrap();
    let moved = |line: &str| {
        let address = u64::from_str_radix(&line[..16], 16).unwrap().wrapping_sub(0x20_0000);
        format!("{address:016x}{}\n", &line[16..])
    };
    let moved: String = std::fs::read_to_string(kallsyms).unwrap().lines().map(moved).collect();
    std::fs::create_dir(symfs.path().join("proc")).unwrap();
    std::fs::write(symfs.path().join("proc/kallsyms"), moved).unwrap();
    let flags = format!("timehist --symfs {}", symfs.path().display());
    assert!(runlag(&flags, &file) == runlag(&format!("{flags} {symbols}"), &file));
    assert!(runlag(&flags, &file).contains(" <- do_sys_poll <- "));
}
