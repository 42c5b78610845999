//! The table of `perf sched latency` with percentiles to its right, a histogram, and JSON.

use serde_json::json;

use super::put::Put;
use crate::Seconds;
use crate::latency::{Entry, PERCENTILES, Report};

const BAR_WIDTH: u64 = 50;

pub fn latency_text(out: &mut Vec<u8>, report: &Report) {
    let rule = |length| format!(" {}\n", "-".repeat(length));
    let widest = rule(140 + 18 * PERCENTILES.len());
    out.text("\n").text(&widest);
    out.text("  Task                  |   Runtime ms  |  Count   | Avg delay ms    ");
    out.text("| Max delay ms    | Max delay start           | Max delay end           ");
    for percent in PERCENTILES {
        out.formatted(format_args!("| p{percent} delay ms    "));
    }
    out.text("|\n").text(&widest);
    for entry in &report.entries {
        entry_line(out, entry);
    }
    let Entry { runtime, delays, percentiles, .. } = &report.total;
    let (runtime, count) = (milliseconds(Some(*runtime)), delays.count);
    out.text(&rule(113));
    out.formatted(format_args!("  TOTAL:                |{runtime:>11} ms |{count:9} |\n"));
    out.text(&rule(51));
    if report.lost > 0 {
        out.text("  INFO: ").number(report.lost).text(" lost events\n");
    }
    if delays.unknown > 0 {
        out.text("  INFO: ").number(delays.unknown);
        out.text(" delays are not counted, because the recording lacks their start\n");
    }
    if count > 0 {
        out.text("\n  All delays:");
        for (percent, delay) in PERCENTILES.iter().zip(percentiles) {
            out.formatted(format_args!("  p{percent} {} ms", milliseconds(*delay)));
        }
        histogram(out.text("\n\n"), &report.histogram);
    }
    out.text("\n");
}

fn entry_line(out: &mut Vec<u8>, entry: &Entry) {
    let Entry { task, task_count, runtime, delays, percentiles } = entry;
    out.column(24, |out| {
        out.text("  ").name(&task.name);
        match task_count {
            1 => out.formatted(format_args!(":{} ", task.tid)),
            _ => out.formatted(format_args!(":({task_count}) ")),
        }
    });
    let (start, end) = match delays.max {
        Some((max, end)) => (Seconds(end - max).to_string(), Seconds(end).to_string()),
        None => ("-".into(), "-".into()),
    };
    out.formatted(format_args!(
        "|{:>11} ms |{:9} | avg:{:>8} ms | max:{:>8} ms | max start: {start:>12} s | max end: {end:>12} s",
        milliseconds(Some(*runtime)),
        delays.count,
        milliseconds(delays.mean()),
        milliseconds(delays.max.map(|(max, _)| max)),
    ));
    for (percent, delay) in PERCENTILES.iter().zip(percentiles) {
        out.formatted(format_args!(" | p{percent}:{:>8} ms", milliseconds(*delay)));
    }
    out.text("\n");
}

fn histogram(out: &mut Vec<u8>, counts: &[u64]) {
    let tallest = counts.iter().copied().max().unwrap_or(0).max(1);
    out.formatted(format_args!("  {:>20}  {:>10}\n", "Delay (usec)", "Count"));
    for (low, high, count) in buckets(counts) {
        // Rounded up, because the rare long delay is the one to see.
        let bar = "#".repeat((count * BAR_WIDTH).div_ceil(tallest) as usize);
        let line = format!("  {low:>8} .. {high:<8}  {count:>10}  {bar}");
        out.text(line.trim_end()).text("\n");
    }
}

/// Each bucket's bounds in microseconds and its count, from the first that is not empty.
fn buckets(counts: &[u64]) -> impl Iterator<Item = (u64, u64, u64)> {
    let all = counts.iter().enumerate().map(|(n, &count)| (1 << n >> 1, 1 << n, count));
    all.skip_while(|&(_, _, count)| count == 0)
}

fn milliseconds(nanoseconds: Option<u64>) -> String {
    nanoseconds.map_or("-".into(), |nanoseconds| format!("{:.3}", nanoseconds as f64 / 1e6))
}

/// One line for each entry of the table, and one for all together.
pub fn latency_json(out: &mut Vec<u8>, report: &Report) {
    for entry in &report.entries {
        let single = (entry.task_count == 1).then_some(&entry.task);
        let mut line = entry_json(entry);
        line["comm"] = json!((!entry.task.name.is_empty()).then(|| entry.task.name.text()));
        line["tid"] = json!(single.map(|task| task.tid));
        line["pid"] = json!(single.and_then(|task| task.pid));
        out.json(&line).text("\n");
    }
    let mut line = entry_json(&report.total);
    line["summary"] = json!("total");
    line["lost"] = json!(report.lost);
    line["histogram"] = buckets(&report.histogram)
        .map(|(_, high, count)| json!({ "below_ns": high.saturating_mul(1000), "count": count }))
        .collect();
    out.json(&line).text("\n");
}

fn entry_json(Entry { task_count, runtime, delays, percentiles, .. }: &Entry) -> serde_json::Value {
    let mut line = json!({
        "tasks": task_count, "run_ns": runtime,
        "count": delays.count, "unknown_delays": delays.unknown,
        "avg_delay_ns": delays.mean(), "max_delay_ns": delays.max.map(|(max, _)| max),
        "max_start_ns": delays.max.map(|(max, end)| end - max),
        "max_end_ns": delays.max.map(|(_, end)| end),
    });
    for (percent, delay) in PERCENTILES.iter().zip(percentiles) {
        line[format!("p{percent}_delay_ns")] = json!(delay);
    }
    line
}
