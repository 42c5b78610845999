//! `runlag tail --calls`: slow function calls as they return, from hardware trace.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use runlag_api::Selection;
use runlag_api::hardware_trace::{CallBatch, CallRow, TraceRequest};
use runlag_capture::host;

use crate::cli::exit::Usage;
use crate::cli::interrupt::Interrupt;
use crate::cli::source::Source;
use crate::cli::traced_calls;
use crate::services::tracer::HardwareArgs;

/// Without a pattern, there would be millions of rows a second.
const DEFAULT_SHORTEST: Duration = Duration::from_millis(1);
/// How long to wait at the end for the last calls, in case tracing is paused.
const GRACE_NS: u64 = 1_000_000_000;

#[derive(clap::Args)]
#[group(id = "call_flags")]
pub struct Args {
    /// Show function calls from hardware trace instead of scheduler events
    #[arg(long, conflicts_with = "min_delay")]
    pub calls: bool,
    /// Only functions that match, such as 'api::*' or 'malloc@libc*'; may be repeated
    #[arg(long, value_name = "PATTERN", requires = "calls")]
    function: Vec<String>,
    /// Only calls that take at least this long [default: 1ms, or 0s with --function]
    #[arg(long, value_name = "DUR", requires = "calls", value_parser = humantime::parse_duration)]
    min_duration: Option<Duration>,
    #[command(flatten)]
    hardware: HardwareArgs,
}

impl Args {
    pub fn check_unused(&self) -> Result<()> {
        if self.hardware != HardwareArgs::default() {
            bail!(Usage("the --hw-trace-* flags need --calls".into()));
        }
        Ok(())
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

pub fn run(
    args: Args,
    selection: Selection,
    duration: Option<Duration>,
    source: &Source,
    json: bool,
    interrupt: &Interrupt,
) -> Result<()> {
    let (functions, shortest) = match args.function {
        none if none.is_empty() => (vec!["*".into()], DEFAULT_SHORTEST),
        functions => (functions, Duration::ZERO),
    };
    let shortest_ns = nanoseconds(args.min_duration.unwrap_or(shortest));
    let request =
        TraceRequest { selection, functions, shortest_ns, hardware: args.hardware.into() };
    traced_calls::follow(source, request, |mut stream| {
        let end = host::now().saturating_add(duration.map_or(u64::MAX, nanoseconds));
        let (mut out, mut total, mut shown) =
            (io::BufWriter::new(io::stdout().lock()), CallBatch::default(), 0);
        if !json {
            writeln!(
                out,
                "{:>15} {:>5} {:<30} {:>10} {:>10} {:>10} {:>10}  function",
                "time", "cpu", "task[tid/pid]", "total ms", "on cpu", "waiting", "asleep"
            )?;
            out.flush()?;
        }
        while !interrupt.has_come()
            && total.until < end
            && host::now() < end.saturating_add(GRACE_NS)
        {
            let Some(batch) = stream.next_batch()? else {
                log::info!("the traced processes have ended");
                break;
            };
            batch.notes.iter().for_each(|note| log::warn!("{note}"));
            for call in batch.calls.iter().filter(|call| call.time_ns <= end) {
                write_call(&mut out, call, json)?;
                shown += 1;
            }
            match (batch.lost, json) {
                (0, _) => {}
                (lost, true) => writeln!(out, r#"{{"lost":{lost},"cpu":null}}"#)?,
                (lost, false) => {
                    writeln!(out, "lost {lost} calls, which came faster than they were read")?
                }
            }
            out.flush()?;
            total.until = total.until.max(batch.until);
            total.cut += batch.cut;
            total.errors += batch.errors;
            total.decoded_bytes += batch.decoded_bytes;
            total.dropped_bytes += batch.dropped_bytes;
        }
        summarise(&total, shown);
        Ok(())
    })
}

fn write_call(out: &mut impl Write, call: &CallRow, json: bool) -> io::Result<()> {
    if json {
        serde_json::to_writer(&mut *out, call)?;
        return writeln!(out);
    }
    let CallRow { time_ns, cpu, tid, pid, dso, function, .. } = call;
    let task = format!("{}[{tid}/{pid}]", call.comm.as_deref().unwrap_or("?"));
    let (seconds, micros) = (time_ns / 1_000_000_000, time_ns / 1000 % 1_000_000);
    write!(out, "{seconds:>8}.{micros:06} {cpu:>5} {task:<30}")?;
    for time in [Some(call.duration_ns), Some(call.on_cpu_ns), call.waiting_ns, call.asleep_ns] {
        match time {
            Some(time) => write!(out, " {:>10.3}", time as f64 / 1e6)?,
            None => write!(out, " {:>10}", "-")?,
        }
    }
    writeln!(out, "  {function} ({dso})")
}

fn summarise(total: &CallBatch, shown: u64) {
    let [decoded, dropped] = [total.decoded_bytes, total.dropped_bytes].map(bytesize::ByteSize);
    if total.cut + total.errors + total.dropped_bytes > 0 {
        let CallBatch { cut, errors, .. } = total;
        log::warn!(
            "{cut} calls are not shown because the trace has a gap in them; the trace had {errors} errors, and {dropped} of it arrived too fast to decode"
        );
    }
    match (shown, total.decoded_bytes) {
        (0, 0) => log::info!("there was no trace: none of the selected tasks ran"),
        (0, _) => {
            log::info!("no call in {decoded} of trace matched; an inlined function has no calls")
        }
        _ => {}
    }
}
