//! Why a task waited: incidents, each cgroup's history, and the questions asked of them.

mod admission;
mod answer;
mod archive;
pub mod call;
mod coverage;
pub mod deposit;
mod disk;
mod eviction;
mod functions;
mod heading;
mod history;
mod inquiry;
mod investigator;
mod lookout;
pub mod lookup;
mod losses;
mod minute;
pub mod narrate;
mod ongoing;
mod processes;
mod programs;
pub mod query;
mod quota;
mod recording;
mod store;
pub mod story;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result};
use runlag_capture::{Capture, Causes, lock};

pub use archive::DEFAULT_STATE_DIR;
pub use inquiry::Inquiry;
pub use processes::{Processes, RawStack, labels};
pub use programs::ProgramKey;

use crate::hwtrace::Tracer;
use crate::metrics::CgroupLevel;
use crate::pods::Pods;
use crate::settings::Settings;
use archive::{Archive, Limits};
use investigator::Investigator;

/// What the investigator shares with the agent's servers.
pub struct Desk {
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
    programs: programs::Programs,
    deposits: Mutex<Vec<deposit::SaveRequest>>,
    is_stopping: AtomicBool,
    /// By cause.
    pub incidents: [AtomicU64; Causes::NAMES.len()],
    /// Delays past the threshold that the quotas turned away.
    pub thinned: AtomicU64,
    /// Writes to the state directory that failed.
    pub unsaved: AtomicU64,
}

/// Stops the investigator when dropped, once it has saved what it holds.
pub struct Watch {
    pub desk: Arc<Desk>,
    threads: Vec<JoinHandle<()>>,
}

impl Watch {
    pub fn start(
        capture: &Arc<Capture>,
        tracer: &Arc<Tracer>,
        pods: &Arc<Pods>,
        settings: &Settings,
    ) -> Result<Self> {
        let state_dir = settings.state_dir.clone();
        let limits = Limits {
            state_dir: state_dir.clone(),
            bytes: settings.store_size,
            age: settings.store_age,
        };
        let trouble = format!("cannot use {} (set by --state-dir)", state_dir.display());
        let mut losses = losses::Losses::default();
        let archive = match Archive::open(&limits) {
            Err(error) if archive::may_recover(&state_dir, &error) => {
                log::warn!(
                    "{trouble}: {error}; incidents are counted but not kept until that changes"
                );
                losses.failed_write = Some((SystemTime::now(), format!("{trouble}: {error}")));
                None
            }
            archive => Some(archive.context(trouble)?),
        };
        let processes = Processes::new();
        let threshold = settings.incident_threshold.as_nanos() as u64;
        let desk = Arc::new(Desk {
            capture: capture.clone(),
            tracer: tracer.clone(),
            pods: pods.clone(),
            level: settings.cgroup_level,
            state_dir,
            programs: processes.programs.clone(),
            processes: Mutex::new(processes),
            threshold_ns: threshold,
            started: SystemTime::now(),
            losses: Mutex::new(losses),
            deposits: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            incidents: Default::default(),
            thinned: AtomicU64::new(0),
            unsaved: AtomicU64::new(0),
        });
        let investigator =
            Investigator::new(desk.clone(), limits, archive, threshold, settings.sample_rate);
        let ((sender, delays), shared) = (sync_channel(lookout::BACKLOG), desk.clone());
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let threads = vec![
            thread("runlag-incident").spawn(move || investigator.run(&delays))?,
            thread("runlag-lookout").spawn(move || lookout::run(&shared, &sender))?,
        ];
        Ok(Self { desk, threads })
    }

    pub fn is_alive(&self) -> bool {
        !self.threads.iter().any(JoinHandle::is_finished)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.desk.is_stopping.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Desk {
    pub fn recording(&self, id: u64) -> Result<std::fs::File> {
        Ok(store::open_recording(&self.state_dir, id)?)
    }

    fn inquiry(&self) -> Inquiry<'_> {
        Inquiry { capture: &self.capture, level: self.level }
    }

    fn processes(&self) -> MutexGuard<'_, Processes> {
        lock(&self.processes)
    }

    fn count_incident(&self, story: &story::Story) {
        let cause = Causes::NAMES.iter().position(|name| Some(*name) == story.cause.as_deref());
        if let Some(cause) = cause {
            self.incidents[cause].fetch_add(1, Relaxed);
        }
    }
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
