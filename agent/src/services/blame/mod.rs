//! Continuous accounting of all delay by victim, cause, blocker and stack.
//!
//! Its thread reads the flight recorder about once a second, as any client does, so the scheduler's
//! hooks do nothing for it.

mod names;
mod reader;
mod recent;
pub mod search;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result};
use runlag_api::blame::{BlameAnswer, BlameQuery};
use runlag_blame::{Interval, Profile, Time};
use runlag_capture::{Capture, Cause};
use runlag_host::CgroupLevel;
use runlag_sync::lock;
use runlag_tracelive::thread_time;
use rustc_hash::FxHashMap;

use self::reader::Reader;
use self::recent::Recent;
use crate::services::incidents::IncidentService;
use crate::services::pods::Pods;
use crate::support::feed::Feed;
use crate::support::token_bucket::TokenBucket;

/// However many questions come, the flight recorder is read no more often than this, after a burst.
const READS_PER_SECOND: f64 = 20.0;

#[derive(clap::Args, Debug)]
pub struct BlameSettings {
    /// Account for all delay by blocker and stack, for `runlag blame` and the blocker series
    #[arg(long, value_name = "on|off", default_value = "on", hide_possible_values = true)]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    pub blame: bool,
}

/// The `other_cgroup` part of a cgroup's delay, by the victim's and the blocker's cgroup.
pub type BlockerTimes = FxHashMap<[Option<Arc<str>>; 2], Time>;

enum Request {
    /// Answered once the accounts reach the present.
    CatchUp(Sender<()>),
    Stop,
}

pub struct BlameService {
    capture: Arc<Capture>,
    incidents: Arc<IncidentService>,
    pods: Arc<Pods>,
    level: CgroupLevel,
    requests: Sender<Request>,
    recent: Mutex<Recent>,
    /// Since the metrics last took them.
    blocker_times: Mutex<BlockerTimes>,
    /// Each minute once it is over, and the last one when the agent stops.
    pub minutes: Feed<Profile>,
    pub cpu_ns: AtomicU64,
}

/// Stops the thread when dropped, once it has handed its last minute over to be saved.
pub struct BlameThread {
    pub service: Arc<BlameService>,
    thread: Option<JoinHandle<()>>,
}

impl BlameThread {
    pub fn start(
        capture: &Arc<Capture>,
        incidents: &Arc<IncidentService>,
        pods: &Arc<Pods>,
        level: CgroupLevel,
        sample_hertz: u32,
    ) -> Result<Self> {
        let (sender, requests) = channel();
        let service = Arc::new(BlameService {
            capture: capture.clone(),
            incidents: incidents.clone(),
            pods: pods.clone(),
            level,
            requests: sender,
            recent: Mutex::default(),
            blocker_times: Mutex::default(),
            minutes: Feed::default(),
            cpu_ns: AtomicU64::new(0),
        });
        let (shared, thread) =
            (service.clone(), std::thread::Builder::new().name("runlag-blame".into()));
        let thread = thread.spawn(move || shared.run(&requests, sample_hertz))?;
        Ok(Self { service, thread: Some(thread) })
    }

    pub fn is_alive(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for BlameThread {
    fn drop(&mut self) {
        let _ = self.service.requests.send(Request::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl BlameService {
    pub fn answer(&self, mut query: BlameQuery) -> Result<BlameAnswer> {
        let (reply, caught_up) = channel();
        let _ = self.requests.send(Request::CatchUp(reply));
        caught_up.recv().context("the agent is stopping")?;
        query.selection.pod_uids = self.pods.directory().find(&query.selection.pod);
        let held = lock(&self.recent).held_for(search::unix_ns(query.since));
        search::answer_from(&query, self.incidents.state_dir(), &held)
    }

    pub fn take_blocker_times(&self) -> BlockerTimes {
        std::mem::take(&mut lock(&self.blocker_times))
    }

    fn run(&self, requests: &Receiver<Request>, sample_hertz: u32) {
        let mut reader = Reader::new(&self.capture, &self.incidents, sample_hertz);
        let mut reads = TokenBucket::new(READS_PER_SECOND, READS_PER_SECOND, Instant::now());
        loop {
            let first = match requests.recv_timeout(reader.next_pause()) {
                Err(RecvTimeoutError::Timeout) => None,
                request => Some(request.unwrap_or(Request::Stop)),
            };
            std::thread::sleep(reads.time_until_available(Instant::now()));
            reads.spend(1.0);
            let requests = Vec::from_iter(first.into_iter().chain(requests.try_iter()));
            let is_last = requests.iter().any(|request| matches!(request, Request::Stop));
            let mut names = names::HostNames::new(&self.capture, &self.pods, self.level);
            let profile = reader.read(&mut names, |interval| self.count_blockers(interval));
            if let Some((minute, is_complete)) = lock(&self.recent).add(profile, is_last) {
                if is_complete {
                    self.minutes.publish(&minute);
                }
                self.incidents.save_blame(minute);
            }
            self.cpu_ns.store(thread_time().as_nanos() as u64, Relaxed);
            for request in requests {
                if let Request::CatchUp(reply) = request {
                    let _ = reply.send(());
                }
            }
            if is_last {
                return;
            }
        }
    }

    fn count_blockers(&self, interval: &Interval) {
        let mut times = lock(&self.blocker_times);
        for (account, time) in interval.times() {
            if account.cause == Some(Cause::OtherCgroup) {
                let blocker = account.blocker.workload().and_then(|blocker| blocker.cgroup.clone());
                *times.entry([account.victim.cgroup.clone(), blocker]).or_default() += time;
            }
        }
    }
}
