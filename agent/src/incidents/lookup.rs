//! Where `incidents` and `explain` get their answers: the agent, or its state directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use runlag_capture::host;

use super::query::{Answer, Query, Wanted};
use super::story::Story;
use super::{DEFAULT_STATE_DIR, store};
use crate::live::selection::Selection;
use crate::live::{self, Connection, inventory, protocol};

#[derive(clap::Args)]
pub struct Lookup {
    #[command(flatten)]
    source: live::Source,
    /// Read an agent's state directory, or a copy of it, instead of asking the agent
    #[arg(long, value_name = "DIR", conflicts_with = "socket")]
    state_dir: Option<PathBuf>,
}

pub struct Found {
    pub stories: Vec<Story>,
    /// What the evidence covers, where that is less than was asked about.
    pub coverage: Vec<String>,
    /// A message for each selector that matches nothing.
    pub unmatched: Vec<String>,
    pub threshold_ns: Option<u64>,
}

/// The agent's answer, with the incidents that it lists.
pub fn ask(agent: Connection, query: Query) -> Result<Answer> {
    let (mut answer, mut agent) = live::call::<Answer>(agent, &protocol::Call::Stories(query))?;
    for _ in std::mem::take(&mut answer.listed) {
        match protocol::receive_reply::<Option<Story>>(&mut agent).map_err(live::agent_failure)? {
            Ok(story) => answer.stories.extend(story),
            Err(error) => answer.skip(error),
        }
    }
    Ok(answer)
}

impl Lookup {
    pub fn find(
        &self,
        wanted: Wanted,
        since: Option<Duration>,
        selection: Selection,
    ) -> Result<Found> {
        let query =
            Query { wanted, since, selection, group: None, pid_namespace: host::pid_namespace() };
        let mut answer = match (self.agent()?, &self.state_dir) {
            (Some(agent), _) => ask(agent, query)?,
            (None, Some(state_dir)) => {
                let shown = state_dir.display();
                std::fs::read_dir(state_dir).map_err(|it| anyhow!("cannot read {shown}: {it}"))?;
                ensure!(
                    store::folder(state_dir).exists(),
                    "{shown} has no incidents folder; pass the agent's --state-dir"
                );
                query.answer_from(state_dir)?
            }
            (None, None) => {
                let no_agent = format!("no agent is listening on {}", self.source.socket.display());
                let state_dir = Path::new(DEFAULT_STATE_DIR);
                ensure!(
                    state_dir.exists(),
                    "{no_agent}; start `runlag agent`, or give --socket or --state-dir"
                );
                log::info!("{no_agent}; reading {DEFAULT_STATE_DIR}");
                query.answer_from(state_dir)?
            }
        };
        answer.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        // A directory that is named may be another host's.
        let unmatched = match &self.state_dir {
            Some(_) => answer.unmatched.messages("among the delayed ones that were searched"),
            None => {
                inventory::look_locally(&mut answer.unmatched);
                answer.unmatched.messages("on this host, or in the evidence that was searched")
            }
        };
        let Answer { stories, coverage, threshold_ns, .. } = answer;
        Ok(Found { stories, coverage, threshold_ns, unmatched })
    }

    /// An incident's story and its recording.
    pub fn incident(&self, id: u64) -> Result<(Story, File)> {
        let found = self.find(Wanted::Incident(id), None, Selection::default())?.stories.pop();
        let story = found.with_context(|| no_incident(id))?;
        let Some(agent) = self.agent()? else {
            let state_dir = self.state_dir.as_deref().unwrap_or(DEFAULT_STATE_DIR.as_ref());
            return Ok((story, store::open_recording(state_dir, id)?));
        };
        let (length, agent) = live::call(agent, &protocol::Call::Recording(id))?;
        let mut copy = tempfile::tempfile().context("cannot create a temporary file")?;
        let copied = io::copy(&mut agent.take(length), &mut copy);
        ensure!(copied.context("cannot copy the recording")? == length, "the agent stopped");
        Ok((story, copy))
    }

    fn agent(&self) -> Result<Option<Connection>> {
        if self.state_dir.is_none() { live::connect(&self.source.socket) } else { Ok(None) }
    }
}

pub fn no_incident(id: u64) -> String {
    format!("there is no incident {id}; `runlag incidents` lists those that are kept")
}
