//! The agent's thread that turns long delays into incidents and history.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use runlag_capture::{Capture, NotableDelay};
use rustc_hash::FxHashMap;

use super::archive::{Archive, Limits};
use super::deposit::Deposit;
use super::inquiry::{LEAD_NS, Subject};
use super::lookout::{PAUSE, TICK};
use super::quota::{Budgets, Quota};
use super::story::Story;
use super::{Desk, functions, store};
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
    quota: Quota,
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
        let (quota, budgets) = (Quota::new(now), Budgets::new(now));
        let (ongoing, last_trouble) = Default::default();
        Self {
            desk,
            limits,
            archive,
            threshold_ns,
            sample_hertz,
            quota,
            budgets,
            ongoing,
            last_trouble,
        }
    }

    /// Until the lookout leaves.
    pub fn run(mut self, lookout: &Receiver<Vec<NotableDelay>>) {
        let capture = self.desk.capture.clone();
        let [mut scanned, mut flushed, mut tidied] = [Instant::now(); 3];
        let is_due = |last: &mut Instant, interval| {
            (last.elapsed() >= interval).then(|| *last = Instant::now()).is_some()
        };
        while let Ok(mut delays) = lookout.recv() {
            delays.extend(lookout.try_iter().flatten());
            if is_due(&mut scanned, TICK - PAUSE) {
                let scan = || capture.ongoing_delays(self.threshold_ns);
                delays.extend(self.budgets.scans.attempt(scan).unwrap_or_default());
            }
            self.with_archive(|archive| archive.history.advance(SystemTime::now()));
            self.investigate(delays);
            let deposits = std::mem::take(&mut *self.desk.deposits());
            for Deposit { mut story, events, receipt } in deposits {
                let _ = receipt.send(self.save(&mut story, &events, None).map(|()| story));
            }
            if is_due(&mut flushed, FLUSH_INTERVAL) {
                self.with_archive(|archive| archive.history.flush());
            }
            if is_due(&mut tidied, CHORE_INTERVAL) {
                self.do_chores(&capture);
            }
        }
        self.with_archive(|archive| archive.history.flush());
    }

    fn investigate(&mut self, delays: Vec<NotableDelay>) {
        let (desk, now) = (self.desk.clone(), Instant::now());
        let group_of =
            |delay: &NotableDelay| desk.inquiry().group(delay.cgroup).unwrap_or_default();
        let mut delays: Vec<_> =
            delays.iter().map(|delay| (group_of(delay), Subject::from(delay))).collect();
        // When a budget or quota runs out, it is the lesser delays of known sufferers that go without.
        delays.sort_by_key(|(group, it)| {
            (!self.quota.is_newcomer(group, now), std::cmp::Reverse(it.delay.length()))
        });
        for (group, subject) in delays {
            if let Err(error) = self.look_into(&group, &subject, now) {
                self.desk.unsaved.fetch_add(1, Relaxed);
                self.complain(format!(
                    "cannot keep an incident in {}: {error:#}",
                    self.limits.state_dir.display()
                ));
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
        let is_long = length >= self.threshold_ns;
        let is_incident =
            is_long && (id.is_some() || self.quota.admit(group, delay.task.tid, length, now));
        self.desk.thinned.fetch_add(
            u64::from(is_long && !is_incident && !subject.is_ongoing && id.is_none()),
            Relaxed,
        );
        if subject.is_ongoing {
            self.ongoing.insert(key, (id.clone(), length));
        }
        let is_worst =
            self.archive.as_ref().is_some_and(|archive| archive.history.wants(group, length));
        if !is_incident && !is_worst {
            return Ok(());
        }

        let desk = self.desk.clone();
        // First, while the ring still reaches back to the delay.
        let trace =
            is_incident.then(|| desk.tracer.snapshot(delay.cpu, delay.ready..=delay.end)).flatten();
        let read = |lead| desk.inquiry().events(delay, lead);
        let events = if is_incident {
            Some(read(LEAD_NS))
        } else {
            self.budgets.history.attempt(|| read(0))
        };
        let events = events.transpose()?.unwrap_or_default();
        let mut story = Story { id, ..desk.inquiry().story(subject, &events) };
        story.name_pods(&desk.pods.directory());
        let mut profile = || {
            if !trace.as_ref().is_some_and(|trace| functions::add_from_trace(&mut story, trace)) {
                functions::add_from_samples(&mut story, &desk.capture, &mut desk.processes());
            }
        };
        if is_incident {
            profile();
        } else if length >= PROFILED_NS {
            self.budgets.profiles.attempt(profile);
        }
        let saved =
            if is_incident { self.save(&mut story, &events, trace.as_ref()) } else { Ok(()) };
        self.ongoing.entry(key).and_modify(|(id, _)| id.clone_from(&story.id));
        if let Some(archive) = self.archive.as_mut().filter(|_| is_worst) {
            archive.history.keep(group, story);
        }
        saved
    }

    fn save(
        &mut self,
        story: &mut Story,
        events: &[runlag_sched::Event],
        trace: Option<&Snapshot>,
    ) -> Result<()> {
        let recording = store::recording_of(events, trace)?;
        if story.id.is_none() {
            self.desk.count_incident(story);
        }
        let archive =
            self.archive.as_mut().ok_or_else(|| anyhow::anyhow!("it could not be opened"))?;
        Ok(archive.store.save(story, &recording)?)
    }

    fn do_chores(&mut self, capture: &Capture) {
        if self.archive.is_none() {
            self.archive = Archive::open(&self.limits).ok();
        }
        self.with_archive(|archive| archive.store.prune(SystemTime::now()));
        self.desk.processes().expire();
        self.ongoing.retain(|&(tid, ready), _| capture.is_waiting(tid, ready));
        if self.sample_hertz > 0 {
            // Follows CPU hot-plug. A lack of privilege was reported at the start.
            let _ = capture.sample_stacks(self.sample_hertz);
        }
    }

    fn with_archive(&mut self, action: impl FnOnce(&mut Archive) -> std::io::Result<()>) {
        if let Some(Err(error)) = self.archive.as_mut().map(action) {
            self.desk.unsaved.fetch_add(1, Relaxed);
            self.complain(format!("cannot write to {}: {error}", self.limits.state_dir.display()));
        }
    }

    fn complain(&mut self, trouble: String) {
        if !self.last_trouble.contains(&trouble) && self.last_trouble.len() < 4096 {
            log::warn!("{trouble}; runlag_lost_total counts such failures");
            self.last_trouble += &trouble;
        }
    }
}
