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

use super::pages::Pages;
use super::tls::Tls;
use crate::metrics::Service;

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

pub async fn serve(port: TcpListener, mut tls: Option<Tls>, pages: Rc<Pages>, service: &Service) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let connection = super::accepted(async || port.accept().await).await;
        open.retain(|task| !task.is_finished());
        // A scrape takes milliseconds, so the oldest has stalled, and must not keep probes out.
        if open.len() == MAX_CONNECTIONS {
            open.pop_front().inspect(JoinHandle::abort);
            service.dropped_connections.fetch_add(1, Ordering::Relaxed);
        }
        let _ = connection.set_nodelay(true);
        let tls = tls.as_mut().map(|tls| (tls.acceptor(), tls.checks_clients()));
        let pages = pages.clone();
        open.push_back(tokio::task::spawn_local(async move {
            match tls {
                None => converse(connection, Some(&pages)).await,
                Some((acceptor, checks_clients)) => {
                    converse_over_tls(connection, acceptor, checks_clients, &pages).await;
                }
            }
        }));
    }
}

async fn converse_over_tls(
    connection: TcpStream,
    acceptor: TlsAcceptor,
    checks_clients: bool,
    pages: &Pages,
) {
    match timeout(REQUEST_TIMEOUT, acceptor.accept(connection)).await {
        Ok(Ok(connection)) => {
            // The handshake has verified any certificate that was shown.
            let is_trusted =
                !checks_clients || connection.get_ref().1.peer_certificates().is_some();
            converse(connection, is_trusted.then_some(pages)).await;
        }
        Ok(Err(error)) => log::debug!("a TLS handshake failed: {error}"),
        Err(_) => log::debug!("a TLS handshake took too long"),
    }
}

/// Without pages, only health is served.
async fn converse(
    connection: impl AsyncRead + AsyncWrite + Unpin + 'static,
    pages: Option<&Pages>,
) {
    let answer =
        service_fn(|request| async move { Ok::<_, Infallible>(respond(&request, pages).await) });
    let mut conversation = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .max_buf_size(MAX_REQUEST_BYTES)
            .half_close(true)
            .serve_connection(TokioIo::new(connection), answer)
    );
    // A client that stops reading must not keep its place, or its page, for ever.
    if timeout(RESPONSE_TIMEOUT, conversation.as_mut()).await.is_err() {
        conversation.as_mut().graceful_shutdown();
        let _ = timeout(RESPONSE_TIMEOUT, conversation).await;
    }
}

async fn respond(request: &Request<Incoming>, pages: Option<&Pages>) -> Response<String> {
    const TEXT: &str = "text/plain; charset=utf-8";
    const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
    let (status, kind, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into())
        }
        "/metrics" => match pages {
            Some(pages) => match pages.next().await {
                Ok(page) => (StatusCode::OK, METRICS, page),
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
