//! Keeps a slow call that `catch` brings: in the agent's store, or with no agent in a state directory.

use std::fs::File;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_incident::archive::{Archive, Limits};
use runlag_incident::{Incident, disk, store};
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
        store.with_archive(|_| Ok(())).map(|()| store)
    }

    pub fn keep(&self, incident: &mut Incident, events: &[Event]) -> Result<()> {
        let recording = recording::encode(events, None)?;
        self.with_archive(|archive| archive.store.save(incident, &recording))
    }

    /// Commands queue on a lock of the incidents folder. So whoever then holds the state
    /// directory's own lock is an agent, for which there is no point in waiting.
    fn with_archive(&self, work: impl FnOnce(&mut Archive) -> disk::Result<()>) -> Result<()> {
        let in_turn = || -> Result<()> {
            let folder = store::folder(&self.0.state_dir);
            disk::create_folder(&folder)?;
            let turn = File::open(folder)?;
            turn.lock()?;
            let mut archive = Archive::open(&self.0)?;
            Ok(work(&mut archive)?)
        };
        in_turn().with_context(|| {
            format!("cannot use {} (set by --state-dir)", self.0.state_dir.display())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_take_turns_and_do_not_wait_for_an_agent() {
        let state = tempfile::tempdir().unwrap();
        let keep = || LocalStore::open(state.path())?.keep(&mut Incident::default(), &[]);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..3).for_each(|_| keep().unwrap()));
            }
        });
        assert_eq!(store::ids(state.path()).unwrap(), Vec::from_iter(1..=12));

        let _agent = Archive::open(&LocalStore::open(state.path()).unwrap().0).unwrap();
        assert!(format!("{:#}", keep().unwrap_err()).contains("another agent is using it"));
    }
}
