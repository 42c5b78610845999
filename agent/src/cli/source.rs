//! The flight recorder's events, from a running agent or, with none, from programs of our own.

use std::io::BufReader;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use runlag_api::protocol::{Batch, Call, Request, Span, StreamInfo};
use runlag_api::{Connection, DEFAULT_SOCKET, Selection, Unmatched, client, protocol};
use runlag_capture::{Capture, Collect, Settings};
use runlag_host::CgroupLevel;

use crate::services::events::inventory;
use crate::services::events::subscription::Subscription;

/// In hertz. A command is short-lived, and so can afford more than an agent.
pub const STANDALONE_SAMPLE_RATE: u32 = 99;

#[derive(clap::Args)]
pub struct Source {
    /// The agent's socket
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
}

pub struct EventStream<'a> {
    pub info: StreamInfo,
    origin: Origin<'a>,
    is_finished: bool,
}

enum Origin<'a> {
    Agent(BufReader<Connection>),
    Standalone { capture: &'a Capture, subscription: Box<Subscription<'a>>, upkept_at: Instant },
}

impl Source {
    /// Whether an agent listens. Fails if one does, and does not answer.
    pub fn has_agent(&self) -> Result<bool> {
        let Some(agent) = client::connect(&self.socket)? else { return Ok(false) };
        client::call::<()>(agent, &Call::Ping)?;
        Ok(true)
    }

    /// Looks up the pods that a selection names, and warns of each other selector that matches
    /// nothing. That is no error, because the task may be about to start. Returns the warnings.
    pub fn resolve(&self, selection: &mut Selection) -> Result<Vec<String>> {
        if !selection.pod.is_empty() {
            let agent = client::connect(&self.socket)?.with_context(|| {
                format!("--pod needs an agent, and none is listening on {}", self.socket.display())
            })?;
            selection.pod_uids = client::call(agent, &Call::FindPods(selection.pod.clone()))?.0;
        }
        let mut unmatched = Unmatched::new(&Selection { pod: Vec::new(), ..selection.clone() });
        inventory::look_locally(&mut unmatched);
        if !unmatched.is_empty()
            && let Some(agent) = client::connect(&self.socket)?
        {
            let pid_namespace = runlag_capture::host::pid_namespace();
            unmatched = client::call(agent, &Call::Match { unmatched, pid_namespace })?.0;
        }
        let warnings = unmatched.messages("on this host now");
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(warnings)
    }

    /// Gives `consume` the events that `request` asks for.
    pub fn with_events<T>(
        &self,
        request: Request,
        consume: impl FnOnce(EventStream) -> Result<T>,
    ) -> Result<T> {
        if let Some(agent) = client::connect(&self.socket)? {
            let (info, agent) = client::call(agent, &Call::Events(request))?;
            return consume(EventStream { info, origin: Origin::Agent(agent), is_finished: false });
        }
        let no_agent = format!("no agent is listening on {}", self.socket.display());
        if let Span::Past(_) = request.span {
            bail!(
                "{no_agent}, so there are no past events; start `runlag agent`, or give --socket"
            );
        }
        let capture = Capture::attach(&standalone_settings()).context(no_agent.clone())?;
        log::info!("{no_agent}; tracing standalone");
        let (info, subscription) = Subscription::open(&capture, request)?;
        let (subscription, upkept_at) = (Box::new(subscription), Instant::now());
        let origin = Origin::Standalone { capture: &capture, subscription, upkept_at };
        consume(EventStream { info, origin, is_finished: false })
    }
}

/// Cgroups are grouped as an agent groups them by default.
pub fn standalone_settings() -> Settings {
    let group_of = |path: &[u8]| CgroupLevel::Workload.group(path);
    Settings { group_of: Some(std::sync::Arc::new(group_of)), ..Settings::default() }
}

impl<'a> EventStream<'a> {
    /// The programs of our own, if there is no agent.
    pub fn capture(&self) -> Option<&'a Capture> {
        match self.origin {
            Origin::Agent(_) => None,
            Origin::Standalone { capture, .. } => Some(capture),
        }
    }

    /// The next events, after at most some tens of milliseconds. `None` at the end of the span.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        if self.is_finished {
            return Ok(None);
        }
        let batch = match &mut self.origin {
            Origin::Agent(agent) => {
                protocol::receive_batch(agent).map_err(runlag_api::Error::from)?
            }
            Origin::Standalone { capture, subscription, upkept_at } => {
                if upkept_at.elapsed() > Capture::UPKEEP_INTERVAL {
                    capture.collect_cgroups(Collect::Removed);
                    capture.forward_warnings();
                    *upkept_at = Instant::now();
                }
                subscription.next_batch()
            }
        };
        self.is_finished = batch.is_last;
        Ok(Some(batch))
    }
}

pub fn warn_if_short(info: &StreamInfo, wanted: Duration) {
    let held = Duration::from_nanos(info.now.saturating_sub(info.start));
    if held < wanted {
        log::warn!(
            "the flight recorder holds only the last {:.3}s of the {} asked for: the agent is newer \
             than that, or needs a larger --recorder-memory",
            held.as_secs_f64(),
            humantime::format_duration(wanted),
        );
    }
}
