//! What `doctor` says of the trace hardware.

use std::fs::File;
use std::io::Read;

use runlag_capture::host;
use runlag_pmu::{Hardware, Plan, Session, Setup, Spec};

use crate::services::tracer;

/// A check's name, and what it found: something good, or something missing.
type Finding = (&'static str, Result<String, String>);

pub fn check(events: &[Spec]) -> Vec<Finding> {
    let plan = match tracer::plan(events) {
        Ok(plan) => plan,
        Err(error) => return vec![("hw_trace", Err(format!("{error:#}")))],
    };
    let mut findings =
        vec![("hw_trace", Ok(format!("{}/{}/", plan.pmu.kind.name(), plan.terms())))];
    findings.extend(match &plan.hardware {
        Hardware::Intel(_) => vec![("trace_features", Ok(intel_features(&plan)))],
        Hardware::CoreSight(coresight) => {
            let mut kinds = Vec::from_iter(coresight.units.values().map(|unit| unit.kind.name()));
            kinds.sort_unstable();
            let units =
                kinds.chunk_by(|one, next| one == next).map(|it| format!("{} {}", it.len(), it[0]));
            let sinks = plan.pmu.list("sinks").join(", ");
            let sinks = if coresight.shares_sink {
                Err(format!("{sinks}; tracing stops to read a shared sink, which cuts long calls"))
            } else {
                Ok(format!("{sinks}; each CPU has its own"))
            };
            vec![("trace_units", Ok(Vec::from_iter(units).join(", "))), ("trace_sinks", sinks)]
        }
    });
    let time = plan.timing_problem().map(|why| format!("calls cannot be timed: {why}"));
    let filters = match plan.pmu.text("nr_addr_filters").filter(|count| count != "0") {
        Some(count) => Ok(format!("{count} address filters")),
        None => Err("no address filters".into()),
    };
    let setup = Setup { aux_bytes: 1, ..Setup::default() };
    let access = Session::open(&plan, &setup, host::now).and_then(|mut session| {
        session.resume()?;
        session.pause()?;
        Ok(format!("tracing starts on {} CPUs", session.description().cpus.len()))
    });
    let kcore = File::open("/proc/kcore").and_then(|mut kcore| kcore.read(&mut [0]));
    let kcore =
        kcore.map_err(|error| format!("kernel code cannot be decoded: /proc/kcore: {error}"));
    findings.extend([
        ("trace_time", time.map_or(Ok("calls can be timed on the kernel's clock".into()), Err)),
        ("trace_filters", filters),
        ("trace_access", access.map_err(|error| error.to_string())),
        ("trace_kernel", kcore.map(|_| "the kernel's code can be read".into())),
    ]);
    findings
}

fn intel_features(plan: &Plan) -> String {
    let caps = [
        "mtc",
        "psb_cyc",
        "ip_filtering",
        "ptwrite",
        "power_event_trace",
        "event_trace",
        "tnt_disable",
    ];
    let (has, lacks): (Vec<_>, Vec<_>) =
        caps.into_iter().partition(|cap| plan.pmu.hex(&format!("caps/{cap}")) > Some(0));
    let list = |caps: Vec<&str>| if caps.is_empty() { "none".into() } else { caps.join(", ") };
    format!("has {}; lacks {}", list(has), list(lacks))
}
