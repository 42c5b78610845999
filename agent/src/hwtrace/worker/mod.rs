//! The trace thread: decides what the hardware should be doing, and keeps it at that.

mod active;
mod client;
mod own;

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::Result;
use runlag_capture::Capture;
use runlag_pmu::Error;
use runlag_tracelive::{Decoding, Files, Histograms, Patterns};
use rustc_hash::FxHashSet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::active::Active;
pub use self::client::Client;
pub use self::own::Own;
use self::own::Sampling;
use super::budget::Budget;
use super::{Mode, Snapshot, Stats, lock};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// An open file keeps its space and its file system in use.
const FILES_LIFE: Duration = Duration::from_secs(900);

pub enum Order {
    /// Answered once the agent's own mode has been tried.
    Begin(Sender<Result<()>>),
    Follow(Box<Client>),
    Lend(u64, Sender<()>),
    /// Ends a `Follow` or a `Lend`.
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
    own: Own,
    stats: &'a Mutex<Stats>,
    clients: Vec<Client>,
    borrowers: Vec<u64>,
    beginner: Option<Sender<Result<()>>>,
    sampling: Sampling,
    active: Option<Active<'a>>,
    /// With the functions and the shortest call that it watches for.
    decoding: Option<(Decoding, (Vec<String>, u64))>,
    files: (Files, Instant),
    histograms: Histograms,
    budget: Budget,
    retry_at: Instant,
    /// The warnings that have been given.
    said: FxHashSet<String>,
}

pub fn run(
    capture: &Capture,
    own: Own,
    stats: &Mutex<Stats>,
    orders: &Receiver<Order>,
    bell: &OwnedFd,
) {
    let mut worker = Worker {
        histograms: Histograms::new(
            Patterns::new(&own.wish.functions),
            own.bounds.clone(),
            own.most_functions,
        ),
        capture,
        own,
        stats,
        clients: Vec::new(),
        borrowers: Vec::new(),
        beginner: None,
        sampling: Sampling::new(),
        active: None,
        decoding: None,
        files: (Files::default(), Instant::now()),
        budget: Budget::new(),
        retry_at: Instant::now(),
        said: FxHashSet::default(),
    };
    // The first order comes before any work, so that it hears how that went.
    let Ok(first) = orders.recv() else { return };
    worker.obey(first);
    loop {
        let pause = worker.reconcile();
        match &mut worker.active {
            Some(active) => active.wait(bell.as_fd()),
            None => {
                let pause = pause.and_then(|pause| Timespec::try_from(pause).ok());
                let _ = poll(&mut [PollFd::new(bell, PollFlags::IN)], pause.as_ref());
            }
        }
        let _ = rustix::io::read(bell, &mut [0; 8]);
        loop {
            match orders.try_recv() {
                Ok(order) => worker.obey(order),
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
    fn obey(&mut self, order: Order) {
        match order {
            Order::Begin(reply) => self.beginner = Some(reply),
            Order::Follow(client) => {
                let others = self.own.streaming_wish().or(self.clients.first().map(|it| &it.wish));
                let is_lent = !self.borrowers.is_empty();
                self.clients.extend(client.admit(others, &self.own.wish, is_lent));
                self.retry_at = Instant::now();
            }
            Order::Lend(id, reply) => {
                self.borrowers.push(id);
                self.close();
                let _ = reply.send(());
            }
            Order::Leave(id) => {
                self.clients.retain(|client| client.id != id);
                self.borrowers.retain(|borrower| *borrower != id);
            }
            Order::Snapshot { cpu, span, reply } => {
                let snapshot = self.snapshot(cpu, &span).unwrap_or_else(|error| {
                    self.fail(error.into());
                    None
                });
                let _ = reply.send(snapshot);
                if let (Mode::Sample, Some(cpu)) = (self.own.mode, cpu) {
                    self.sampling.arm(cpu);
                }
            }
        }
    }

    fn charge(&mut self, helpers_time: Duration) {
        lock(self.stats).counts.cpu_time += self.budget.settle(helpers_time);
    }

    /// Opens and closes sessions as the demands have it. Without one, says when to look again.
    fn reconcile(&mut self) -> Option<Duration> {
        self.charge(Duration::ZERO);
        self.budget.set(self.own.share(!self.clients.is_empty()));
        let running = self.active.as_ref().map(|active| &active.job);
        let job = match self.borrowers.is_empty() {
            true => self.own.job(&self.clients, running, &mut self.sampling),
            false => None,
        };
        let is_worn = self.files.1.elapsed() > FILES_LIFE
            || self.files.0.is_full()
            || self.decoding.as_ref().is_some_and(|(decoding, _)| decoding.is_full());
        if is_worn || self.budget.is_overdrawn() || job.as_ref() != running {
            self.close();
        }
        if is_worn || job.is_none() && self.own.mode != Mode::Sample {
            (self.decoding, self.files) = (None, (Files::default(), Instant::now()));
        }
        let Some(job) = job else {
            return self.sampling.time_to_window(&self.own, &self.borrowers);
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
        self.clients.iter_mut().for_each(Client::welcome);
        self.beginner.take().map(|reply| reply.send(Ok(())));
        None
    }

    /// The newest demand gets the blame. With none to tell, tracing is tried again and again.
    fn fail(&mut self, error: anyhow::Error) {
        self.active.iter_mut().for_each(|active| active.is_broken = true);
        self.close();
        let cause = error.downcast_ref::<Error>();
        let is_busy = matches!(cause, Some(Error::Busy));
        lock(self.stats).counts.add_error(if is_busy { "busy" } else { "setup" }, 1);
        if let Some(client) = self.clients.pop() {
            return client.refuse(error);
        }
        if let Some(Error::NoProcess(pid)) = cause {
            self.own.forget_process(*pid);
        }
        self.retry_at = Instant::now() + RETRY_INTERVAL;
        match self.beginner.take() {
            Some(reply) if !is_busy => drop(reply.send(Err(error))),
            beginner => {
                self.warn(format!("hardware trace is waiting: {error:#}"));
                beginner.map(|reply| reply.send(Ok(())));
            }
        }
    }

    fn warn(&mut self, warning: String) {
        if self.said.len() < 64 && !self.said.contains(&warning) {
            log::warn!("{warning}");
            self.said.insert(warning);
        }
    }
}
