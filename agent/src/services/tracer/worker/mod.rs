//! The trace thread: decides what the hardware should be doing, and keeps it at that.

mod active;
mod agent_mode;
mod client;
mod turns;

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::Result;
use runlag_capture::Capture;
use runlag_pmu::Error;
use runlag_sync::lock;
use runlag_tracelive::{Files, Histograms, LiveDecoder, Patterns};
use rustc_hash::FxHashSet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::active::Active;
pub use self::agent_mode::AgentMode;
use self::agent_mode::Sampling;
pub use self::client::Client;
use super::budget::Budget;
use super::{Mode, Snapshot, Stats};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// An open file keeps its space and its file system in use.
const FILES_LIFE: Duration = Duration::from_secs(900);

pub enum Message {
    /// Answered once the agent's own mode has been tried.
    Begin(Sender<Result<()>>),
    Follow(Box<Client>),
    Release(u64, Sender<()>),
    /// Ends a `Follow` or a `Release`.
    Leave(u64),
    /// Of one CPU, with its functions, or of all without.
    Snapshot {
        cpu: Option<u32>,
        span: RangeInclusive<u64>,
        reply: Sender<Option<Snapshot>>,
    },
}

struct Worker<'a> {
    capture: &'a Capture,
    agent_mode: AgentMode,
    stats: &'a Mutex<Stats>,
    clients: Vec<Client>,
    reservations: Vec<u64>,
    start_reply: Option<Sender<Result<()>>>,
    sampling: Sampling,
    active: Option<Active<'a>>,
    /// With the functions and the shortest call that it watches for.
    decoding: Option<(LiveDecoder, (Vec<String>, u64))>,
    files: (Files, Instant),
    histograms: Histograms,
    budget: Budget,
    retry_at: Instant,
    /// The warnings that have been given.
    warned: FxHashSet<String>,
}

pub fn run(
    capture: &Capture,
    agent_mode: AgentMode,
    stats: &Mutex<Stats>,
    messages: &Receiver<Message>,
    wakeup: &OwnedFd,
) {
    let mut worker = Worker {
        histograms: Histograms::new(
            Patterns::new(&agent_mode.request.functions),
            agent_mode.bounds.clone(),
            agent_mode.max_functions,
        ),
        capture,
        agent_mode,
        stats,
        clients: Vec::new(),
        reservations: Vec::new(),
        start_reply: None,
        sampling: Sampling::new(),
        active: None,
        decoding: None,
        files: (Files::default(), Instant::now()),
        budget: Budget::new(),
        retry_at: Instant::now(),
        warned: FxHashSet::default(),
    };
    // The first message comes before any work, so that it learns how that went.
    let Ok(first) = messages.recv() else { return };
    worker.handle(first);
    loop {
        let pause = worker.reconcile();
        match &mut worker.active {
            Some(active) => active.wait(wakeup.as_fd()),
            None => {
                let pause = pause.and_then(|pause| Timespec::try_from(pause).ok());
                let _ = poll(&mut [PollFd::new(wakeup, PollFlags::IN)], pause.as_ref());
            }
        }
        let _ = rustix::io::read(wakeup, &mut [0; 8]);
        loop {
            match messages.try_recv() {
                Ok(message) => worker.handle(message),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        if let Err(error) = worker.step() {
            worker.fail(error.into());
        }
    }
}

impl Worker<'_> {
    fn handle(&mut self, message: Message) {
        match message {
            Message::Begin(reply) => self.start_reply = Some(reply),
            Message::Follow(client) => {
                let others = self
                    .agent_mode
                    .streaming_request()
                    .or(self.clients.first().map(|it| &it.request));
                let is_reserved = !self.reservations.is_empty();
                if let Some(client) = client.admit(others, &self.agent_mode, is_reserved) {
                    self.clients.push(client);
                }
                self.retry_at = Instant::now();
            }
            Message::Release(id, reply) => {
                self.reservations.push(id);
                self.close();
                let _ = reply.send(());
            }
            Message::Leave(id) => {
                self.clients.retain(|client| client.id != id);
                self.reservations.retain(|reservation| *reservation != id);
            }
            Message::Snapshot { cpu, span, reply } => {
                let snapshot = self.snapshot(cpu, &span).unwrap_or_else(|error| {
                    self.fail(error.into());
                    None
                });
                let _ = reply.send(snapshot);
                if let (Mode::Sample, Some(cpu)) = (self.agent_mode.mode, cpu) {
                    self.sampling.arm(cpu);
                }
            }
        }
    }

    fn charge(&mut self, workers_time: Duration) {
        lock(self.stats).counts.cpu_time += self.budget.settle(workers_time);
    }

    /// Opens and closes sessions as the requests have it. Without one, says when to look again.
    fn reconcile(&mut self) -> Option<Duration> {
        self.charge(Duration::ZERO);
        self.budget.set(self.agent_mode.share(!self.clients.is_empty()));
        let running = self.active.as_ref().map(|active| &active.job);
        let job = if self.reservations.is_empty() {
            self.agent_mode.job(&self.clients, running, &mut self.sampling, self.capture)
        } else {
            None
        };
        let needs_reset = self.files.1.elapsed() > FILES_LIFE
            || self.files.0.is_full()
            || self.decoding.as_ref().is_some_and(|(decoding, _)| decoding.is_full());
        if needs_reset || self.budget.is_overdrawn() || job.as_ref() != running {
            self.close();
        }
        if needs_reset || job.is_none() && self.agent_mode.mode != Mode::Sample {
            (self.decoding, self.files) = (None, (Files::default(), Instant::now()));
        }
        let Some(job) = job else {
            return self.sampling.time_to_window(&self.agent_mode, &self.reservations);
        };
        let pause = self
            .retry_at
            .saturating_duration_since(Instant::now())
            .max(self.budget.time_to_recover());
        if self.active.is_none() {
            if !pause.is_zero() {
                return Some(pause);
            }
            if let Err(error) = self.open(job) {
                self.fail(error);
                return Some(Duration::ZERO);
            }
        }
        self.clients.iter_mut().for_each(Client::confirm);
        if let Some(reply) = self.start_reply.take() {
            let _ = reply.send(Ok(()));
        }
        None
    }

    /// The newest request gets the blame. With none to tell, tracing is tried again and again.
    fn fail(&mut self, error: anyhow::Error) {
        if let Some(active) = &mut self.active {
            active.is_broken = true;
        }
        self.close();
        let cause = error.downcast_ref::<Error>();
        let is_busy = matches!(cause, Some(Error::Busy));
        lock(self.stats).counts.add_error(if is_busy { "busy" } else { "setup" }, 1);
        if let Some(client) = self.clients.pop() {
            return client.refuse(error);
        }
        if let Some(Error::NoProcess(pid)) = cause {
            self.agent_mode.forget_process(*pid);
        }
        self.retry_at = Instant::now() + RETRY_INTERVAL;
        match self.start_reply.take() {
            Some(reply) if !is_busy => drop(reply.send(Err(error))),
            start_reply => {
                self.warn(format!(
                    "hardware trace cannot start yet, and will be retried: {error:#}"
                ));
                if let Some(reply) = start_reply {
                    let _ = reply.send(Ok(()));
                }
            }
        }
    }

    fn warn(&mut self, warning: String) {
        if self.warned.len() < 64 && !self.warned.contains(&warning) {
            log::warn!("{warning}");
            self.warned.insert(warning);
        }
    }
}
