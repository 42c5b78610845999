//! The agent's thread that turns long delays into incidents and history.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use runlag_capture::{Capture, NotableDelay, lock};
use runlag_text::escape;
use rustc_hash::FxHashMap;

use super::admission::Admission;
use super::archive::{Archive, Limits};
use super::deposit::SaveRequest;
use super::inquiry::{LEAD_NS, Subject};
use super::lookout::{PAUSE, TICK};
use super::ongoing::{self, LostEnds};
use super::quota::Budgets;
use super::story::{Story, Who};
use super::{Desk, disk, functions, minute, recording};
use crate::hwtrace::Snapshot;

const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
const CHORE_INTERVAL: Duration = Duration::from_secs(10);
/// Shorter delays enter the history without functions, which can cost a symbol table to find.
const PROFILED_NS: u64 = 5_000_000;

pub struct Investigator {
    desk: Arc<Desk>,
    limits: Limits,
    archive: Option<Archive>,
    threshold_ns: u64,
    sample_hertz: u32,
    admission: Admission,
    budgets: Budgets,
    /// The incident of each delay that was still going on, by tid and start, and its length then.
    ongoing: FxHashMap<(u32, u64), (Option<String>, u64)>,
    last_trouble: String,
}

impl Investigator {
    pub fn new(
        desk: Arc<Desk>,
        limits: Limits,
        archive: Option<Archive>,
        threshold_ns: u64,
        sample_hertz: u32,
    ) -> Self {
        let now = Instant::now();
        let (admission, budgets) = (Admission::new(now), Budgets::new(now));
        let (ongoing, last_trouble) = Default::default();
        Self {
            desk,
            limits,
            archive,
            threshold_ns,
            sample_hertz,
            admission,
            budgets,
            ongoing,
            last_trouble,
        }
    }

    /// Until the lookout leaves.
    pub fn run(mut self, lookout: &Receiver<Vec<NotableDelay>>) {
        let capture = self.desk.capture.clone();
        let [mut scanned, mut flushed, mut tidied] = [Instant::now(); 3];
        let mut lost_ends = LostEnds::default();
        while let Ok(mut delays) = lookout.recv() {
            delays.extend(lookout.try_iter().flatten());
            if is_due(&mut scanned, TICK - PAUSE) {
                let scan = || ongoing::scan(&capture, self.threshold_ns);
                delays.extend(self.budgets.scans.attempt(scan).unwrap_or_default());
                let is_waiting = |(tid, ready)| capture.is_waiting(tid, ready);
                for (id, _) in lost_ends.take(&mut self.ongoing, is_waiting) {
                    self.close_incident(id);
                }
            }
            self.with_archive(Archive::restore);
            self.with_archive(|archive| archive.history.advance(SystemTime::now()));
            self.investigate(delays);
            let deposits = std::mem::take(&mut *self.desk.deposits());
            for SaveRequest { mut story, events, receipt } in deposits {
                let _ = receipt.send(self.save(&mut story, &events, None).map(|()| story));
            }
            if is_due(&mut flushed, FLUSH_INTERVAL) {
                self.with_archive(|archive| archive.history.flush());
            }
            if is_due(&mut tidied, CHORE_INTERVAL) {
                self.do_chores(&capture);
            }
        }
        for (id, _) in std::mem::take(&mut self.ongoing).into_values() {
            self.close_incident(id);
        }
        self.with_archive(|archive| archive.history.flush());
    }

    fn close_incident(&mut self, id: Option<String>) {
        if let (Some(archive), Some(Ok(id))) = (&mut self.archive, id.map(|id| id.parse()))
            && ongoing::close(&mut archive.store, &self.limits.state_dir, id).is_err()
        {
            self.desk.unsaved.fetch_add(1, Relaxed);
        }
    }

    fn investigate(&mut self, delays: Vec<NotableDelay>) {
        let (desk, now) = (self.desk.clone(), Instant::now());
        let group_of =
            |delay: &NotableDelay| desk.inquiry().group(delay.cgroup).unwrap_or_default();
        let mut delays: Vec<_> =
            delays.iter().map(|delay| (group_of(delay), Subject::from(delay))).collect();
        // When tokens or CPU time run out, background work goes without, and then the lesser delays
        // of cgroups that have incidents already.
        delays.sort_by_key(|(group, it)| {
            let is_known = self.admission.has_incidents(group, it.is_background);
            (it.is_background, is_known, std::cmp::Reverse(it.delay.length()))
        });
        for (group, subject) in delays {
            if let Err(error) = self.look_into(&group, &subject, now) {
                self.report_failed_write(&format!("{error:#}"));
            }
        }
    }

    fn look_into(&mut self, group: &str, subject: &Subject, now: Instant) -> Result<()> {
        let (delay, length) = (&subject.delay, subject.delay.length());
        let key = (delay.task.tid, delay.ready);
        let earlier = self.ongoing.remove(&key);
        if subject.is_ongoing && earlier.as_ref().is_some_and(|&(_, told)| length < 4 * told) {
            self.ongoing.extend(earlier.map(|earlier| (key, earlier)));
            return Ok(());
        }
        let id = earlier.and_then(|(id, _)| id);
        let comm = delay.task.name.text();
        let (tid, is_background) = (delay.task.tid, subject.is_background);
        let brief = minute::Delay { tid, comm: Some(&comm), delay_ns: length, is_background };
        let is_long = length >= self.threshold_ns;
        let is_incident = is_long && (id.is_some() || self.admission.admit(group, brief, now));
        if is_long && !is_incident {
            self.note_skipped(group, subject);
        }
        if subject.is_ongoing {
            self.ongoing.insert(key, (id.clone(), length));
        }
        let is_for_history = self.archive.as_ref().is_some_and(|it| it.history.wants(group, brief));
        let (story, saved) = if is_incident {
            self.make_incident(group, subject, id)?
        } else if is_for_history {
            (self.make_history_entry(subject)?, Ok(()))
        } else {
            return Ok(());
        };
        self.ongoing.entry(key).and_modify(|(id, _)| id.clone_from(&story.id));
        if is_for_history && let Some(archive) = &mut self.archive {
            archive.history.keep(group, story);
        }
        saved
    }

    /// The incident, and whether it could be saved.
    fn make_incident(
        &mut self,
        group: &str,
        subject: &Subject,
        id: Option<String>,
    ) -> Result<(Story, Result<()>)> {
        let (desk, delay) = (self.desk.clone(), &subject.delay);
        // First, while the ring still reaches back to the delay.
        let trace = desk.tracer.snapshot(delay.cpu, delay.ready..=delay.end);
        let events = desk.inquiry().events(delay, LEAD_NS)?;
        let mut story = Story { id, ..desk.inquiry().story(subject, &events) };
        story.name_pods(&desk.pods.directory());
        if !trace.as_ref().is_some_and(|trace| functions::add_from_trace(&mut story, trace)) {
            functions::add_from_samples(&mut story, &desk.capture, &mut desk.processes());
        }
        let mut saved = self.save(&mut story, &events, trace.as_ref());
        if saved.as_ref().is_err_and(|it| matches!(it.downcast_ref(), Some(disk::Error::NoRoom))) {
            self.note_skipped(group, subject);
            saved = Ok(());
        }
        Ok((story, saved))
    }

    /// It has blockers and functions as far as the budgets allow.
    fn make_history_entry(&mut self, subject: &Subject) -> Result<Story> {
        let (desk, Budgets { history, background_history, profiles, .. }) =
            (&self.desk, &mut self.budgets);
        let budget = if subject.is_background { background_history } else { history };
        let events = budget.attempt(|| desk.inquiry().events(&subject.delay, 0)).transpose()?;
        let mut story = desk.inquiry().story(subject, &events.unwrap_or_default());
        story.name_pods(&desk.pods.directory());
        if story.delay_ns >= PROFILED_NS {
            let budget = if subject.is_background { budget } else { profiles };
            budget.attempt(|| {
                functions::add_from_samples(&mut story, &desk.capture, &mut desk.processes());
            });
        }
        Ok(story)
    }

    fn note_skipped(&self, group: &str, subject: &Subject) {
        let (Subject { delay, is_background, .. }, desk) = (subject, &self.desk);
        if !subject.is_ongoing {
            desk.thinned.fetch_add(1, Relaxed);
        }
        let cgroup = desk.capture.cgroup_path(subject.cgroup).map(|path| escape(&path).into());
        lock(&desk.losses).skip(Story {
            time: Some(desk.capture.wall_clock(delay.end)),
            task: Who::new(&delay.task, cgroup),
            group: Some(group.into()),
            cpu: delay.cpu,
            delay_ns: delay.length(),
            is_background: *is_background,
            ..Story::default()
        });
    }

    fn save(
        &mut self,
        story: &mut Story,
        events: &[runlag_sched::Event],
        trace: Option<&Snapshot>,
    ) -> Result<()> {
        let recording = recording::encode(events, trace)?;
        if story.id.is_none() {
            self.desk.count_incident(story);
        }
        let archive = match &mut self.archive {
            Some(archive) => archive,
            closed => closed.insert(Archive::open(&self.limits)?),
        };
        Ok(archive.store.save(story, &recording)?)
    }

    fn do_chores(&mut self, capture: &Capture) {
        if self.archive.is_none() {
            self.archive = Archive::open(&self.limits).ok();
        }
        self.with_archive(|archive| archive.store.prune(SystemTime::now()));
        self.admission.expire(Instant::now());
        self.desk.processes().expire();
        if self.sample_hertz > 0 {
            // Follows CPU hot-plug. A lack of privilege was reported at the start.
            let _ = capture.sample_stacks(self.sample_hertz);
        }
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
        self.desk.unsaved.fetch_add(1, Relaxed);
        lock(&self.desk.losses).failed_write = Some((SystemTime::now(), why.into()));
        if !self.last_trouble.contains(why) && self.last_trouble.len() < 4096 {
            let state_dir = self.limits.state_dir.display();
            log::warn!("cannot save evidence in {state_dir}: {why}; runlag_lost_total counts this");
            self.last_trouble += why;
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
