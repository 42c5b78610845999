//! The agent's thread that turns long delays into incidents and history.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use runlag_capture::{Capture, NotableDelay, host};
use runlag_incident::archive::{Archive, Limits};
use runlag_incident::{DelayDetails, Incident, IncidentKind, TaskInfo, disk, minute};
use runlag_sync::lock;
use runlag_text::escape;
use rustc_hash::FxHashMap;

use super::admission::Admission;
use super::analyzer::{LEAD_NS, ObservedDelay};
use super::budgets::Budgets;
use super::notice_reader::{PAUSE, TICK};
use super::ongoing::LostEnds;
use super::slow_calls::SaveRequest;
use super::triage::{Action, OpenDelay};
use super::{IncidentService, functions, ongoing, recording, triage};
use crate::services::tracer::Snapshot;

const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(10);
/// Shorter delays enter the history without functions, which can cost a symbol table to find.
const PROFILED_NS: u64 = 5_000_000;

pub struct IncidentWriter {
    service: Arc<IncidentService>,
    limits: Limits,
    archive: Option<Archive>,
    threshold_ns: u64,
    admission: Admission,
    budgets: Budgets,
    /// By tid and start.
    ongoing: FxHashMap<(u32, u64), OpenDelay>,
    last_failure: String,
}

impl IncidentWriter {
    pub fn new(
        service: Arc<IncidentService>,
        limits: Limits,
        archive: Option<Archive>,
        threshold_ns: u64,
    ) -> Self {
        let now = Instant::now();
        let (admission, budgets) = (Admission::new(now), Budgets::new(now));
        let (ongoing, last_failure) = Default::default();
        Self { service, limits, archive, threshold_ns, admission, budgets, ongoing, last_failure }
    }

    /// Until the notice reader ends.
    pub fn run(mut self, notice_reader: &Receiver<Vec<NotableDelay>>) {
        let capture = self.service.capture.clone();
        let [mut ticked, mut scanned, mut flushed, mut maintained] = [Instant::now(); 4];
        let mut lost_ends = LostEnds::default();
        while let Ok(mut delays) = notice_reader.recv() {
            delays.extend(notice_reader.try_iter().flatten());
            if is_due(&mut ticked, TICK - PAUSE) {
                if ongoing::is_worth_a_scan(
                    host::runnable_tasks(),
                    capture.busy_cpus(),
                    scanned.elapsed(),
                ) {
                    scanned = Instant::now();
                    let scan = || ongoing::scan(&capture, self.threshold_ns);
                    delays.extend(self.budgets.scans.attempt(scan).unwrap_or_default());
                }
                let is_waiting = |(tid, ready)| capture.is_waiting(tid, ready);
                for open in lost_ends.take(&mut self.ongoing, is_waiting) {
                    self.close_incident(open.incident);
                }
            }
            self.with_archive(Archive::restore);
            self.with_archive(|archive| archive.history.advance(SystemTime::now()));
            self.process_all(delays);
            let save_requests = std::mem::take(&mut *self.service.save_requests());
            for SaveRequest { mut incident, events, reply } in save_requests {
                let saved = self.save(&mut incident, &events, None);
                self.service.announce(&incident);
                let _ = reply.send(saved.map(|()| incident));
            }
            self.save_blame();
            if is_due(&mut flushed, FLUSH_INTERVAL) {
                self.with_archive(|archive| archive.history.flush());
            }
            if is_due(&mut maintained, MAINTENANCE_INTERVAL) {
                self.maintain(&capture);
            }
        }
        for open in std::mem::take(&mut self.ongoing).into_values() {
            self.close_incident(open.incident);
        }
        self.with_archive(|archive| archive.history.flush());
        self.save_blame();
    }

    fn save_blame(&mut self) {
        if self.archive.is_some() {
            let minutes = std::mem::take(&mut *lock(&self.service.unsaved_blame));
            for minute in minutes {
                self.with_archive(|archive| archive.blame.save(&minute));
            }
        }
    }

    fn close_incident(&mut self, id: Option<String>) {
        if let (Some(archive), Some(Ok(id))) = (&mut self.archive, id.map(|id| id.parse())) {
            match archive.store.close(id) {
                Ok(Some(closed)) => self.service.announce(&closed),
                Ok(None) => {}
                Err(_) => _ = self.service.unsaved.fetch_add(1, Relaxed),
            }
        }
    }

    fn process_all(&mut self, delays: Vec<NotableDelay>) {
        let (service, now) = (self.service.clone(), Instant::now());
        let group_of =
            |delay: &NotableDelay| service.analyzer().group(delay.cgroup).unwrap_or_default();
        let mut delays: Vec<_> =
            delays.iter().map(|delay| (group_of(delay), ObservedDelay::from(delay))).collect();
        // When tokens or CPU time run out, background work goes without, and then the lesser delays
        // of cgroups that have incidents already.
        delays.sort_by_key(|(group, it)| {
            let is_known = self.admission.has_incidents(group, it.is_background);
            (it.is_background, is_known, std::cmp::Reverse(it.delay.length()))
        });
        for (group, observed) in delays {
            if let Err(error) = self.process(&group, &observed, now) {
                self.report_failed_write(&format!("{error:#}"));
            }
        }
    }

    fn process(&mut self, group: &str, observed: &ObservedDelay, now: Instant) -> Result<()> {
        let (delay, length) = (&observed.delay, observed.delay.length());
        let key = (delay.task.tid, delay.ready);
        let comm = delay.task.name.text();
        let (tid, is_background) = (delay.task.tid, observed.is_background);
        let brief = minute::Delay { tid, comm: Some(&comm), delay_ns: length, is_background };
        let admit = || self.admission.admit(group, brief, now);
        let action = triage::decide(
            length,
            observed.is_ongoing,
            self.ongoing.get(&key),
            self.threshold_ns,
            admit,
        );
        match action {
            Action::Wait => return Ok(()),
            Action::RateLimited => self.note_skipped(group, observed),
            Action::SaveIncident | Action::HistoryOnly => {}
        }
        let id = self.ongoing.remove(&key).and_then(|open| open.incident);
        if observed.is_ongoing {
            self.ongoing.insert(key, OpenDelay { incident: id.clone(), delay_ns: length });
        }
        let is_for_history = self.archive.as_ref().is_some_and(|it| it.history.wants(group, brief));
        let (incident, saved) = if action == Action::SaveIncident {
            self.make_incident(group, observed, id)?
        } else if is_for_history {
            (self.make_history_entry(observed)?, Ok(()))
        } else {
            return Ok(());
        };
        if let Some(open) = self.ongoing.get_mut(&key) {
            open.incident.clone_from(&incident.id);
        }
        if is_for_history && let Some(archive) = &mut self.archive {
            archive.history.keep(group, incident);
        }
        saved
    }

    /// The incident, and whether it could be saved.
    fn make_incident(
        &mut self,
        group: &str,
        observed: &ObservedDelay,
        id: Option<String>,
    ) -> Result<(Incident, Result<()>)> {
        let (service, delay) = (self.service.clone(), &observed.delay);
        // First, while the ring still reaches back to the delay.
        let trace = service.tracer.snapshot(delay.cpu, delay.ready..=delay.end);
        let events = service.analyzer().events(delay, LEAD_NS)?;
        let mut incident = Incident { id, ..service.analyzer().incident(observed, &events) };
        incident.name_pods(&service.pods.directory());
        if !trace.as_ref().is_some_and(|trace| functions::add_from_trace(&mut incident, trace)) {
            functions::add_from_samples(&mut incident, &service.capture, &mut service.processes());
        }
        let mut saved = self.save(&mut incident, &events, trace.as_ref());
        service.announce(&incident);
        if saved.as_ref().is_err_and(|it| matches!(it.downcast_ref(), Some(disk::Error::NoRoom))) {
            self.note_skipped(group, observed);
            saved = Ok(());
        }
        Ok((incident, saved))
    }

    /// It has blockers and functions as far as the budgets allow.
    fn make_history_entry(&mut self, observed: &ObservedDelay) -> Result<Incident> {
        let (service, Budgets { history, background_history, profiles, .. }) =
            (&self.service, &mut self.budgets);
        let budget = if observed.is_background { background_history } else { history };
        let events =
            budget.attempt(|| service.analyzer().events(&observed.delay, 0)).transpose()?;
        let mut incident = service.analyzer().incident(observed, &events.unwrap_or_default());
        incident.name_pods(&service.pods.directory());
        if incident.duration_ns >= PROFILED_NS {
            let budget = if observed.is_background { budget } else { profiles };
            budget.attempt(|| {
                functions::add_from_samples(
                    &mut incident,
                    &service.capture,
                    &mut service.processes(),
                );
            });
        }
        Ok(incident)
    }

    fn note_skipped(&self, group: &str, observed: &ObservedDelay) {
        let (ObservedDelay { delay, is_background, .. }, service) = (observed, &self.service);
        if !observed.is_ongoing {
            service.rate_limited.fetch_add(1, Relaxed);
        }
        let cgroup = service.capture.cgroup_path(observed.cgroup).map(|path| escape(&path).into());
        lock(&service.losses).skip(Incident {
            time: Some(service.capture.wall_clock(delay.end)),
            task: TaskInfo::new(&delay.task, cgroup),
            group: Some(group.into()),
            cpu: delay.cpu,
            duration_ns: delay.length(),
            kind: IncidentKind::Delay(DelayDetails {
                is_background: *is_background,
                ..DelayDetails::default()
            }),
            ..Incident::default()
        });
    }

    fn save(
        &mut self,
        incident: &mut Incident,
        events: &[runlag_sched::Event],
        trace: Option<&Snapshot>,
    ) -> Result<()> {
        let recording = recording::encode(events, trace)?;
        if incident.id.is_none() {
            self.service.count_incident(incident);
        }
        let archive = match &mut self.archive {
            Some(archive) => archive,
            closed => closed.insert(Archive::open(&self.limits)?),
        };
        Ok(archive.store.save(incident, &recording)?)
    }

    fn maintain(&mut self, capture: &Capture) {
        if self.archive.is_none() {
            self.archive = Archive::open(&self.limits).ok();
        }
        self.with_archive(|archive| archive.store.prune(SystemTime::now()));
        self.admission.expire(Instant::now());
        self.service.processes().expire();
        // A lack of privilege was reported at the start.
        let _ = self.service.sampler.follow_cpus(capture);
    }

    fn with_archive(&mut self, action: impl FnOnce(&mut Archive) -> disk::Result<()>) {
        if let Some(Err(error)) = self.archive.as_mut().map(action) {
            self.report_failed_write(&error.to_string());
            if matches!(error, disk::Error::InUse) {
                self.archive = None;
            }
        }
    }

    fn report_failed_write(&mut self, why: &str) {
        self.service.unsaved.fetch_add(1, Relaxed);
        lock(&self.service.losses).failed_write = Some((SystemTime::now(), why.into()));
        if !self.last_failure.contains(why) && self.last_failure.len() < 4096 {
            let state_dir = self.limits.state_dir.display();
            log::warn!("cannot save evidence in {state_dir}: {why}; runlag_lost_total counts this");
            self.last_failure += why;
        }
    }
}

/// Whether `interval` has passed since `last`, which then starts again.
fn is_due(last: &mut Instant, interval: Duration) -> bool {
    let is_due = last.elapsed() >= interval;
    if is_due {
        *last = Instant::now();
    }
    is_due
}
