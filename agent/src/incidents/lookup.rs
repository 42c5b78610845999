//! Where `incidents` and `explain` get their stories: the agent, or its state directory.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use runlag_capture::host;

use super::DEFAULT_STATE_DIR;
use super::query::{Query, Wanted};
use super::story::Story;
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
        let query = Query { wanted, since, selection, pid_namespace: host::pid_namespace() };
        let agent =
            if self.state_dir.is_none() { live::connect(&self.source.socket)? } else { None };
        let answer = match (agent, &self.state_dir) {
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
}
