//! Hardware trace, and the functions that it times. The former's series are there on every host.

use runlag_capture::Distribution;

use super::family::{Family, seconds};
use crate::services::tracer::{ERROR_KINDS, Tracer};

pub fn families(tracer: &Tracer, bounds: &[u64]) -> Vec<Family> {
    let mut stats = tracer.stats();
    let counts = stats.counts;
    let family = |name: &str, help| Family::new(&format!("runlag_hwtrace_{name}"), help);
    let (source, mode) = (tracer.source.unwrap_or("none"), tracer.mode().to_string());
    let errors = ERROR_KINDS.iter().zip(counts.errors).fold(
        family("errors_total", "Gaps in the trace, and failures to start it."),
        |family, (kind, count)| family.counter(&[("kind", kind)], count as f64),
    );
    let mut durations = Family::new("runlag_function_duration_seconds", "A call's time on a CPU.");
    let mut off_cpu =
        Family::new("runlag_function_off_cpu_seconds_total", "Those calls' time off a CPU.");
    let mut cut =
        Family::new("runlag_function_cut_calls_total", "Calls that a gap or a window's edge cut.");
    for it in &stats.functions {
        let labels @ [dso, function] = [("dso", &*it.name.dso), ("function", &*it.name.function)];
        let observed = Distribution { counts: it.counts.clone(), sum_ns: it.on_cpu_ns.into() };
        durations = durations.histogram(&labels, bounds, &observed);
        for (state, time) in
            [("waiting", it.waiting_ns), ("asleep", it.asleep_ns), ("unknown", it.unknown_ns)]
        {
            off_cpu = off_cpu.counter(&[dso, function, ("state", state)], seconds(time));
        }
        cut = cut.counter(&labels, it.cut as f64);
    }
    vec![
        family("info", "The trace hardware, and the mode in force.")
            .gauge(&[("source", source), ("mode", &mode)], 1.0),
        family("active", "Whether the agent holds the trace hardware.")
            .gauge(&[], counts.is_active.into()),
        family("bytes_total", "Trace that was read for decoding.")
            .counter(&[], counts.bytes as f64),
        family("backlog_bytes", "Trace that has been read and is being decoded.")
            .gauge(&[], counts.backlog_bytes as f64),
        family("instructions_total", "Instructions that were decoded.")
            .counter(&[], counts.instructions as f64),
        family("traced_seconds_total", "Time that was traced, averaged over the CPUs in scope.")
            .counter(&[], counts.traced.as_secs_f64()),
        family("traced_ratio", "The share of the last minute or so that was traced.")
            .gauge(&[], stats.traced_share()),
        family("cpu_seconds_total", "The agent's CPU time for hardware trace.")
            .counter(&[], counts.cpu_time.as_secs_f64()),
        errors,
        durations,
        off_cpu,
        cut,
    ]
}
