//! The flight recorder's events, from a running agent or, with none, from programs of our own.

mod connection;
pub mod inventory;
pub mod matches;
pub mod overview;
pub mod protocol;
pub mod selection;
pub mod subscription;

use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use runlag_capture::{Capture, Collect, Settings};

pub use connection::{Connection, NoAnswer};
use matches::Unmatched;
use protocol::{Batch, Call, Opening, Request, Span};
use selection::Selection;
use subscription::Subscription;

pub const DEFAULT_SOCKET: &str = "/run/runlag/runlag.sock";

/// In hertz. A command is short-lived, and so can afford more than an agent.
pub const STANDALONE_SAMPLE_RATE: u32 = 99;

#[derive(clap::Args)]
pub struct Source {
    /// The agent's socket
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
}

pub struct Feed<'a> {
    pub opening: Opening,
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
        let Some(agent) = connect(&self.socket)? else { return Ok(false) };
        call::<()>(agent, &Call::Ping).map(|_| true)
    }

    /// Looks up the pods that a selection names, and warns of each other selector that matches
    /// nothing. That is no error, because the task may be about to start. Returns the warnings.
    pub fn resolve(&self, selection: &mut Selection) -> Result<Vec<String>> {
        if !selection.pod.is_empty() {
            let agent = connect(&self.socket)?.with_context(|| {
                format!("--pod needs an agent, and none is listening on {}", self.socket.display())
            })?;
            selection.pod_uids = call(agent, &Call::FindPods(selection.pod.clone()))?.0;
        }
        let mut unmatched = Unmatched::new(&Selection { pod: Vec::new(), ..selection.clone() });
        inventory::look_locally(&mut unmatched);
        if !unmatched.is_empty()
            && let Some(agent) = connect(&self.socket)?
        {
            let pid_namespace = runlag_capture::host::pid_namespace();
            unmatched = call(agent, &Call::Match { unmatched, pid_namespace })?.0;
        }
        let warnings = unmatched.messages("on this host now");
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(warnings)
    }

    /// Gives `consume` the events that `request` asks for.
    pub fn with_feed<T>(
        &self,
        request: Request,
        consume: impl FnOnce(Feed) -> Result<T>,
    ) -> Result<T> {
        if let Some(agent) = connect(&self.socket)? {
            let (opening, agent) = call(agent, &Call::Events(request))?;
            return consume(Feed { opening, origin: Origin::Agent(agent), is_finished: false });
        }
        let no_agent = format!("no agent is listening on {}", self.socket.display());
        if let Span::Past(_) = request.span {
            bail!(
                "{no_agent}, so the past was not recorded; start `runlag agent`, or give --socket"
            );
        }
        let capture = Capture::attach(&standalone_settings()).context(no_agent.clone())?;
        log::info!("{no_agent}; tracing standalone");
        let (opening, subscription) = Subscription::open(&capture, request)?;
        let (subscription, upkept_at) = (Box::new(subscription), Instant::now());
        let origin = Origin::Standalone { capture: &capture, subscription, upkept_at };
        consume(Feed { opening, origin, is_finished: false })
    }
}

/// Cgroups are grouped as an agent groups them by default.
pub fn standalone_settings() -> Settings {
    let group_of = |path: &[u8]| crate::metrics::CgroupLevel::Workload.group(path);
    Settings { group_of: Some(std::sync::Arc::new(group_of)), ..Settings::default() }
}

impl<'a> Feed<'a> {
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
            Origin::Agent(agent) => protocol::receive_batch(agent).map_err(agent_failure)?,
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

/// `None` if no agent listens there.
pub fn connect(socket: &Path) -> Result<Option<Connection>> {
    match Connection::open(socket) {
        Ok(agent) => Ok(Some(agent)),
        Err(error) => match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(None),
            io::ErrorKind::PermissionDenied => bail!(
                "permission to use the agent's socket {} is denied; run as root, or join the \
                 socket's group",
                socket.display()
            ),
            io::ErrorKind::TimedOut => Err(agent_failure(error)),
            _ => Err(error).context(format!("cannot connect to {}", socket.display())),
        },
    }
}

/// The agent's reply, and the connection for whatever follows it.
pub fn call<T: serde::de::DeserializeOwned>(
    agent: Connection,
    call: &Call,
) -> Result<(T, BufReader<Connection>)> {
    let mut agent = BufReader::new(agent);
    // An agent that refuses us may hang up first; its reason is still there to be read.
    if let Err(error) = protocol::send_call(agent.get_mut(), call)
        && error.kind() == io::ErrorKind::TimedOut
    {
        return Err(agent_failure(error));
    }
    let reply = protocol::receive_reply(&mut agent).map_err(agent_failure)?;
    Ok((reply.map_err(|refusal| anyhow!(refusal))?, agent))
}

/// Drops the `io::Error`, lest a broken socket be taken for a closed standard output.
pub fn agent_failure(error: io::Error) -> anyhow::Error {
    let error = match error.downcast::<NoAnswer>() {
        Ok(no_answer) => return no_answer.into(),
        Err(error) => error,
    };
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            anyhow!("the agent stopped, or needed the place of a command that had stalled")
        }
        _ => anyhow!("cannot read from the agent: {error}"),
    }
}
