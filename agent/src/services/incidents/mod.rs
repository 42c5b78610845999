//! Why a task waited: incidents, each cgroup's history, and the questions asked of them.

mod admission;
mod analyzer;
mod answer;
mod budgets;
mod call_waits;
mod coverage;
mod follow;
mod functions;
mod losses;
mod notice_reader;
mod ongoing;
mod open_files;
mod processes;
mod programs;
mod recent_changes;
mod recording;
mod runtimes;
mod sampler;
pub mod search;
mod settings;
mod slow_calls;
mod triage;
mod writer;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result};
use runlag_blame::Profile;
use runlag_capture::{Capture, Cause, StackSample};
use runlag_host::CgroupLevel;
use runlag_incident::archive::{Archive, Limits};
use runlag_incident::{Incident, archive, store};
use runlag_symbols::Function;
use runlag_sync::lock;

pub use self::analyzer::Analyzer;
pub use self::processes::{Processes, labels};
pub use self::programs::Program;
pub use self::sampler::{Sampler, UnwoundStack, unwind_copy};
pub use self::settings::IncidentSettings;
pub use self::slow_calls::LocalStore;
use self::writer::IncidentWriter;
use crate::services::pods::Pods;
use crate::services::tracer::Tracer;
use crate::support::feed::Feed;

const MAX_UNSAVED_MINUTES: usize = 10;

/// What the writer thread shares with the agent's servers.
pub struct IncidentService {
    capture: Arc<Capture>,
    tracer: Arc<Tracer>,
    pods: Arc<Pods>,
    level: CgroupLevel,
    state_dir: PathBuf,
    threshold_ns: u64,
    started: SystemTime,
    losses: Mutex<losses::Losses>,
    processes: Mutex<Processes>,
    /// Shared with `processes`, whose lock is held while symbols are read.
    pub sampler: Arc<Sampler>,
    save_requests: Mutex<Vec<slow_calls::SaveRequest>>,
    /// Minutes of the blame history that wait for the writer, oldest first.
    unsaved_blame: Mutex<VecDeque<Arc<Profile>>>,
    is_stopping: AtomicBool,
    /// Each incident as it is made or completed, even if it could not be saved.
    pub feed: Feed<Incident>,
    /// Of incidents, by main cause.
    pub counts: [AtomicU64; Cause::ALL.len()],
    /// Delays past the threshold that the rate limit refused.
    pub rate_limited: AtomicU64,
    /// Writes to the state directory that failed.
    pub unsaved: AtomicU64,
}

/// Stops the writer thread when dropped, once it has saved what it holds.
pub struct IncidentThreads {
    pub service: Arc<IncidentService>,
    threads: Vec<JoinHandle<()>>,
}

impl IncidentThreads {
    pub fn start(
        capture: &Arc<Capture>,
        sampler: Arc<Sampler>,
        tracer: &Arc<Tracer>,
        pods: &Arc<Pods>,
        level: CgroupLevel,
        settings: &IncidentSettings,
    ) -> Result<Self> {
        let state_dir = settings.state_dir.clone();
        let limits = Limits {
            state_dir: state_dir.clone(),
            bytes: settings.store_size,
            age: settings.store_age,
        };
        let failure = format!("cannot use {} (set by --state-dir)", state_dir.display());
        let mut losses = losses::Losses::default();
        let archive = match Archive::open(&limits) {
            Err(error) if archive::may_recover(&state_dir, &error) => {
                log::warn!(
                    "{failure}: {error}; incidents are counted but not kept until that changes"
                );
                losses.failed_write = Some((SystemTime::now(), format!("{failure}: {error}")));
                None
            }
            archive => Some(archive.context(failure)?),
        };
        let processes = Processes::new(sampler.clone());
        let threshold = settings.incident_threshold.as_nanos() as u64;
        let service = Arc::new(IncidentService {
            capture: capture.clone(),
            tracer: tracer.clone(),
            pods: pods.clone(),
            level,
            state_dir,
            sampler: sampler.clone(),
            processes: Mutex::new(processes),
            threshold_ns: threshold,
            started: SystemTime::now(),
            losses: Mutex::new(losses),
            save_requests: Mutex::default(),
            unsaved_blame: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            feed: Feed::default(),
            counts: Default::default(),
            rate_limited: AtomicU64::new(0),
            unsaved: AtomicU64::new(0),
        });
        let writer = IncidentWriter::new(service.clone(), limits, archive, threshold);
        let ((sender, delays), shared) = (sync_channel(notice_reader::BACKLOG), service.clone());
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let capture = capture.clone();
        let threads = vec![
            thread("runlag-stacks").spawn(move || sampler.run(&capture))?,
            thread("runlag-incident").spawn(move || writer.run(&delays))?,
            thread("runlag-notices").spawn(move || notice_reader::run(&shared, &sender))?,
        ];
        Ok(Self { service, threads })
    }

    pub fn is_alive(&self) -> bool {
        !self.threads.iter().any(JoinHandle::is_finished)
    }
}

impl Drop for IncidentThreads {
    fn drop(&mut self) {
        self.service.is_stopping.store(true, Relaxed);
        self.service.sampler.stop();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl IncidentService {
    pub fn recording(&self, id: u64) -> Result<std::fs::File> {
        Ok(store::open_recording(&self.state_dir, id)?)
    }

    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    /// Has the writer thread, which holds the state directory, save a minute of the blame history.
    pub fn save_blame(&self, minute: Arc<Profile>) {
        let mut unsaved = lock(&self.unsaved_blame);
        unsaved.retain(|earlier| earlier.period.start_ns != minute.period.start_ns);
        if unsaved.len() == MAX_UNSAVED_MINUTES {
            unsaved.pop_front();
            self.unsaved.fetch_add(1, Relaxed);
        }
        unsaved.push_back(minute);
    }

    /// Each sample's functions, innermost first.
    pub fn name_stacks(&self, samples: &[StackSample]) -> Vec<Vec<Function>> {
        let stacks = self.processes().name_samples(&self.capture, samples.iter());
        Function::of_stacks(stacks.iter().map(|stack| &stack.frames[..]))
    }

    fn analyzer(&self) -> Analyzer<'_> {
        Analyzer { capture: &self.capture, level: self.level }
    }

    fn processes(&self) -> MutexGuard<'_, Processes> {
        lock(&self.processes)
    }

    fn count_incident(&self, incident: &Incident) {
        if let Some(cause) = incident.delay().and_then(|delay| delay.cause) {
            self.counts[cause as usize].fetch_add(1, Relaxed);
        }
    }
}
