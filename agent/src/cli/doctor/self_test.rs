//! `doctor --self-test`: traces a child whose calls are known, and compares.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runlag_api::Selection;
use runlag_api::hardware_trace::{CallRow, Hardware, TraceRequest};
use runlag_pmu::Spec;

use crate::cli::source::Source;
use crate::cli::traced_calls::follow;

const OUTER_CALLS: usize = 10;
const INNER_CALLS: usize = 7;
const SLEEP: Duration = Duration::from_millis(2);
/// How far the trace's clock may be from the workload's.
const TOLERANCE_NS: u64 = 100_000;
const TIMEOUT: Duration = Duration::from_secs(60);

#[inline(never)]
fn known_inner(number: usize) -> usize {
    black_box(number ^ 0x5e1f)
}

#[inline(never)]
fn known_outer() {
    for number in 0..black_box(INNER_CALLS) {
        black_box(known_inner(number));
    }
    std::thread::sleep(SLEEP);
    black_box(());
}

/// Waits for a byte, runs the outer calls, writes when each began and ended, and waits for the end.
pub fn be_workload() -> Result<()> {
    // Of a few readings of both clocks, the pair that is closest together.
    let pair = |_| (runlag_capture::host::now(), Instant::now());
    let origin = Instant::now();
    let lag = |(ns, time): &(u64, Instant)| (*time - origin).as_nanos() as i128 - i128::from(*ns);
    let (zero_ns, zero) = (0..8).map(pair).min_by_key(lag).context("no clock")?;
    io::stdin().read_exact(&mut [0])?;
    let spans = [(); OUTER_CALLS].map(|()| {
        let start = Instant::now();
        known_outer();
        [start, Instant::now()]
    });
    let times = spans.as_flattened().iter().map(|time| zero_ns + (*time - zero).as_nanos() as u64);
    io::stdout().write_all(&Vec::from_iter(times.flat_map(u64::to_le_bytes)))?;
    io::stdout().flush()?;
    Ok(io::stdin().read(&mut [0]).map(drop)?)
}

pub fn run(source: &Source, events: &[Spec]) -> Result<String> {
    let mut command = Command::new("/proc/self/exe");
    command.args(["doctor", "--self-test-workload"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot start the workload")?;
    let request = TraceRequest {
        selection: Selection { pid: vec![child.id()], ..Selection::default() },
        functions: vec!["*self_test::known_*".into()],
        shortest_ns: 0,
        hardware: Hardware { events: events.to_vec(), ..Hardware::default() },
    };
    let pipes = child.stdin.take().zip(child.stdout.take());
    let outcome = follow(source, request, |mut stream| {
        let (mut input, mut output) = pipes.context("the workload has no pipes")?;
        input.write_all(b"\n").map_err(|_| anyhow::anyhow!("the workload has died"))?;
        let mut times = [[0; 8]; 2 * OUTER_CALLS];
        output.read_exact(times.as_flattened_mut()).context("the workload has died")?;
        let times = times.map(u64::from_le_bytes);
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
    });
    let _ = child.kill();
    child.wait()?;
    outcome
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
