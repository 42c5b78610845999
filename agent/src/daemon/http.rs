//! `/metrics`, `/healthz` and `/readyz`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::scrapes::Scrapes;
use super::tls::Tls;
use crate::services::metrics::ServerCounters;

const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listener = std::net::TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "{address} is already in use; stop what listens there, which may be another agent, or \
             choose another port with --listen"
        ),
        _ => anyhow!("cannot listen on {address}: {error}; choose another address with --listen"),
    })?;
    listener.set_nonblocking(true)?;
    Ok(TcpListener::from_std(listener)?)
}

pub async fn serve(
    port: TcpListener,
    mut tls: Option<Tls>,
    scrapes: Rc<Scrapes>,
    counters: &ServerCounters,
) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let connection = super::accepted(async || port.accept().await).await;
        open.retain(|task| !task.is_finished());
        // A scrape takes milliseconds, so the oldest has stalled, and must not keep probes out.
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();

            counters.dropped_connections.fetch_add(1, Ordering::Relaxed);
        }
        let _ = connection.set_nodelay(true);
        let tls = tls.as_mut().map(|tls| (tls.acceptor(), tls.checks_clients()));
        let scrapes = scrapes.clone();
        open.push_back(tokio::task::spawn_local(async move {
            match tls {
                None => serve_connection(connection, Some(&scrapes)).await,
                Some((acceptor, checks_clients)) => {
                    serve_tls_connection(connection, acceptor, checks_clients, &scrapes).await;
                }
            }
        }));
    }
}

async fn serve_tls_connection(
    connection: TcpStream,
    acceptor: TlsAcceptor,
    checks_clients: bool,
    scrapes: &Scrapes,
) {
    match timeout(REQUEST_TIMEOUT, acceptor.accept(connection)).await {
        Ok(Ok(connection)) => {
            // The handshake has verified any certificate that was shown.
            let is_trusted =
                !checks_clients || connection.get_ref().1.peer_certificates().is_some();
            serve_connection(connection, is_trusted.then_some(scrapes)).await;
        }
        Ok(Err(error)) => log::debug!("a TLS handshake failed: {error}"),
        Err(_) => log::debug!("a TLS handshake took too long"),
    }
}

/// Without `scrapes`, only health is served.
async fn serve_connection(
    connection: impl AsyncRead + AsyncWrite + Unpin + 'static,
    scrapes: Option<&Scrapes>,
) {
    let answer =
        service_fn(|request| async move { Ok::<_, Infallible>(respond(&request, scrapes).await) });
    let mut connection = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .max_buf_size(MAX_REQUEST_BYTES)
            .half_close(true)
            .serve_connection(TokioIo::new(connection), answer)
    );
    // A client that stops reading must not keep its slot, or its response, for ever.
    if timeout(RESPONSE_TIMEOUT, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(RESPONSE_TIMEOUT, connection).await;
    }
}

async fn respond(request: &Request<Incoming>, scrapes: Option<&Scrapes>) -> Response<String> {
    const TEXT: &str = "text/plain; charset=utf-8";
    const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
    let (status, kind, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into())
        }
        "/metrics" => match scrapes {
            Some(scrapes) => match scrapes.next().await {
                Ok(text) => (StatusCode::OK, METRICS, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, error + "\n"),
            },
            None => (StatusCode::FORBIDDEN, TEXT, "a client certificate is needed\n".into()),
        },
        // Nothing is answered until the programs are attached, so an answer means both.
        "/healthz" | "/readyz" => (StatusCode::OK, TEXT, "ok\n".into()),
        _ => (StatusCode::NOT_FOUND, TEXT, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    if status == StatusCode::METHOD_NOT_ALLOWED {
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    }
    response
}
