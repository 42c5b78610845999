//! `runlag doctor`: what this host supports, and how to fix what is missing.

mod self_test;
mod trace_hardware;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use runlag_api::client;
use runlag_api::protocol::{Call, Request, Span, StreamInfo};
use runlag_capture::{Capture, Settings, host};
use runlag_host::tier::TierStatus;
use serde::Serialize;

use self::self_test::Direct;
use super::source::Source;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Print a JSON object per check
    #[arg(long)]
    json: bool,
    /// Also trace a known workload with the trace hardware, and check the decoded calls
    #[arg(long)]
    self_test: bool,
    /// Write the self-test's findings and trace to one file, for a bug report; it holds nothing about other processes
    #[arg(long, value_name = "FILE", requires = "self_test")]
    report: Option<PathBuf>,
    /// Run as the self-test's workload
    #[arg(long, hide = true)]
    self_test_workload: bool,
    /// The trace event to check, in perf's syntax [default: intel_pt//u or cs_etm//u]
    #[arg(long, value_name = "EVENT")]
    hw_trace_event: Vec<runlag_pmu::Spec>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// runlag works, with less than it could.
    Warn,
    /// The agent cannot run, or does not answer.
    Fail,
    /// Not tried, because of an earlier failure.
    Skip,
}

type Finding = (Status, String);

#[derive(Serialize)]
struct Check {
    check: &'static str,
    status: Status,
    detail: String,
}

impl std::fmt::Display for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let status = serde_json::to_value(self.status).unwrap_or_default();
        write!(f, "{:<5} {:<14} {}", status.as_str().unwrap_or(""), self.check, self.detail)
    }
}

pub fn run(args: &Args) -> Result<()> {
    if args.self_test_workload {
        return self_test::be_workload();
    }
    let agent = match agent(&args.source) {
        Err(error) if matches!(error.downcast_ref(), Some(runlag_api::Error::NoAnswer(_))) => {
            (Status::Fail, error.to_string())
        }
        outcome => or_warning(outcome),
    };
    let has_agent = agent.0 == Status::Ok;
    let agent_tier = has_agent.then(|| ("agent_tier", or_warning(agent_tier(&args.source))));
    let privileges = match host::check_privileges() {
        Err(runlag_capture::Error::Privileges(missing)) if has_agent => {
            (Status::Warn, format!("this process lacks {missing}, and so relies on the agent"))
        }
        outcome => required(outcome.map(|()| "CAP_BPF and CAP_PERFMON are held")),
    };
    let btf = required(host::check_btf().map(|()| host::BTF_PATH));
    let tracing = match (privileges.0, btf.0) {
        (Status::Ok, Status::Ok) => required(trace_briefly()),
        _ => (Status::Skip, "needs the privileges and BTF above".into()),
    };
    let checks = [
        ("kernel", kernel()),
        ("privileges", privileges),
        ("tier", tier(&TierStatus::of_this_process(None)?)),
        ("btf", btf),
        ("ebpf", tracing),
        ("cpus", required(cpus())),
        ("cgroups", required(cgroups())),
        ("clock", clock()),
        ("pid_namespace", pid_namespace()),
        ("kernel_names", or_warning(kernel_names())),
        ("agent", agent),
    ];
    let features = trace_hardware::check(&args.hw_trace_event).into_iter();
    let features = features.map(|(check, outcome)| match outcome {
        Ok(detail) => (check, (Status::Ok, detail)),
        Err(detail) => (check, (Status::Warn, detail)),
    });
    let (tests, direct) = if args.self_test { run_self_test(args) } else { (Vec::new(), None) };
    let (first_of_trace, first_test) = {
        let count = checks.len() + agent_tier.iter().len();
        (count, count + features.len())
    };
    let checks = checks.into_iter().chain(agent_tier).chain(features).chain(tests);
    let checks =
        Vec::from_iter(checks.map(|(check, (status, detail))| Check { check, status, detail }));

    let mut out = io::stdout().lock();
    for check in &checks {
        if args.json {
            writeln!(out, "{}", serde_json::to_string(check)?)?;
        } else {
            writeln!(out, "{check}")?;
        }
    }
    if let Some(path) = &args.report {
        let findings = Vec::from_iter(checks[first_of_trace..].iter().map(Check::to_string));
        let traced = direct.as_ref().and_then(|direct| direct.traced.as_ref());
        self_test::write_report(path, &findings.join("\n"), traced)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let (checks, tests) = checks.split_at(first_test);
    let failed = checks.iter().filter(|check| check.status == Status::Fail);
    let failed: Vec<_> = failed.map(|check| check.check).collect();
    ensure!(!failed.contains(&"agent"), "the agent does not answer");
    ensure!(failed.is_empty(), "the agent cannot run here; fix: {}", failed.join(", "));
    let has_passed = tests.iter().all(|test| test.status != Status::Fail);
    ensure!(has_passed, "hardware trace failed its self-test");
    Ok(())
}

/// The later parts run even if the first fails, which is when a report needs their trace.
fn run_self_test(args: &Args) -> (Vec<(&'static str, Finding)>, Option<Direct>) {
    let first = ("self_test", required(self_test::run(&args.source, &args.hw_trace_event)));
    let mut direct = Direct::new(&args.source, &args.hw_trace_event);
    let rest = match &mut direct {
        Ok(direct) => direct.run(),
        Err(error) => Direct::CHECKS.map(|_| (Status::Skip, format!("{error:#}"))),
    };
    (std::iter::once(first).chain(Direct::CHECKS.into_iter().zip(rest)).collect(), direct.ok())
}

fn required(outcome: Result<impl Into<String>, impl Into<anyhow::Error>>) -> Finding {
    match outcome {
        Ok(detail) => (Status::Ok, detail.into()),
        Err(error) => (Status::Fail, format!("{:#}", error.into())),
    }
}

fn or_warning(outcome: Result<Finding>) -> Finding {
    outcome.unwrap_or_else(|error| (Status::Warn, format!("{error:#}")))
}

fn tier(status: &TierStatus) -> Finding {
    (if status.is_below_wanted() { Status::Warn } else { Status::Ok }, status.to_string())
}

fn agent_tier(source: &Source) -> Result<Finding> {
    let agent = client::connect(&source.socket)?.context("the agent stopped")?;
    Ok(tier(&client::call(agent, &Call::Tier)?.0))
}

fn kernel_names() -> Result<Finding> {
    const SETTING: &str = "/proc/sys/kernel/kptr_restrict";
    let level = fs::read_to_string(SETTING).context(SETTING)?;
    ensure!(
        level.trim() != "2",
        "kernel.kptr_restrict is 2, which hides the kernel's functions from every tier; 1 shows \
         them to CAP_SYSLOG"
    );
    Ok((Status::Ok, "the stacks tier can name the kernel's functions".into()))
}

fn kernel() -> Finding {
    let system = rustix::system::uname();
    let (release, machine) =
        (system.release().to_string_lossy(), system.machine().to_string_lossy());
    (Status::Ok, format!("Linux {release} on {machine}"))
}

fn trace_briefly() -> Result<String> {
    let capture = Capture::attach(&Settings::default())?;
    // Our own sleep is a wakeup and a switch, however idle the host is.
    std::thread::sleep(Duration::from_millis(20));
    ensure!(capture.totals().delay.count() > 0, "the programs attach, but see no wakeups");
    Ok(format!("the programs attach and see events; maps take {} MiB", capture.map_bytes() >> 20))
}

fn cpus() -> Result<String> {
    let cpus = host::Cpus::read()?;
    Ok(format!("{} present; the flight recorder has room for {}", cpus.present, cpus.recorded()))
}

fn cgroups() -> Result<&'static str> {
    Ok(match host::cpu_hierarchy()? {
        0 => "tasks are grouped by their cgroup v2",
        _ => "tasks are grouped by the cpu controller's cgroup v1",
    })
}

fn clock() -> Finding {
    let source =
        fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    match source.as_deref().map(str::trim) {
        Ok(slow @ ("hpet" | "acpi_pm" | "jiffies" | "refined-jiffies")) => (
            Status::Warn,
            format!(
                "{slow} is slow or coarse, and is read at every switch; choose another with clocksource="
            ),
        ),
        Ok(source) => (Status::Ok, source.into()),
        Err(error) => (Status::Warn, format!("cannot read the clock source: {error}")),
    }
}

fn pid_namespace() -> Finding {
    if host::pid_namespace() == host::HOST_PID_NAMESPACE {
        return (Status::Ok, "the host's".into());
    }
    let detail = "a container's: --pid and --tid take its ids, and rows show the host's; run the \
                  agent in the host's pid namespace to serve other containers";
    (Status::Warn, detail.into())
}

fn agent(source: &Source) -> Result<Finding> {
    let socket = source.socket.display();
    let Some(agent) = client::connect(&source.socket)? else {
        return Ok((Status::Warn, format!("none on {socket}; start one with `runlag agent`")));
    };
    let everything = Call::Events(Request::new(Span::Past(Duration::MAX), None));
    let (info, _) = client::call::<StreamInfo>(agent, &everything)?;
    let reach = info.now.saturating_sub(info.start) as f64 / 1e9;
    let version = info.agent_version;
    Ok((
        Status::Ok,
        format!("runlag {version} on {socket}; its flight recorder goes back {reach:.1} s"),
    ))
}
