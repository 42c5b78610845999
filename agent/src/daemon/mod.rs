//! The agent: attaches, then serves metrics over HTTP and events over its socket until stopped.

mod answers;
mod api;
mod client;
mod confine;
mod descriptors;
mod http;
mod metrics_port;
mod scrapes;
pub mod settings;
mod socket;
mod ticker;
mod tls;
mod trace_requests;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use runlag_capture::{Capture, host};
use runlag_host::CgroupLevel;
use runlag_host::tier::TierStatus;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::LocalSet;

use self::api::{Api, ApiThread};
use self::metrics_port::MetricsPort;
use self::settings::Settings;
use crate::services::blame::{BlameService, BlameThread};
use crate::services::incidents::{IncidentService, IncidentThreads, Sampler};
use crate::services::metrics::{Exporter, ServerCounters, Sources};
use crate::services::pods::Pods;
use crate::services::reports::Reports;
use crate::services::tracer::{AgentMode, Tracer};

/// After a failed `accept`, which is usually for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// What the agent's servers share.
pub struct Agent {
    pub capture: Arc<Capture>,
    pub incidents: Arc<IncidentService>,
    pub blame: Option<Arc<BlameService>>,
    pub tracer: Arc<Tracer>,
    pub pods: Arc<Pods>,
    pub counters: Arc<ServerCounters>,
    pub tier: TierStatus,
    pub cgroup_level: CgroupLevel,
    pub host_name: String,
}

impl Agent {
    fn blame_service(&self) -> Result<&BlameService> {
        self.blame.as_deref().context("the agent runs with --blame off")
    }
}

pub fn run(settings: &Settings) -> Result<()> {
    descriptors::reserve();
    Reports::prepare(&settings.reports);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, serve(settings))
}

async fn serve(settings: &Settings) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let tls = tls::Tls::open(&settings.tls, ["tls-cert", "tls-key", "tls-client-ca"])?;
    let api = Api::open(&settings.api)?;
    // Before the socket, or a user without privileges would hear about its folder instead.
    host::check_privileges()?;
    let port = TcpListener::from_std(http::bind(settings.listen, "--listen")?)?;
    let socket = socket::Socket::bind(&settings.socket)?;

    let capture = Arc::new(Capture::attach(&settings.capture())?);
    let sampler = Arc::new(Sampler::new(settings.incidents.sample_rate));
    let tier = confine::enter(&capture, &sampler, settings)?;
    // Dropped after the threads whose last incidents and minute it reports.
    let mut reports = Reports::start(&settings.reports, settings.kubernetes.node_name.as_deref())?;
    let pods = Pods::start(&settings.kubernetes)?;
    let metrics = &settings.metrics;
    let mode =
        AgentMode::new(&settings.trace, &metrics.buckets.0, metrics.max_series, settings.tier);
    let tracer = Arc::new(Tracer::for_agent(&capture, mode)?);
    let incident_threads = IncidentThreads::start(
        &capture,
        sampler,
        &tracer,
        &pods,
        metrics.cgroup_level,
        &settings.incidents,
    )?;
    let (incidents, counters) =
        (incident_threads.service.clone(), Arc::new(ServerCounters::default()));
    // Dropped before the incident threads, which save its last minute.
    let mut blame_thread = None;
    if settings.blame.blame {
        let (level, hertz) = (metrics.cgroup_level, settings.incidents.sample_rate);
        blame_thread = Some(BlameThread::start(&capture, &incidents, &pods, level, hertz)?);
    }
    let blame = blame_thread.as_ref().map(|thread| thread.service.clone());
    if let Some(reports) = &mut reports {
        reports.listen(&incidents.feed, blame.as_ref().map(|blame| &blame.minutes));
    }
    let are_threads_alive =
        || incident_threads.is_alive() && blame_thread.as_ref().is_none_or(BlameThread::is_alive);
    let sources = Sources {
        blame: blame.clone(),
        reports: reports.as_ref().map(|reports| reports.service.clone()),
        capture: capture.clone(),
        incidents: incidents.clone(),
        tracer: tracer.clone(),
        pods: pods.clone(),
        counters: counters.clone(),
    };
    let agent = Arc::new(Agent {
        capture,
        incidents,
        blame,
        tracer,
        pods,
        counters,
        tier,
        cgroup_level: metrics.cgroup_level,
        host_name: settings.reports.host(settings.kubernetes.node_name.as_deref()),
    });
    let api_thread = api.map(|api| api.start(agent.clone())).transpose()?;
    let are_threads_alive =
        || are_threads_alive() && api_thread.as_ref().is_none_or(ApiThread::is_alive);
    let exporter = Rc::new(RefCell::new(Exporter::new(sources, metrics)));
    let source = exporter.clone();
    let scrapes =
        scrapes::Scrapes::new(move || source.borrow_mut().render().map_err(|it| it.to_string()));
    let needs_certificate = tls.as_ref().is_some_and(tls::Tls::checks_clients);
    log::info!(
        "ready: metrics on {}://{}/metrics, events on {}",
        http::scheme(&tls),
        port.local_addr()?,
        settings.socket.display()
    );
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).context("cannot reach systemd")?;
    tokio::select! {
        () = http::serve(port, tls, MetricsPort { scrapes, needs_certificate }, &agent.counters) => {}
        () = socket.serve(&agent) => {}
        ended = upkeep(&agent.capture, &exporter, are_threads_alive) => ended?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    log::info!("stopping");
    Ok(())
}

async fn upkeep(
    capture: &Capture,
    exporter: &RefCell<Exporter>,
    are_threads_alive: impl Fn() -> bool,
) -> Result<()> {
    let ticks = ticker::Ticker::new(Capture::UPKEEP_INTERVAL).context("cannot start a timer")?;
    while are_threads_alive() {
        ticks.tick().await?;
        capture.forward_warnings();
        exporter.borrow_mut().upkeep();
    }
    bail!("one of the agent's threads has died")
}

/// The next connection, however many attempts it takes.
async fn accepted<C, A>(accept: impl AsyncFn() -> std::io::Result<(C, A)>) -> C {
    loop {
        match accept().await {
            Ok((connection, _)) => return connection,
            Err(error) => {
                log::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
