//! Keeps a slow call that `catch` brings: in the agent's store, or with no agent in a state directory.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_sched::Event;

use super::archive::{Archive, Limits};
use super::story::Story;
use super::{Desk, recording};

const PATIENCE: Duration = Duration::from_secs(20);

/// An incident that waits for the investigator, who alone writes to the store.
pub(super) struct SaveRequest {
    pub story: Story,
    pub events: Vec<Event>,
    pub receipt: mpsc::Sender<Result<Story>>,
}

impl Desk {
    /// `uid` is the client's. Only those who could write to the store themselves may add to it.
    pub fn keep(&self, mut story: Story, uid: u32) -> Result<Story> {
        let own_uid = rustix::process::geteuid().as_raw();
        ensure!(
            uid == 0 || uid == own_uid,
            "the agent takes incidents only from root and its own user"
        );
        ensure!(story.call.is_some() && story.id.is_none(), "the agent takes only new slow calls");
        let events = self.inquiry().complete(&mut story, &mut self.processes())?;
        story.name_pods(&self.pods.directory());
        let (receipt, outcome) = mpsc::channel();
        self.deposits().push(SaveRequest { story, events, receipt });
        outcome.recv_timeout(PATIENCE).context("the agent was too busy to save it in time")?
    }

    pub(super) fn deposits(&self) -> std::sync::MutexGuard<'_, Vec<SaveRequest>> {
        runlag_capture::lock(&self.deposits)
    }
}

/// A state directory that no agent is using.
pub struct LocalStore(Limits);

impl LocalStore {
    /// Fails now if the incident could not be kept later.
    pub fn open(state_dir: &Path) -> Result<Self> {
        // The limits are an agent's to set, and to enforce when it starts.
        let age = Duration::from_secs(10 * 365 * 86_400);
        let store = Self(Limits { state_dir: state_dir.into(), bytes: u64::MAX / 2, age });
        store.archive().map(|_| store)
    }

    pub fn keep(&self, story: &mut Story, events: &[Event]) -> Result<()> {
        Ok(self.archive()?.store.save(story, &recording::encode(events, None)?)?)
    }

    fn archive(&self) -> Result<Archive> {
        Archive::open(&self.0).with_context(|| {
            format!("cannot use {} (set by --state-dir)", self.0.state_dir.display())
        })
    }
}
