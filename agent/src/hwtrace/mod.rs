//! Live hardware trace. The hardware is exclusive, so one [`Tracer`] serves the agent's own mode,
//! its incidents and its clients. Its thread starts with the first demand.

mod budget;
pub mod features;
mod feed;
mod join;
mod recording;
pub mod self_test;
mod settings;
mod snapshot;
mod stats;
mod wish;
mod worker;

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, ensure};
use runlag_capture::{Capture, host, lock};
use runlag_pmu::{DEVICES, Plan, Spec};
use rustix::event::{EventfdFlags, eventfd};

pub use feed::{Calls, Request, follow, save_recent, serve};
pub use recording::Recording;
pub use settings::{Hardware, Mode, Target, TraceSettings};
pub use snapshot::{Snapshot, begin_file};
pub use stats::{Counts, ERROR_KINDS, Stats};
pub use wish::{CallBatch, CallRow, Wish};

use crate::settings::Settings;
use worker::{Client, Order, Own};

/// How many rounds' calls wait for a slow client.
const CLIENT_BACKLOG: usize = 32;

pub struct Tracer {
    capture: Arc<Capture>,
    own: Own,
    /// The PMU's name, if the host has one.
    pub source: Option<&'static str>,
    stats: Arc<Mutex<Stats>>,
    thread: Mutex<Option<Link>>,
    next_id: AtomicU64,
}

struct Link {
    orders: Sender<Order>,
    /// Ends the thread's wait for its rings.
    bell: Arc<OwnedFd>,
    thread: JoinHandle<()>,
}

/// Takes back an order when dropped.
pub struct Ticket<'a>(&'a Tracer, u64);

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let _ = self.0.send(Order::Leave(self.1));
    }
}

fn plan(events: &[Spec]) -> Result<Plan> {
    plan_with(events, false)
}

fn plan_with(events: &[Spec], is_per_thread: bool) -> Result<Plan> {
    crate::tier::allow_trace()?;
    let plan = Plan::with(Path::new(DEVICES), events, is_per_thread)?;
    ensure!(
        host::pid_namespace() == host::HOST_PID_NAMESPACE,
        "hardware trace needs the host's pid namespace, to tell whose code it is"
    );
    Ok(plan)
}

impl Tracer {
    fn new(capture: &Arc<Capture>, own: Own) -> Self {
        let source = runlag_pmu::Pmu::find(Path::new(DEVICES), &runlag_pmu::Kind::ALL);
        let (stats, thread, next_id) = Default::default();
        let source = source.ok().map(|pmu| pmu.kind.name());
        Self { capture: capture.clone(), own, source, stats, thread, next_id }
    }

    /// Starts the mode of the settings. Only `sample` carries on where it cannot trace.
    pub fn for_agent(capture: &Arc<Capture>, settings: &Settings) -> Result<Self> {
        let own = Own::new(settings);
        let (mode, mut tracer) = (own.mode, Self::new(capture, own));
        if mode == Mode::Off {
            return Ok(tracer);
        }
        let started = plan(&tracer.own.wish.hardware.hw_trace_event).and_then(|plan| {
            tracer.ask(Order::Begin)??;
            Ok(plan)
        });
        match started {
            Ok(plan) => {
                log::info!(
                    "hardware trace: {mode} with {}/{}/",
                    plan.pmu.kind.name(),
                    plan.terms()
                );
                plan.timing_problem().inspect(|why| log::warn!("calls cannot be timed: {why}"));
            }
            Err(error) if mode == Mode::Sample => {
                log::warn!("{error:#}; carrying on without hardware trace");
                tracer.stop();
                tracer.own.mode = Mode::Off;
            }
            Err(error) => return Err(error.context(format!("--hw-trace {mode}"))),
        }
        Ok(tracer)
    }

    pub fn mode(&self) -> Mode {
        self.own.mode
    }

    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        lock(&self.stats)
    }

    pub fn counts(&self) -> Counts {
        self.stats().counts
    }

    /// The trace that is still held of one CPU, with its functions during `span`, or of all.
    fn snapshots(&self, cpu: Option<u32>, span: RangeInclusive<u64>) -> Option<Snapshot> {
        let is_running = lock(&self.thread).is_some();
        is_running.then(|| self.ask(|reply| Order::Snapshot { cpu, span, reply }).ok()?)?
    }

    /// What `cpu` ran during `span`, if it is being traced. In `sample`, it is from now on.
    pub fn snapshot(&self, cpu: u32, span: RangeInclusive<u64>) -> Option<Snapshot> {
        self.snapshots(Some(cpu), span)
    }

    /// Traces for `wish` until the ticket is dropped. Returns once tracing is on.
    fn follow(&self, wish: Wish) -> Result<(Ticket<'_>, Receiver<CallBatch>)> {
        let (batches, received) = mpsc::sync_channel(CLIENT_BACKLOG);
        let ticket = self.ticket();
        self.ask(|reply| Order::Follow(Client::new(ticket.1, wish, batches, reply).into()))??;
        Ok((ticket, received))
    }

    /// Leaves the hardware to others until the ticket is dropped.
    fn lend(&self) -> Result<Ticket<'_>> {
        let ticket = self.ticket();
        self.ask(|reply| Order::Lend(ticket.1, reply))?;
        Ok(ticket)
    }

    fn ticket(&self) -> Ticket<'_> {
        Ticket(self, self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    fn ask<T>(&self, order: impl FnOnce(Sender<T>) -> Order) -> Result<T> {
        let (reply, replies) = mpsc::channel();
        self.send(order(reply))?;
        replies.recv().context("the trace thread has died")
    }

    fn send(&self, order: Order) -> Result<()> {
        let mut link = lock(&self.thread);
        let link = match link.take().filter(|link| !link.thread.is_finished()) {
            Some(running) => link.insert(running),
            None => link.insert(self.spawn()?),
        };
        link.orders.send(order).map_err(|_| anyhow!("the trace thread has died"))?;
        Ok(rustix::io::write(&link.bell, &1u64.to_ne_bytes()).map(drop)?)
    }

    fn spawn(&self) -> Result<Link> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (orders, received) = mpsc::channel();
        let (capture, own, stats) = (self.capture.clone(), self.own.clone(), self.stats.clone());
        let own_bell = bell.clone();
        let work = move || worker::run(&capture, own, &stats, &received, &own_bell);
        let thread = std::thread::Builder::new().name("runlag-trace".into()).spawn(work)?;
        Ok(Link { orders, bell, thread })
    }

    fn stop(&self) {
        if let Some(Link { orders, bell, thread }) = lock(&self.thread).take() {
            drop(orders);
            let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
            let _ = thread.join();
        }
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.stop();
    }
}
