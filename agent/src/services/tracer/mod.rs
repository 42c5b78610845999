//! Live hardware trace. The hardware is exclusive, so one [`Tracer`] serves the agent's own mode,
//! its incidents and its clients. Its thread starts with the first request.

mod budget;

mod join;
mod scope;
mod settings;
mod snapshot;
mod stats;
mod worker;

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use runlag_api::hardware_trace::{CallBatch, TraceRequest};
use runlag_capture::{Capture, host};
use runlag_pmu::{DEVICES, Plan, Spec};
use runlag_sync::lock;
use rustix::event::{EventfdFlags, eventfd};

pub use self::scope::setup;
pub use self::settings::{HardwareArgs, Mode, Target, TraceSettings};
pub use self::snapshot::{Snapshot, begin_file};
pub use self::stats::{Counts, ERROR_KINDS, Stats};
pub use self::worker::AgentMode;
use self::worker::{Client, Message};

/// How many rounds' calls wait for a slow client.
const CLIENT_BACKLOG: usize = 32;

pub struct Tracer {
    capture: Arc<Capture>,
    agent_mode: AgentMode,
    /// The PMU's name, if the host has one.
    pub source: Option<&'static str>,
    stats: Arc<Mutex<Stats>>,
    thread: Mutex<Option<WorkerHandle>>,
    next_id: AtomicU64,
}

struct WorkerHandle {
    messages: Sender<Message>,
    /// Ends the thread's wait for its rings.
    wakeup: Arc<OwnedFd>,
    thread: JoinHandle<()>,
}

/// Takes back a request when dropped.
pub struct Registration<'a>(&'a Tracer, u64);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Leave(self.1));
    }
}

pub fn plan(events: &[Spec]) -> Result<Plan> {
    plan_with(events, false)
}

pub fn plan_with(events: &[Spec], is_per_thread: bool) -> Result<Plan> {
    let plan = Plan::with(Path::new(DEVICES), events, is_per_thread)?;
    ensure!(
        host::pid_namespace() == host::HOST_PID_NAMESPACE,
        "hardware trace needs the host's pid namespace to tell processes apart; run runlag on the host, or with hostPID"
    );
    Ok(plan)
}

impl Tracer {
    /// For a standalone command, which traces only on request.
    pub fn standalone(capture: &Arc<Capture>) -> Self {
        Self::new(capture, AgentMode::default())
    }

    fn new(capture: &Arc<Capture>, agent_mode: AgentMode) -> Self {
        let source = runlag_pmu::Pmu::find(Path::new(DEVICES), &runlag_pmu::Kind::ALL);
        let (stats, thread, next_id) = Default::default();
        let source = source.ok().map(|pmu| pmu.kind.name());
        Self { capture: capture.clone(), agent_mode, source, stats, thread, next_id }
    }

    /// Starts the mode of the settings. Only `sample` carries on where it cannot trace.
    pub fn for_agent(capture: &Arc<Capture>, agent_mode: AgentMode) -> Result<Self> {
        let (mode, mut tracer) = (agent_mode.mode, Self::new(capture, agent_mode));
        if mode == Mode::Off {
            return Ok(tracer);
        }
        let started =
            tracer.agent_mode.plan(&tracer.agent_mode.request.hardware.events).and_then(|plan| {
                tracer.ask(Message::Begin)??;
                Ok(plan)
            });
        match started {
            Ok(plan) => {
                log::info!(
                    "hardware trace: {mode} with {}/{}/",
                    plan.pmu.kind.name(),
                    plan.terms()
                );
                if let Some(why) = plan.timing_problem() {
                    log::warn!("calls cannot be timed: {why}");
                }
            }
            Err(error) if mode == Mode::Sample => {
                log::warn!("{error:#}; continuing without hardware trace");
                tracer.stop();
                tracer.agent_mode.mode = Mode::Off;
            }
            Err(error) => return Err(error.context(format!("--hw-trace {mode}"))),
        }
        Ok(tracer)
    }

    pub fn mode(&self) -> Mode {
        self.agent_mode.mode
    }

    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        lock(&self.stats)
    }

    pub fn counts(&self) -> Counts {
        self.stats().counts
    }

    /// The trace that is still held of one CPU, with its functions during `span`, or of all.
    pub fn snapshots(&self, cpu: Option<u32>, span: RangeInclusive<u64>) -> Option<Snapshot> {
        let is_running = lock(&self.thread).is_some();
        if !is_running {
            return None;
        }
        self.ask(|reply| Message::Snapshot { cpu, span, reply }).ok()?
    }

    /// What `cpu` ran during `span`, if it is being traced. In `sample`, it is from now on.
    pub fn snapshot(&self, cpu: u32, span: RangeInclusive<u64>) -> Option<Snapshot> {
        self.snapshots(Some(cpu), span)
    }

    /// Traces for `request` until the registration is dropped. Returns once tracing is on.
    pub fn follow(&self, request: TraceRequest) -> Result<(Registration<'_>, Receiver<CallBatch>)> {
        let (batches, received) = mpsc::sync_channel(CLIENT_BACKLOG);
        let registration = self.registration();
        self.ask(|reply| {
            Message::Follow(Client::new(registration.1, request, batches, reply).into())
        })??;
        Ok((registration, received))
    }

    /// Leaves the hardware to others until the registration is dropped.
    pub fn release_hardware(&self) -> Result<Registration<'_>> {
        let registration = self.registration();
        self.ask(|reply| Message::Release(registration.1, reply))?;
        Ok(registration)
    }

    fn registration(&self) -> Registration<'_> {
        Registration(self, self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    fn ask<T>(&self, message: impl FnOnce(Sender<T>) -> Message) -> Result<T> {
        let (reply, replies) = mpsc::channel();
        self.send(message(reply))?;
        replies.recv().context("the trace thread has died")
    }

    fn send(&self, message: Message) -> Result<()> {
        let mut handle = lock(&self.thread);
        let handle = match handle.take().filter(|handle| !handle.thread.is_finished()) {
            Some(running) => handle.insert(running),
            None => handle.insert(self.spawn()?),
        };
        handle.messages.send(message).map_err(|_| anyhow!("the trace thread has died"))?;
        Ok(rustix::io::write(&handle.wakeup, &1u64.to_ne_bytes()).map(drop)?)
    }

    fn spawn(&self) -> Result<WorkerHandle> {
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (messages, received) = mpsc::channel();
        let (capture, agent_mode, stats) =
            (self.capture.clone(), self.agent_mode.clone(), self.stats.clone());
        let thread_wakeup = wakeup.clone();
        let work = move || worker::run(&capture, agent_mode, &stats, &received, &thread_wakeup);
        let thread = std::thread::Builder::new().name("runlag-trace".into()).spawn(work)?;
        Ok(WorkerHandle { messages, wakeup, thread })
    }

    fn stop(&self) {
        if let Some(WorkerHandle { messages, wakeup, thread }) = lock(&self.thread).take() {
            drop(messages);
            let _ = rustix::io::write(&wakeup, &1u64.to_ne_bytes());
            let _ = thread.join();
        }
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A batch comes at least this often, so that either side notices the other's leaving.
const HEARTBEAT: Duration = Duration::from_millis(200);

/// An empty batch if none comes in time, and `None` once the traced processes have ended.
pub fn next_batch(batches: &Receiver<CallBatch>) -> Option<CallBatch> {
    match batches.recv_timeout(HEARTBEAT) {
        Err(RecvTimeoutError::Disconnected) => None,
        batch => Some(batch.unwrap_or_default()),
    }
}
