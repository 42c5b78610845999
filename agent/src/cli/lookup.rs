//! Where `blame`, `incidents` and `explain` get their answers: an agent, or its state directory.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result, anyhow, bail, ensure};
use runlag_api::blame::{BlameAnswer, BlameQuery};
use runlag_api::query::{Answer, Period, Query, Wanted};
use runlag_api::{Connection, Selection, Unmatched, client, protocol};
use runlag_incident::{DEFAULT_STATE_DIR, Incident, store};

use super::remote::RemoteArgs;
use super::source::Source;
use crate::formats::incident::no_incident;
use crate::formats::parameters::ON_THE_AGENTS_HOST;
use crate::services::blame;
use crate::services::events::inventory;
use crate::services::incidents::search;

#[derive(clap::Args)]
pub struct Lookup {
    #[command(flatten)]
    local: LocalLookup,
    #[command(flatten)]
    remote: RemoteArgs,
}

/// Without `--url`, because the API serves no recordings.
#[derive(clap::Args)]
pub struct LocalLookup {
    #[command(flatten)]
    source: Source,
    /// Read an agent's state directory, or a copy of it, instead of asking the agent
    #[arg(long, value_name = "DIR", conflicts_with = "socket")]
    state_dir: Option<PathBuf>,
}

enum Evidence<'a> {
    Agent(Connection),
    StateDir(&'a Path),
}

pub struct Found {
    pub incidents: Vec<Incident>,
    /// How many more were selected, but did not pass the filter.
    pub filtered_out: usize,
    /// How much of the period the evidence covers.
    pub coverage: Vec<String>,
    /// A message for each selector that matches nothing.
    pub unmatched: Vec<String>,
    pub threshold_ns: Option<u64>,
}

impl Lookup {
    pub fn find(&self, query: Query) -> Result<Found> {
        let mut answer = match self.remote.open()? {
            Some(remote) => remote.query(query)?,
            None => self.local.query(query)?,
        };
        let unmatched = self.unmatched_messages(&mut answer.unmatched);
        answer.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        let Answer { incidents, filtered_out, coverage, threshold_ns, .. } = answer;
        Ok(Found { incidents, filtered_out, coverage, threshold_ns, unmatched })
    }

    pub fn blame(&self, query: BlameQuery) -> Result<BlameAnswer> {
        if let Some(remote) = self.remote.open()? {
            return remote.blame(query);
        }
        match self.local.evidence()? {
            Evidence::Agent(agent) => Ok(client::blame(agent, query)?),
            Evidence::StateDir(state_dir) => {
                blame::search::answer_from(&query, state_dir, &Default::default())
            }
        }
    }

    /// For what only a running agent on this host can do, which `flag` asks for.
    pub fn running_agent(&self, flag: &str) -> Result<Connection> {
        let socket = self.local.source.socket.display();
        let none = || format!("{flag} needs an agent, and none is listening on {socket}");
        self.local.agent()?.with_context(none)
    }

    /// The flags with which another command looks in the same place.
    pub fn flags(&self) -> Vec<(&'static str, OsString)> {
        let socket = &self.local.source.socket;
        match &self.local.state_dir {
            Some(state_dir) => vec![("--state-dir", state_dir.into())],
            None if socket != Path::new(client::DEFAULT_SOCKET) => {
                vec![("--socket", socket.into())]
            }
            None => self.remote.flags().collect(),
        }
    }

    /// A message for each selector that matches nothing.
    pub fn unmatched_messages(&self, unmatched: &mut Unmatched) -> Vec<String> {
        if self.remote.is_given() {
            return unmatched.messages(ON_THE_AGENTS_HOST);
        }
        // A directory that is named may be another host's.
        if self.local.state_dir.is_some() {
            return unmatched.messages("among the delayed ones that were searched");
        }
        inventory::look_locally(unmatched);
        unmatched.messages("on this host, or in the evidence that was searched")
    }
}

impl LocalLookup {
    fn query(&self, query: Query) -> Result<Answer> {
        match self.evidence()? {
            Evidence::Agent(agent) => Ok(client::query(agent, query)?),
            Evidence::StateDir(state_dir) => search::answer_from(&query, state_dir),
        }
    }

    /// An incident and its recording.
    pub fn incident(&self, id: u64) -> Result<(Incident, File)> {
        let found = self
            .query(Query::new(Wanted::Incident(id), Period::default(), Selection::default()))?
            .incidents
            .pop();
        let incident = found.with_context(|| no_incident(id))?;
        let Some(agent) = self.agent()? else {
            let state_dir = self.state_dir.as_deref().unwrap_or(DEFAULT_STATE_DIR.as_ref());
            return Ok((incident, store::open_recording(state_dir, id)?));
        };
        let (length, agent) = client::call(agent, &protocol::Call::Recording(id))?;
        let mut copy = tempfile::tempfile().context("cannot create a temporary file")?;
        let copied = io::copy(&mut agent.take(length), &mut copy);
        ensure!(
            copied.context("cannot copy the recording")? == length,
            "the agent stopped before it had sent the whole recording"
        );
        Ok((incident, copy))
    }

    fn evidence(&self) -> Result<Evidence<'_>> {
        if let Some(agent) = self.agent()? {
            return Ok(Evidence::Agent(agent));
        }
        if let Some(state_dir) = &self.state_dir {
            let shown = state_dir.display();
            std::fs::read_dir(state_dir).map_err(|it| anyhow!("cannot read {shown}: {it}"))?;
            ensure!(
                store::folder(state_dir).exists(),
                "{shown} has no incidents folder; pass the agent's --state-dir"
            );
            return Ok(Evidence::StateDir(state_dir));
        }
        let no_agent = format!("no agent is listening on {}", self.source.socket.display());
        let state_dir = Path::new(DEFAULT_STATE_DIR);
        ensure!(
            state_dir.exists(),
            "{no_agent}; start `runlag agent`, or give --socket or --state-dir"
        );
        static TOLD: Once = Once::new();
        TOLD.call_once(|| log::info!("{no_agent}; reading {DEFAULT_STATE_DIR}"));
        Ok(Evidence::StateDir(state_dir))
    }

    fn agent(&self) -> Result<Option<Connection>> {
        if self.state_dir.is_none() { Ok(client::connect(&self.source.socket)?) } else { Ok(None) }
    }
}

/// Selectors that match nothing are an error, unless others have given an answer.
pub fn report_unmatched(messages: &[String], has_answer: bool) -> Result<()> {
    let mut messages = messages.iter();
    let error = if has_answer { None } else { messages.next_back() };
    messages.for_each(|message| log::warn!("{message}"));
    if let Some(message) = error {
        bail!("{message}");
    }
    Ok(())
}
