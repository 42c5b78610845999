//! `--functions`: a row for each function, those with the most time of their own first.

use std::cmp::Reverse;

use runlag_decode::{Clock, FunctionTimes, Profile};
use runlag_sched::print::Put;
use runlag_symbols::UNKNOWN;

use super::labels::PutTrace;
use super::names::Names;

const TIMES: [&str; 6] = ["total", "self", "p50", "p99", "max", "off_cpu"];
const WIDTH: usize = 14;

fn times(row: &FunctionTimes) -> [Option<u64>; 6] {
    [Some(row.total), Some(row.own), row.p50, row.p99, row.max, Some(row.off_cpu)]
}

/// Says whether there was anything to print.
pub fn print(
    out: &mut Vec<u8>,
    profile: &Profile,
    names: &Names,
    threads: usize,
    clock: Clock,
    is_json: bool,
) -> bool {
    let rows = profile.functions();
    let names = names.all_functions(&Vec::from_iter(rows.iter().map(|row| row.function)), threads);
    let mut rows = Vec::from_iter(rows.into_iter().zip(names));
    // Every column takes part, as two static functions can have the same name.
    rows.sort_unstable_by(|a, b| {
        let [a, b] = [a, b].map(|(row, name)| {
            (Reverse((row.own, row.count)), &name.name, name.image, times(row), row.partial)
        });
        a.cmp(&b)
    });
    if !is_json && !rows.is_empty() {
        let unit = if clock == Clock::Relative { "ticks" } else { "us" };
        out.formatted(format_args!("{:>10}", "count"));
        for name in TIMES {
            out.formatted(format_args!(" {:>WIDTH$}", format!("{name}_{unit}")));
        }
        out.text(" partial  function\n");
    }
    for (row, name) in &rows {
        if is_json {
            out.text("{").text(&name.json[1..]).text(",\"count\":").number(row.count);
            for (name, time) in TIMES.into_iter().zip(times(row)) {
                out.json_time(name, clock, time);
            }
            out.text(",\"partial\":").number(row.partial).text("}\n");
        } else {
            out.aligned(row.count, 10);
            for time in times(row) {
                out.text(" ").duration(clock, time, WIDTH);
            }
            out.text(" ").aligned(row.partial, 7).text("  ").text(&name.name);
            out.text(" (").text(name.image.unwrap_or(UNKNOWN)).text(")\n");
        }
    }
    !rows.is_empty()
}
