//! `doctor --self-test`: traces a child whose calls are known, and compares.

mod direct;
mod report;
mod workload;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use runlag_api::Selection;
use runlag_api::hardware_trace::{CallRow, Hardware, TraceRequest};
use runlag_pmu::Spec;

pub use self::direct::Direct;
pub use self::report::write_report;
pub use self::workload::be_workload;
use self::workload::{FUNCTIONS, INNER_CALLS, OUTER_CALLS, SLEEP, Workload};
use crate::cli::source::Source;
use crate::cli::traced_calls::follow;

/// How far the trace's clock may be from the workload's.
const TOLERANCE_NS: u64 = 100_000;
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn run(source: &Source, events: &[Spec]) -> Result<String> {
    let mut workload = Workload::start(std::process::Command::spawn)?;
    let request = TraceRequest {
        selection: Selection { pid: vec![workload.pid()], ..Selection::default() },
        functions: vec![FUNCTIONS.into()],
        shortest_ns: 0,
        hardware: Hardware { events: events.to_vec(), ..Hardware::default() },
    };
    follow(source, request, |mut stream| {
        let times = workload.make_calls()?;
        let end = times[2 * OUTER_CALLS - 1];
        let (mut calls, mut cut, mut bytes, started) = (Vec::new(), 0, 0, Instant::now());
        while let Some(batch) = stream.next_batch()? {
            calls.extend(batch.calls);
            (cut, bytes) = (cut + batch.cut, bytes + batch.decoded_bytes);
            if batch.until > end || started.elapsed() > TIMEOUT {
                break;
            }
        }
        ensure!(bytes > 0, "the hardware gave no trace");
        check(&calls, cut, times.as_chunks().0)
            .map(|found| format!("{found}, from {bytes} bytes of trace"))
    })
}

/// `spans` are the workload's own readings of the clock around each outer call.
fn check(calls: &[CallRow], cut: u64, spans: &[[u64; 2]]) -> Result<String> {
    let (outer, inner): (Vec<_>, Vec<_>) =
        calls.iter().partition(|it| it.function.ends_with("outer"));
    let counts = format!(
        "{} of {OUTER_CALLS} outer and {} of {} inner calls",
        outer.len(),
        inner.len(),
        OUTER_CALLS * INNER_CALLS
    );
    let is_exact = (outer.len(), inner.len()) == (OUTER_CALLS, OUTER_CALLS * INNER_CALLS);
    let is_possible =
        (1..=OUTER_CALLS).contains(&outer.len()) && inner.len() <= OUTER_CALLS * INNER_CALLS;
    ensure!(
        is_exact || cut > 0 && is_possible,
        "the trace shows {counts}, and {cut} calls with a gap in them"
    );
    for &call in &outer {
        let CallRow { time_ns: end, duration_ns, .. } = *call;
        let holds = |&[from, to]: &[u64; 2]| {
            from <= end - duration_ns + TOLERANCE_NS && end <= to + TOLERANCE_NS
        };
        ensure!(
            spans.iter().any(holds),
            "by the trace, a call ended at {end} ns, when none did: the clocks disagree"
        );
    }
    // A host that takes the CPU away can make a sleep end before it has begun.
    let has_slept =
        |it: &&CallRow| Duration::from_nanos(it.duration_ns - it.on_cpu_ns) >= SLEEP / 2;
    ensure!(outer.iter().any(has_slept), "calls slept for {SLEEP:?}, yet none was off its CPU");
    Ok(format!("{counts} decoded, at the right times"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(function: &str, time_ns: u64, on_cpu_ns: u64) -> CallRow {
        let json = serde_json::json!({
            "time_ns": time_ns, "cpu": 0, "tid": 1, "pid": 1, "dso": "", "function": function,
            "duration_ns": 2_500_000, "on_cpu_ns": on_cpu_ns,
        });
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn missing_calls_a_wrong_clock_and_a_missed_sleep_each_fail() {
        let spans = Vec::from_iter(
            (1..=OUTER_CALLS as u64).map(|it| [it * 10_000_000, it * 10_000_000 + 2_600_000]),
        );
        let outcome = |skip: usize, cut, shift: u64, on_cpu| {
            let outer = spans.iter().map(|[_, end]| call("known_outer", end + shift, on_cpu));
            let calls =
                outer.chain((0..OUTER_CALLS * INNER_CALLS).map(|_| call("known_inner", 0, 0)));
            check(&Vec::from_iter(calls.skip(skip)), cut, &spans).map_err(|error| error.to_string())
        };
        assert!(outcome(0, 0, 0, 1000).is_ok() && outcome(1, 1, 0, 1000).is_ok());
        assert!(outcome(1, 0, 0, 1000).unwrap_err().contains("9 of 10 outer"));
        assert!(outcome(0, 0, 500_000, 1000).unwrap_err().contains("clocks disagree"));
        assert!(outcome(0, 0, 0, 2_500_000).unwrap_err().contains("off its CPU"));
    }
}
