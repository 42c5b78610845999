//! The agent's own mode, and the job that it and the clients add up to.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use runlag_api::hardware_trace::TraceRequest;
use runlag_capture::Capture;
use runlag_host::tier::Tier;
use runlag_pmu::{Plan, Scope, Setup, Spec, online_cpus};

use super::Client;
use super::turns::Turns;
use crate::services::tracer;
use crate::services::tracer::budget::Share;
use crate::services::tracer::{Mode, TraceSettings};

const WINDOW_BUFFER: usize = 1 << 20;
/// Between two windows, others can have the hardware.
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// How long a CPU keeps its ring after an incident, and how far apart windows are meanwhile.
const ARMED_TIME: Duration = Duration::from_secs(60);
const ARMED_PAUSE: Duration = Duration::from_secs(10);
/// `sample` aims below its budget, as it pays for a window or a burst of other work only afterwards.
const SAMPLE_PART: f64 = 0.85;

#[derive(Clone, Default)]
pub struct AgentMode {
    pub mode: Mode,
    pub request: TraceRequest,
    pub bounds: Vec<u64>,
    pub max_functions: usize,
    pub window: Duration,
    percent: Option<f64>,
    tier: Option<Tier>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Stream,
    /// A stream that ends when its time or the budget is up.
    Window,
    Overwrite,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub kind: Kind,
    pub events: Vec<Spec>,
    pub setup: Setup,
    /// The functions, and the shortest call.
    pub wanted_calls: (Vec<String>, u64),
    pub updates_metrics: bool,
    /// The CPUs that the job stands for, which may be more than it traces.
    pub share_of: Option<usize>,
    /// The clients that it serves.
    clients: Vec<u64>,
}

impl Job {
    pub fn decodes(&self) -> bool {
        self.kind != Kind::Overwrite
    }

    fn new(kind: Kind, requests: &[&TraceRequest], updates_metrics: bool) -> Self {
        let with_functions = requests.iter().filter(|request| !request.functions.is_empty());
        let functions =
            with_functions.clone().flat_map(|request| request.functions.clone()).collect();
        Self {
            kind,
            events: requests[0].hardware.events.clone(),
            setup: Setup { overwrites: kind == Kind::Overwrite, ..tracer::setup(requests) },
            wanted_calls: (
                functions,
                with_functions.map(|request| request.shortest_ns).min().unwrap_or(0),
            ),
            updates_metrics,
            share_of: None,
            clients: Vec::new(),
        }
    }
}

/// Where `sample` stands.
pub struct Sampling {
    turns: Turns,
    last_window: Option<Instant>,
    /// Each CPU with the time of its last incident.
    armed: Vec<(u32, Instant)>,
}

impl Sampling {
    pub fn new() -> Self {
        Self { turns: Turns::default(), last_window: None, armed: Vec::new() }
    }

    pub fn arm(&mut self, cpu: u32) {
        self.armed.retain(|(armed, _)| *armed != cpu);
        self.armed.push((cpu, Instant::now()));
        self.armed.sort_unstable();
    }

    pub fn end_window(&mut self, cpus: &[u32], capture: &Capture) {
        self.turns.end_window(cpus, &capture.delay_by_cpu());
        self.last_window = Some(Instant::now());
    }

    /// `None` if there will be no window by itself.
    pub fn time_to_window(&self, agent_mode: &AgentMode, reservations: &[u64]) -> Option<Duration> {
        if agent_mode.mode != Mode::Sample || !reservations.is_empty() {
            return None;
        }
        let pause = if self.armed.is_empty() {
            MIN_PAUSE
        } else if agent_mode.request.functions.is_empty() {
            ARMED_TIME
        } else {
            ARMED_PAUSE
        };
        Some(self.last_window.map_or(Duration::ZERO, |last| pause.saturating_sub(last.elapsed())))
    }
}

impl AgentMode {
    /// `bounds` and `max_series` are those of the metrics, and `tier` is the agent's `--tier`.
    pub fn new(trace: &TraceSettings, bounds: &[u64], max_series: u32, tier: Option<Tier>) -> Self {
        let request =
            TraceRequest { functions: trace.hw_trace_function.clone(), ..trace.target.request() };
        if !request.functions.is_empty() && matches!(trace.hw_trace, Mode::Off | Mode::Snapshot) {
            log::warn!("--hw-trace-function does nothing unless --hw-trace is sample or stream");
        }
        // Functions get a quarter of the series: each has its buckets, and seven more.
        let max_functions = max_series as usize / 4 / (bounds.len() + 7);
        let (bounds, window) = (bounds.to_vec(), trace.hw_trace_window);
        Self {
            mode: trace.hw_trace,
            request,
            bounds,
            max_functions,
            window,
            percent: trace.hw_trace_budget,
            tier,
        }
    }

    /// CAP_PERFMON alone can start the trace hardware, so capabilities do not hold a lower tier back.
    pub fn plan(&self, events: &[Spec]) -> Result<Plan> {
        if let Some(tier) = self.tier
            && tier < Tier::Trace
        {
            bail!("the agent runs with --tier {tier}, and hardware trace needs --tier trace");
        }
        tracer::plan(events)
    }

    pub fn streaming_request(&self) -> Option<&TraceRequest> {
        (self.mode == Mode::Stream).then_some(&self.request)
    }

    /// Its number may come back as another process's.
    pub fn forget_process(&mut self, pid: u32) {
        let pids = &mut self.request.selection.pid;
        if pids[..] == [pid] {
            self.mode = Mode::Off;
        }
        pids.retain(|other| *other != pid);
    }

    pub fn share(&self, has_clients: bool) -> Share {
        let unshared = |cores| Share { cores, horizon: 1.0, is_shared: false };
        match (self.mode, has_clients) {
            (Mode::Sample, false) => {
                let cores = self.percent.unwrap_or(1.0) / 100.0 * SAMPLE_PART;
                Share { cores, horizon: 4.0, is_shared: true }
            }
            (Mode::Sample, true) => unshared(1.0),
            _ => unshared(self.percent.unwrap_or(100.0) / 100.0),
        }
    }

    /// What should be running now. Clients come before the agent's windows and rings.
    pub fn job(
        &self,
        clients: &[Client],
        running: Option<&Job>,
        sampling: &mut Sampling,
        capture: &Capture,
    ) -> Option<Job> {
        sampling.armed.retain(|(_, since)| since.elapsed() < ARMED_TIME);
        let ids = Vec::from_iter(clients.iter().map(|client| client.id));
        let is_sampling = self.mode == Mode::Sample && ids.is_empty();
        // Working a job out takes a look at /proc and /sys, so one that still suits is kept.
        let suits = |job: &&Job| job.clients == ids && (!is_sampling || job.kind == Kind::Window);
        if let Some(job) = running.filter(suits) {
            return Some(job.clone());
        }
        let requests = Vec::from_iter(
            self.streaming_request().into_iter().chain(clients.iter().map(|it| &it.request)),
        );
        if !requests.is_empty() {
            return Some(Job {
                clients: ids,
                ..Job::new(Kind::Stream, &requests, self.mode == Mode::Stream)
            });
        }
        let rings = || Job::new(Kind::Overwrite, &[&self.request], false);
        match self.mode {
            Mode::Snapshot => Some(rings()),
            Mode::Sample if sampling.time_to_window(self, &[]).is_some_and(|it| it.is_zero()) => {
                Some(self.window(&sampling.turns, capture))
            }
            Mode::Sample if !sampling.armed.is_empty() => {
                let mut job = rings();
                let all = job.setup.cpus.take().unwrap_or_else(online_cpus);
                let armed =
                    sampling.armed.iter().map(|(cpu, _)| *cpu).filter(|cpu| all.contains(cpu));
                (job.setup.cpus, job.share_of) = (Some(armed.collect()), Some(all.len()));
                if job.setup.cpus == Some(Vec::new()) { None } else { Some(job) }
            }
            _ => None,
        }
    }

    /// The budget covers little of even one busy CPU, so a whole host's take turns.
    fn window(&self, turns: &Turns, capture: &Capture) -> Job {
        let mut job = Job::new(Kind::Window, &[&self.request], true);
        if self.request.hardware.buffer_bytes.is_none() {
            job.setup.aux_bytes = WINDOW_BUFFER;
        }
        if job.setup.scope == Scope::Host {
            let all = job.setup.cpus.take().unwrap_or_else(online_cpus);
            job.setup.cpus = Some(Vec::from_iter(turns.next(&all, &capture.delay_by_cpu())));
            job.share_of = Some(all.len());
        }
        job
    }
}
