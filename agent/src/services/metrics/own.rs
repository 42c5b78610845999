//! What the agent itself costs and loses.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use runlag_capture::{Capture, Cause, Totals};
use rustix::time::{ClockId, clock_gettime};

use super::family::Family;
use crate::services::blame::BlameService;
use crate::services::incidents::IncidentService;
use crate::services::pods::Pods;
use crate::services::reports::ReportService;
use crate::services::tracer::Tracer;
use crate::support::logging;

/// Counted by the agent's servers.
#[derive(Default)]
pub struct ServerCounters {
    pub clients: AtomicU64,
    /// Records that were overwritten before a client had taken them.
    pub lost_records: AtomicU64,
    pub dropped_connections: AtomicU64,
}

/// What the metrics are read from.
pub struct Sources {
    pub capture: Arc<Capture>,
    pub incidents: Arc<IncidentService>,
    pub blame: Option<Arc<BlameService>>,
    pub reports: Option<Arc<ReportService>>,
    pub tracer: Arc<Tracer>,
    pub pods: Arc<Pods>,
    pub counters: Arc<ServerCounters>,
}

pub fn families(sources: &Sources, totals: &Totals, started: SystemTime) -> Vec<Family> {
    let Sources { capture, incidents, pods, counters, .. } = sources;
    let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
    let traced = sources.tracer.counts();
    let rate_limited = |stage| if stage == "incident" { read(&incidents.rate_limited) } else { 0 };
    let losses =
        totals.lost.iter().map(|&(stage, count)| (stage, count + rate_limited(stage))).chain([
            ("hwtrace_bytes", traced.dropped_bytes),
            ("hwtrace_records", traced.lost_records),
            ("hwtrace_calls", traced.lost_calls),
            ("store", read(&incidents.unsaved)),
            ("slow_client", read(&counters.lost_records)),
            ("connection", read(&counters.dropped_connections)),
        ]);
    let reports = sources.reports.as_ref();
    let reported = reports.map(|reports| reports.counts());
    let report_losses = [
        ("report", reported.map(|counts| counts.dropped)),
        ("report_rate", reports.map(|reports| read(&reports.rate_limited))),
        ("log", logging::dropped_messages()),
    ];
    let losses =
        losses.chain(report_losses.into_iter().filter_map(|(it, count)| Some((it, count?))));
    let cpu_time = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).ok();
    let counter = |name, help, value: Option<f64>| match value {
        Some(value) => Family::new(name, help).counter(&[], value),
        None => Family::new(name, help),
    };
    let gauge = |name, help, value: Option<u64>| match value {
        Some(value) => Family::new(name, help).gauge(&[], value as f64),
        None => Family::new(name, help),
    };
    let seconds = |time: Duration| time.as_secs_f64();
    let started = started.duration_since(SystemTime::UNIX_EPOCH).ok().map(|time| time.as_secs());
    let descriptors = fs::read_dir("/proc/self/fd").ok().map(|open| open.count() as u64);
    vec![
        losses.fold(
            Family::new("runlag_lost_total", "Everything dropped or not measured, by stage."),
            |family, (stage, count)| family.counter(&[("stage", stage)], count as f64),
        ),
        Cause::ALL.iter().zip(&incidents.counts).fold(
            Family::new("runlag_incidents_total", "Long delays that were captured, by main cause."),
            |family, (cause, count)| family.counter(&[("cause", cause.name())], read(count) as f64),
        ),
        incidents.sampler.counts.by_name().into_iter().fold(
            Family::new(
                "runlag_stack_samples_total",
                "Samples during delays, by how far they were unwound.",
            ),
            |family, (stack, count)| family.counter(&[("stack", stack)], read(count) as f64),
        ),
        Family::new("runlag_build_info", "The agent's version.")
            .gauge(&[("version", env!("CARGO_PKG_VERSION"))], 1.0),
        gauge("runlag_clients", "Commands connected to the socket.", Some(read(&counters.clients))),
        gauge("runlag_bpf_map_bytes", "Memory shared with the kernel.", Some(capture.map_bytes())),
        counter(
            "runlag_bpf_run_seconds_total",
            "Time in the eBPF programs.",
            capture.program_time().map(seconds),
        ),
        counter(
            "runlag_blame_cpu_seconds_total",
            "The CPU time of accounting for delay by blocker and stack.",
            sources.blame.as_ref().map(|blame| read(&blame.cpu_ns) as f64 / 1e9),
        ),
        counter(
            "runlag_reports_total",
            "Lines written to the report log.",
            reported.map(|counts| counts.written as f64),
        ),
        counter(
            "runlag_report_bytes_total",
            "Bytes written to the report log.",
            reported.map(|counts| counts.written_bytes as f64),
        ),
        gauge(
            "runlag_pod_watch_up",
            "Whether pods' names are being followed.",
            pods.is_watched.then(|| pods.is_up.load(Ordering::Relaxed).into()),
        ),
        counter(
            "runlag_pod_watch_failures_total",
            "Failed lists and watches of pods.",
            pods.is_watched.then(|| read(&pods.failures) as f64),
        ),
        counter(
            "process_cpu_seconds_total",
            "The agent's user and system CPU time.",
            cpu_time.map(seconds),
        ),
        gauge(
            "process_resident_memory_bytes",
            "Resident memory, with the maps that it has read.",
            resident_bytes(),
        ),
        gauge("process_open_fds", "Open file descriptors.", descriptors),
        gauge("process_start_time_seconds", "When the agent started, in Unix time.", started),
    ]
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
