//! Where `incidents` and `explain` get their stories: the agent, or its state directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_capture::host;

use super::query::{Query, Wanted};
use super::story::Story;
use super::{DEFAULT_STATE_DIR, store};
use crate::live::selection::Selection;
use crate::live::{self, protocol};

#[derive(clap::Args)]
pub struct Lookup {
    #[command(flatten)]
    source: live::Source,
    /// Read an agent's state directory, or a copy of it, instead of asking the agent
    #[arg(long, value_name = "DIR", conflicts_with = "socket")]
    state_dir: Option<PathBuf>,
}

impl Lookup {
    pub fn find(
        &self,
        wanted: Wanted,
        since: Option<Duration>,
        selection: Selection,
    ) -> Result<Vec<Story>> {
        let query =
            Query { wanted, since, selection, group: None, pid_namespace: host::pid_namespace() };
        let answer = match (self.agent()?, &self.state_dir) {
            (Some(agent), _) => live::call(agent, &protocol::Call::Stories(query))?.0,
            (None, Some(state_dir)) => {
                std::fs::read_dir(state_dir).map_err(|error| {
                    anyhow::anyhow!("cannot read {}: {error}", state_dir.display())
                })?;
                ensure!(
                    state_dir.join("incidents").exists(),
                    "{} is no agent's state directory",
                    state_dir.display()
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
        Ok(answer.stories)
    }

    /// An incident's story and its recording.
    pub fn incident(&self, id: u64) -> Result<(Story, File)> {
        let found = self.find(Wanted::Incident(id), None, Selection::default())?.pop();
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

    fn agent(&self) -> Result<Option<std::os::unix::net::UnixStream>> {
        if self.state_dir.is_none() { live::connect(&self.source.socket) } else { Ok(None) }
    }
}

pub fn no_incident(id: u64) -> String {
    format!("there is no incident {id}; `runlag incidents` lists those that are kept")
}
