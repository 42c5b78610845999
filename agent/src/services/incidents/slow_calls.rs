//! Keeps a slow call that `catch` brings: in the agent's store, or with no agent in a state directory.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_incident::Incident;
use runlag_incident::archive::{Archive, Limits};
use runlag_sched::Event;
use runlag_sync::lock;

use super::{IncidentService, recording};

const TIMEOUT: Duration = Duration::from_secs(20);

/// An incident that waits for the writer thread, which alone writes to the store.
pub(super) struct SaveRequest {
    pub incident: Incident,
    pub events: Vec<Event>,
    pub reply: mpsc::Sender<Result<Incident>>,
}

impl IncidentService {
    /// `uid` is the client's. Only those who could write to the store themselves may add to it.
    pub fn keep(&self, mut incident: Incident, uid: u32) -> Result<Incident> {
        let own_uid = rustix::process::geteuid().as_raw();
        ensure!(
            uid == 0 || uid == own_uid,
            "the agent takes incidents only from root and its own user"
        );
        ensure!(
            incident.is_slow_call() && incident.id.is_none(),
            "the agent takes only new slow calls"
        );
        let events = self.analyzer().complete(&mut incident, &mut self.processes())?;
        incident.name_pods(&self.pods.directory());
        let (reply, outcome) = mpsc::channel();
        self.save_requests().push(SaveRequest { incident, events, reply });
        outcome
            .recv_timeout(TIMEOUT)
            .context("the agent was too busy to save the incident in time")?
    }

    pub(super) fn save_requests(&self) -> std::sync::MutexGuard<'_, Vec<SaveRequest>> {
        lock(&self.save_requests)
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

    pub fn keep(&self, incident: &mut Incident, events: &[Event]) -> Result<()> {
        Ok(self.archive()?.store.save(incident, &recording::encode(events, None)?)?)
    }

    fn archive(&self) -> Result<Archive> {
        Archive::open(&self.0).with_context(|| {
            format!("cannot use {} (set by --state-dir)", self.0.state_dir.display())
        })
    }
}
