//! `runlag catch`: waits for one slow call, and saves it as an incident.
//!
//! The probes are always this process's own, so the kernel decides whom the user may probe. The
//! agent is only handed the finished incident.

mod code;
mod generated;
mod monitor;
mod open_calls;
mod overhead;
mod probes;
mod process;
mod sleeps;
mod stacks;
mod summary;
mod target;
mod tree;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::builder::NonEmptyStringValueParser;
use runlag_api::client;
use runlag_api::protocol::Call;
use runlag_capture::{Capture, Collect, host};
use runlag_host::CgroupLevel;
use runlag_incident::{DEFAULT_STATE_DIR, Incident, IncidentKind};
use signal_hook::consts::SIGTSTP;

use self::monitor::CallMonitor;
use self::target::Target;
use self::tree::TreeRecorder;
use super::interrupt::Interrupt;
use super::source::{self, Source};
use crate::services::incidents::{Analyzer, LocalStore, Processes, Sampler};

#[derive(clap::Args)]
pub struct Args {
    /// The id of the process, or of any of its threads
    #[arg(short, long, value_name = "N")]
    pid: u32,
    /// A function of the program or its libraries: a symbol, or a name such as shop::Cart::total
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    function: String,
    /// Report the first call that takes longer than this, such as 20ms
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    slower_than: Duration,
    /// Give up after this long, such as 10m [default: at Ctrl-C, or when the process ends]
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Remove the probes and stop if they cost the process more than this share of one core
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = parse_percent)]
    max_overhead: f64,
    /// Time calls by replacing their return address. This can crash or corrupt a program that uses
    /// exceptions or coroutines
    #[arg(long)]
    return_probe: bool,
    #[command(flatten)]
    source: Source,
    /// Save the incident here instead of sending it to an agent [default with no agent:
    /// /var/lib/runlag]
    #[arg(long, value_name = "DIR", conflicts_with = "socket")]
    state_dir: Option<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

fn parse_percent(text: &str) -> Result<f64> {
    match text.strip_suffix('%').unwrap_or(text).parse::<f64>() {
        Ok(percent) if percent > 0.0 && percent.is_finite() => Ok(percent),
        _ => bail!("give a percentage above zero, such as 20; 200 is two cores"),
    }
}

pub fn run(args: &Args) -> Result<()> {
    host::check_privileges().context("catch needs privileges of its own, even beside an agent")?;
    let interrupt = Interrupt::catch(Duration::from_secs(30))?;
    // Ctrl-Z ends the command too: while suspended, it could not limit the probes' cost.
    let is_suspended = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTSTP, is_suspended.clone())?;
    let target = Target::find(args.pid, &args.function, args.return_probe)?;
    let has_agent = args.state_dir.is_none() && args.source.has_agent()?;
    let standalone = if has_agent { None } else { Some(Standalone::start(args)?) };

    let recorder = TreeRecorder::start(&args.source, target.process.pid.get(), args.slower_than);
    let mut monitor = CallMonitor::start(target, args.slower_than, args.max_overhead)?;
    let Target { function, file, .. } = monitor.target();
    let limit = humantime::format_duration(args.slower_than);
    log::info!("waiting for a call of {function} in {file} slower than {limit}");
    if let Err(why) = &recorder {
        log::info!("there will be no call tree: {why:#}");
    }
    let (start, mut collected_at) = (Instant::now(), Instant::now());
    let mut wait = || {
        monitor.wait(|| {
            if let Some(standalone) = &standalone
                && collected_at.elapsed() > Capture::UPKEEP_INTERVAL
            {
                let _ = standalone.capture.collect_cgroups(Collect::Removed);
                collected_at = Instant::now();
            }
            let is_late = args.duration.is_some_and(|duration| start.elapsed() >= duration);
            is_late || interrupt.has_come() || is_suspended.load(Ordering::Relaxed)
        })
    };
    let mut incident = match &standalone {
        Some(standalone) => standalone.sampler.run_during(Some(&standalone.capture), wait)?,
        None => wait()?,
    };

    if let (Ok(recorder), IncidentKind::SlowCall(call)) = (recorder, &mut incident.kind) {
        match recorder
            .tree(incident.task.tid, incident.time_ns - incident.duration_ns..incident.time_ns)
        {
            Ok(tree) => call.tree = tree,
            Err(why) => log::warn!("there is no call tree: {why:#}"),
        }
    }

    // The incident is printed even if it cannot be saved.
    let kept = match &standalone {
        Some(standalone) => standalone.keep(&mut incident),
        None => send_to_agent(&args.source, &incident).map(|kept| incident = kept),
    };
    let text =
        if args.json { serde_json::to_string(&incident)? + "\n" } else { incident.to_string() };
    let printed = io::stdout().write_all(text.as_bytes());
    kept.context("the incident was not saved")?;
    Ok(printed?)
}

fn send_to_agent(source: &Source, incident: &Incident) -> Result<Incident> {
    let agent = client::connect(&source.socket)?
        .context("the agent has stopped; --state-dir saves incidents without one")?;
    Ok(client::call(agent, &Call::Keep(incident.clone().into()))?.0)
}

struct Standalone {
    capture: Capture,
    sampler: Arc<Sampler>,
    store: LocalStore,
}

impl Standalone {
    fn start(args: &Args) -> Result<Self> {
        if args.state_dir.is_none() {
            let socket = args.source.socket.display();
            log::info!(
                "no agent is listening on {socket}; the incident goes to {DEFAULT_STATE_DIR}"
            );
        }
        let store =
            LocalStore::open(args.state_dir.as_deref().unwrap_or(DEFAULT_STATE_DIR.as_ref()))?;
        let capture = Capture::attach(&source::standalone_settings())?;
        let sampler = Arc::new(Sampler::new(source::STANDALONE_SAMPLE_RATE));
        // Before the first call is timed. Without the privilege, the incident names no functions.
        let _ = sampler.follow_cpus(&capture);
        Ok(Self { capture, sampler, store })
    }

    fn keep(&self, incident: &mut Incident) -> Result<()> {
        let analyzer = Analyzer { capture: &self.capture, level: CgroupLevel::Workload };
        let events = analyzer.complete(incident, &mut Processes::new(self.sampler.clone()))?;
        self.store.keep(incident, &events)
    }
}
