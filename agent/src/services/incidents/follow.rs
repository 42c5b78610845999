//! Incidents as they are made, for the reports and for `incidents --follow`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use anyhow::Result;
use runlag_api::query::{NewIncident, Query};
use runlag_incident::{Incident, IncidentHeader};

use super::{IncidentService, search};
use crate::services::events::subscription::translate_ids;
use crate::support::feed::Listener;

/// A shorter delay that still goes on is announced only at its end, so that most are announced once.
const ONGOING_NS: u64 = 1_000_000_000;
/// How many incidents wait for a client that is not reading.
const BACKLOG: usize = 128;
const PATIENCE: Duration = Duration::from_millis(250);

/// The new incidents that a query picks.
pub struct Follower {
    incidents: Receiver<Incident>,
    missed: Arc<AtomicU64>,
    _listener: Listener<Incident>,
}

impl IncidentService {
    pub(super) fn announce(&self, incident: &Incident) {
        let is_ongoing = incident.delay().is_some_and(|delay| delay.is_ongoing);
        if !is_ongoing || incident.duration_ns >= ONGOING_NS {
            self.feed.publish(incident);
        }
    }

    pub fn follow(&self, mut query: Query) -> Result<Follower> {
        translate_ids(&self.capture, query.pid_namespace, &mut query.selection)?;
        let ((sender, incidents), missed) = (sync_channel(BACKLOG), Arc::new(AtomicU64::new(0)));
        let shared = missed.clone();
        // `--pod` goes by the name in the incident, so it also finds pods that start later.
        let listener = self.feed.listen(move |incident| {
            let is_picked = search::picks(&query, &IncidentHeader::from(incident))
                && query.filter.picks(incident);
            if is_picked && sender.try_send(incident.clone()).is_err() {
                shared.fetch_add(1, Relaxed);
            }
        });
        Ok(Follower { incidents, missed, _listener: listener })
    }
}

impl Follower {
    /// Gives none after a moment's wait, so that either side notices when the other has gone.
    pub fn next(&self) -> NewIncident {
        let incident = self.incidents.recv_timeout(PATIENCE).ok();
        NewIncident { incident, missed: self.missed.swap(0, Relaxed) }
    }
}
