//! The read-only API and the page, on a port of their own.
//!
//! One thread speaks TLS and HTTP, and another makes the answers. Each has a budget of CPU time, and
//! neither is the thread that serves `/metrics`.

mod endpoints;
mod page;
mod port;
mod profile;
mod reply;
mod routes;
mod settings;
mod token;
mod worker;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::LocalSet;

use self::port::ApiPort;
pub use self::settings::ApiSettings;
use self::token::TokenFile;
use self::worker::Worker;
use super::tls::{Tls, TlsSettings};
use super::{Agent, http};

/// The port is bound and its files are checked, but nothing is served yet.
pub struct Api {
    port: std::net::TcpListener,
    tls: Option<Tls>,
    token: Option<TokenFile>,
}

/// Closes the port and its connections when dropped.
pub struct ApiThread(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Api {
    /// `None` if the API is off.
    pub fn open(settings: &ApiSettings) -> Result<Option<Self>> {
        let Some(address) = settings.address()? else { return Ok(None) };
        let files = TlsSettings {
            tls_cert: settings.api_tls_cert.clone(),
            tls_key: settings.api_tls_key.clone(),
            tls_client_ca: settings.api_client_ca.clone(),
        };
        let tls = Tls::open(&files, ["api-tls-cert", "api-tls-key", "api-client-ca"])?;
        let token = settings.api_token_file.as_deref().map(TokenFile::open).transpose()?;
        Ok(Some(Self { port: http::bind(address, "--api-listen")?, tls, token }))
    }

    pub fn start(self, agent: Arc<Agent>) -> Result<ApiThread> {
        let Self { port, tls, token } = self;
        log::info!("API and page on {}://{}/", http::scheme(&tls), port.local_addr()?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let port = {
            let _inside = runtime.enter();
            TcpListener::from_std(port)?
        };
        let (counters, (stop, stopped)) = (agent.counters.clone(), oneshot::channel());
        let handler = ApiPort::new(agent, token, Worker::start()?);
        let thread = thread::Builder::new().name("runlag-api".into()).spawn(move || {
            LocalSet::new().block_on(&runtime, async {
                tokio::select! {
                    () = http::serve(port, tls, handler, &counters) => {}
                    _ = stopped => {}
                }
            });
        })?;
        Ok(ApiThread(Some((stop, thread))))
    }
}

impl ApiThread {
    pub fn is_alive(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }
}

impl Drop for ApiThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
