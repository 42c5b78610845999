//! `runlag catch`: waits for one slow call, and keeps its story as an incident.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use runlag_capture::{Capture, Collect, host};

use crate::catch::Trap;
use crate::catch::target::Target;
use crate::catch::tree::Follower;
use crate::incidents::deposit::LocalStore;
use crate::incidents::story::Story;
use crate::incidents::{DEFAULT_STATE_DIR, Inquiry, Processes};
use crate::interrupt::Interrupt;
use crate::live::protocol::Call;
use crate::live::{self, Source};
use crate::metrics::CgroupLevel;

#[derive(clap::Args)]
pub struct Args {
    /// The process, as this pid namespace numbers it
    #[arg(short, long, value_name = "N")]
    pid: u32,
    /// A function of the program or its libraries: a symbol, or a name such as shop::Cart::total
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    function: String,
    /// The first call that takes longer than this, such as 20ms, is caught
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    slower_than: Duration,
    /// Give up after this long, such as 10m [default: at Ctrl-C, or when the process ends]
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Follow tail calls with a return probe, even though an exception would then crash the process
    #[arg(long)]
    return_probe: bool,
    #[command(flatten)]
    source: Source,
    /// Keep the incident here instead of asking an agent [default with no agent: /var/lib/runlag]
    #[arg(long, value_name = "DIR", conflicts_with = "socket")]
    state_dir: Option<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    host::check_privileges().context("catch sets its probes itself, even beside an agent")?;
    let interrupt = Interrupt::catch(Duration::from_secs(30))?;
    let target = Target::find(args.pid, &args.function, args.return_probe)?;
    let has_agent = args.state_dir.is_none() && args.source.has_agent()?;
    let standalone = if has_agent { None } else { Some(Standalone::start(args)?) };

    let follower = Follower::start(&args.source, target.pid.get(), args.slower_than);
    let mut trap = Trap::set(&target, args.slower_than)?;
    let limit = humantime::format_duration(args.slower_than);
    log::info!("waiting for a call of {} in {} slower than {limit}", target.function, target.file);
    let follower = follower.inspect_err(|why| log::info!("there will be no call tree: {why:#}"));
    let (start, mut upkept_at) = (Instant::now(), Instant::now());
    let mut story = trap.wait(|| {
        if upkept_at.elapsed() > Capture::UPKEEP_INTERVAL {
            standalone.iter().for_each(|it| _ = it.capture.collect_cgroups(Collect::Removed));
            upkept_at = Instant::now();
        }
        let is_late = args.duration.is_some_and(|duration| start.elapsed() >= duration);
        (is_late || interrupt.has_come()).then(|| format!("no call was slower than {limit}"))
    })?;

    if let (Ok(follower), Some(call)) = (follower, &mut story.call) {
        let tree = follower.tree(story.task.tid, story.time_ns - story.delay_ns..story.time_ns);
        call.tree =
            tree.inspect_err(|why| log::warn!("there is no call tree: {why:#}")).ok().flatten();
    }

    // The story is printed even if it cannot be kept.
    let kept = match &standalone {
        Some(standalone) => standalone.keep(&mut story),
        None => hand_over(&args.source, &story).map(|kept| story = kept),
    };
    let text = if args.json { serde_json::to_string(&story)? + "\n" } else { story.to_string() };
    let printed = io::stdout().write_all(text.as_bytes());
    kept.context("the incident was not kept")?;
    Ok(printed?)
}

fn hand_over(source: &Source, story: &Story) -> Result<Story> {
    let agent = live::connect(&source.socket)?.context("the agent stopped")?;
    Ok(live::call(agent, &Call::Keep(story.clone().into()))?.0)
}

struct Standalone {
    capture: Capture,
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
        let capture = Capture::attach(&live::standalone_settings())?;
        // Without the privilege to sample, the story has no functions.
        let _ = capture.sample_stacks(live::STANDALONE_SAMPLE_RATE);
        Ok(Self { capture, store })
    }

    fn keep(&self, story: &mut Story) -> Result<()> {
        let inquiry = Inquiry { capture: &self.capture, level: CgroupLevel::Workload };
        let events = inquiry.complete(story, &mut Processes::new())?;
        self.store.keep(story, &events)
    }
}
