//! The agent: attaches, then serves metrics over HTTP and events over its socket until stopped.

mod client;
mod http;
mod pages;
mod socket;
mod tls;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use runlag_capture::{Capture, host};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::LocalSet;
use tokio::time::MissedTickBehavior;

pub use client::Client;
pub use tls::TlsSettings;

use crate::hwtrace::Tracer;
use crate::incidents::{Desk, Watch};
use crate::metrics::{Exporter, Service};
use crate::pods::Pods;
use crate::settings::Settings;

/// After a failed `accept`, which is usually for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// What the agent's servers share.
pub struct Host {
    pub capture: Arc<Capture>,
    pub desk: Arc<Desk>,
    pub tracer: Arc<Tracer>,
    pub pods: Arc<Pods>,
    pub service: Service,
}

pub fn run(settings: &Settings) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, serve(settings))
}

async fn serve(settings: &Settings) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let tls = tls::Tls::open(&settings.tls)?;
    // Before the socket, or a user without privileges would hear about its folder instead.
    host::check_privileges()?;
    let port = http::bind(settings.listen)?;
    let socket = socket::Socket::bind(&settings.socket)?;

    let capture = Arc::new(Capture::attach(&settings.capture())?);
    crate::tier::enter(&capture, settings)?;
    let pods = Pods::start(&settings.kubernetes)?;
    let tracer = Arc::new(Tracer::for_agent(&capture, settings)?);
    let watch = Watch::start(&capture, &tracer, &pods, settings)?;
    let (desk, service) = (watch.desk.clone(), Service::default());
    let host = Arc::new(Host { capture, desk, tracer, pods, service });
    let exporter = Rc::new(RefCell::new(Exporter::new(host.clone(), settings)));
    let source = exporter.clone();
    let pages = pages::Pages::new(move || source.borrow_mut().page().map_err(|it| it.to_string()));
    log::info!(
        "ready: metrics on {}://{}/metrics, events on {}",
        if tls.is_some() { "https" } else { "http" },
        port.local_addr()?,
        settings.socket.display()
    );
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).context("cannot reach systemd")?;
    tokio::select! {
        () = http::serve(port, tls, pages.into(), &host.service) => {}
        () = socket.serve(&host) => {}
        () = upkeep(&host.capture, &exporter, &watch) => bail!("the incident thread has died"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    log::info!("stopping");
    Ok(())
}

async fn upkeep(capture: &Capture, exporter: &RefCell<Exporter>, watch: &Watch) {
    let mut ticks = tokio::time::interval(Capture::UPKEEP_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while watch.is_alive() {
        ticks.tick().await;
        capture.forward_warnings();
        exporter.borrow_mut().upkeep();
    }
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
