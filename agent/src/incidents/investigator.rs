//! The agent's thread that turns long delays into incidents and history.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use runlag_capture::{Capture, NotableDelay, Notice};
use runlag_schedfile::EventWriter;
use rustc_hash::FxHashMap;
use rustix::time::{ClockId, clock_gettime};

use super::archive::{Archive, Limits};
use super::inquiry::{LEAD_NS, Subject};
use super::quota::{Allowance, Quota};
use super::story::Story;
use super::{Desk, functions};

const TICK: Duration = Duration::from_millis(500);
/// However many notices come, the thread wakes no more often than this.
const PAUSE: Duration = Duration::from_millis(20);
const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
const CHORE_INTERVAL: Duration = Duration::from_secs(10);
/// Seconds of CPU time: a reserve, and what is added to it each second.
const CPU_RESERVE: f64 = 0.25;
const CPU_SHARE: f64 = 0.01;
/// Shorter delays enter the history without functions, which can cost a symbol table to find.
const PROFILED_NS: u64 = 5_000_000;

pub struct Investigator {
    desk: Arc<Desk>,
    limits: Limits,
    archive: Option<Archive>,
    threshold_ns: u64,
    sample_hertz: u32,
    quota: Quota,
    cpu: Allowance,
    cpu_used: f64,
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
        let (quota, cpu) = (Quota::new(now), Allowance::new(CPU_RESERVE, CPU_SHARE, now));
        let (cpu_used, ongoing, last_trouble) = Default::default();
        Self {
            desk,
            limits,
            archive,
            threshold_ns,
            sample_hertz,
            quota,
            cpu,
            cpu_used,
            ongoing,
            last_trouble,
        }
    }

    pub fn run(mut self) {
        let capture = self.desk.capture.clone();
        let [mut scanned, mut flushed, mut tidied] = [Instant::now(); 3];
        let is_due = |last: &mut Instant, interval| {
            (last.elapsed() >= interval).then(|| *last = Instant::now()).is_some()
        };
        while !self.desk.is_stopping.load(Relaxed) {
            let notices = capture.notices(TICK);
            let is_quiet = notices.is_empty();
            let mut delays = self.sort_out(&capture, notices);
            if is_due(&mut scanned, TICK - PAUSE) && self.cpu_left() > 0.0 {
                delays.extend(capture.ongoing_delays(self.threshold_ns));
            }
            self.with_archive(|archive| archive.history.advance(SystemTime::now()));
            self.investigate(delays);
            if is_due(&mut flushed, FLUSH_INTERVAL) {
                self.with_archive(|archive| archive.history.flush());
            }
            if is_due(&mut tidied, CHORE_INTERVAL) {
                self.do_chores(&capture);
            }
            if !is_quiet {
                std::thread::sleep(PAUSE);
            }
        }
        let delays = self.sort_out(&capture, capture.notices(Duration::ZERO));
        self.investigate(delays);
        self.with_archive(|archive| archive.history.flush());
    }

    /// A hog often ends a delay by exiting, so its mappings are read while it is still busy.
    fn sort_out(&mut self, capture: &Capture, notices: Vec<Notice>) -> Vec<NotableDelay> {
        let mut delays = Vec::new();
        for notice in notices {
            match notice {
                Notice::Delay(delay) => delays.push(delay),
                Notice::Busy { pid, address } if self.cpu_left() > CPU_RESERVE / 2.0 => {
                    let mut processes = self.desk.processes();
                    capture
                        .local_id(pid)
                        .into_iter()
                        .for_each(|local| processes.look_at(pid, local));
                    processes.hold(pid, address);
                }
                Notice::Busy { .. } => {}
            }
        }
        delays
    }

    fn investigate(&mut self, delays: Vec<NotableDelay>) {
        let (desk, now) = (self.desk.clone(), Instant::now());
        let group_of =
            |delay: &NotableDelay| desk.inquiry().group(delay.cgroup).unwrap_or_default();
        let mut delays: Vec<_> =
            delays.iter().map(|delay| (group_of(delay), Subject::from(delay))).collect();
        // When the CPU budget runs out, it is the lesser delays of known sufferers that go without.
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
        let cpu = self.cpu_left();
        let floor = if self.quota.is_newcomer(group, now) { -CPU_RESERVE } else { 0.0 };
        let is_long = length >= self.threshold_ns;
        let is_incident = is_long
            && cpu > floor
            && (id.is_some() || self.quota.admit(group, delay.task.tid, length, now));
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
        let has_time = is_incident || cpu > 0.0;
        let lead = if is_incident { LEAD_NS } else { 0 };
        let events = if has_time { desk.inquiry().events(delay, lead)? } else { Vec::new() };
        let mut story = Story { id, ..desk.inquiry().story(subject, &events) };
        if has_time && (is_incident || length >= PROFILED_NS) {
            functions::add_from_samples(&mut story, &desk.capture, &mut desk.processes());
        }
        let saved = if is_incident { self.save(&mut story, &events) } else { Ok(()) };
        self.ongoing.entry(key).and_modify(|(id, _)| id.clone_from(&story.id));
        if let Some(archive) = self.archive.as_mut().filter(|_| is_worst) {
            archive.history.keep(group, story);
        }
        saved
    }

    fn save(&mut self, story: &mut Story, events: &[runlag_sched::Event]) -> Result<()> {
        let mut writer =
            EventWriter::new(Cursor::new(Vec::new()), crate::sched::flight::host_header()?)?;
        events.iter().try_for_each(|event| writer.write(event))?;
        if story.id.is_none() {
            self.desk.count_incident(story);
        }
        let archive =
            self.archive.as_mut().ok_or_else(|| anyhow::anyhow!("it could not be opened"))?;
        Ok(archive.store.save(story, writer.finish()?.get_ref())?)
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

    fn cpu_left(&mut self) -> f64 {
        let time = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        self.cpu
            .spend(time.as_secs_f64() - std::mem::replace(&mut self.cpu_used, time.as_secs_f64()));
        self.cpu.left(Instant::now())
    }
}
