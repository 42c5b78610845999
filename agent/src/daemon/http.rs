//! What the metrics port and the API's port share: connections, their limits, and responses.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, anyhow};
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ACCEPT_ENCODING, ALLOW, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, VARY};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::tls::Tls;
use crate::services::metrics::ServerCounters;

const MAX_REQUEST_BYTES: usize = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// After this a connection takes no new request.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

/// What a port serves.
pub trait Handler: 'static {
    const MAX_CONNECTIONS: usize;
    /// How long a connection's last response may take to make and to send.
    const RESPONSE_TIMEOUT: Duration;
    /// Whether a client that has closed its half of the connection still gets its response.
    const ANSWERS_HALF_CLOSED: bool;

    async fn before_accepting(&self) {}

    /// Gets only GET and HEAD.
    async fn respond(&self, request: &Request, peer: &Peer) -> Response;
}

/// The other end of a connection.
#[derive(Default)]
pub struct Peer {
    /// It has shown a certificate from one of this port's client authorities.
    pub has_certificate: Cell<bool>,
    /// Set by the handler. When the port is full, other connections are closed first.
    pub is_preferred: Cell<bool>,
}

/// `flag` is the setting that gave the address.
pub fn bind(address: SocketAddr, flag: &str) -> Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "{address} is already in use; stop what listens there, which may be another agent, or \
             choose another port with {flag}"
        ),
        _ => anyhow!("cannot listen on {address}: {error}; choose another address with {flag}"),
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn scheme(tls: &Option<Tls>) -> &'static str {
    if tls.is_some() { "https" } else { "http" }
}

pub async fn serve<H: Handler>(
    port: TcpListener,
    mut tls: Option<Tls>,
    handler: H,
    counters: &ServerCounters,
) {
    let (handler, mut open) = (Rc::new(handler), Vec::<(JoinHandle<()>, Rc<Peer>)>::new());
    loop {
        handler.before_accepting().await;
        let connection = super::accepted(async || port.accept().await).await;
        open.retain(|(task, _)| !task.is_finished());
        // Most requests take milliseconds, so the oldest has stalled, and must not keep others out.
        if open.len() == H::MAX_CONNECTIONS {
            let oldest = open.iter().position(|(_, peer)| !peer.is_preferred.get());
            open.remove(oldest.unwrap_or(0)).0.abort();
            counters.dropped_connections.fetch_add(1, Ordering::Relaxed);
        }
        let _ = connection.set_nodelay(true);
        let (acceptor, peer) = (tls.as_mut().map(Tls::acceptor), Rc::new(Peer::default()));
        let task = shake_hands_and_serve(connection, acceptor, handler.clone(), peer.clone());
        open.push((tokio::task::spawn_local(task), peer));
    }
}

async fn shake_hands_and_serve(
    connection: TcpStream,
    acceptor: Option<TlsAcceptor>,
    handler: Rc<impl Handler>,
    peer: Rc<Peer>,
) {
    let Some(acceptor) = acceptor else {
        return serve_connection(connection, &*handler, &peer).await;
    };
    match timeout(REQUEST_TIMEOUT, acceptor.accept(connection)).await {
        Ok(Ok(connection)) => {
            // The handshake has verified any certificate that was shown.
            peer.has_certificate.set(connection.get_ref().1.peer_certificates().is_some());
            serve_connection(connection, &*handler, &peer).await;
        }
        Ok(Err(error)) => log::debug!("a TLS handshake failed: {error}"),
        Err(_) => log::debug!("a TLS handshake took too long"),
    }
}

async fn serve_connection<H: Handler>(
    connection: impl AsyncRead + AsyncWrite + Unpin + 'static,
    handler: &H,
    peer: &Peer,
) {
    let answer = service_fn(|request: Request| async move {
        if matches!(*request.method(), Method::GET | Method::HEAD) {
            return Ok::<_, Infallible>(handler.respond(&request, peer).await);
        }
        let mut refusal = text(StatusCode::METHOD_NOT_ALLOWED, "use GET");
        refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        // Or these could come without end, and without the handler's limits.
        refusal.headers_mut().insert(hyper::header::CONNECTION, HeaderValue::from_static("close"));
        Ok(refusal)
    });
    let mut connection = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .max_buf_size(MAX_REQUEST_BYTES)
            .half_close(H::ANSWERS_HALF_CLOSED)
            .serve_connection(TokioIo::new(connection), answer)
    );
    // A client that stops reading must not keep its slot, or its response, for ever.
    if timeout(KEEP_ALIVE, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(H::RESPONSE_TIMEOUT, connection).await;
    }
}

pub fn ok(media_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

pub fn text(status: StatusCode, line: &str) -> Response {
    let mut response = ok("text/plain; charset=utf-8", format!("{line}\n"));
    *response.status_mut() = status;
    response
}

/// How a body is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Plain,
    Gzip,
}

impl Encoding {
    pub fn accepted_by(headers: &HeaderMap) -> Self {
        let is_gzip = |choice: &str| {
            let (name, weight) = choice.split_once(';').unwrap_or((choice, ""));
            let weight = weight.trim().strip_prefix("q=").and_then(|it| it.parse::<f32>().ok());
            name.trim().eq_ignore_ascii_case("gzip") && weight != Some(0.0)
        };
        let lists = headers.get_all(ACCEPT_ENCODING).into_iter().flat_map(HeaderValue::to_str);
        if lists.flat_map(|list| list.split(',')).any(is_gzip) { Self::Gzip } else { Self::Plain }
    }

    pub fn encode(self, body: Bytes) -> Bytes {
        if self == Self::Plain {
            return body;
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        let compressed = encoder.write_all(&body).and_then(|()| encoder.finish());
        compressed.expect("writing to memory cannot fail").into()
    }

    /// For a body that has been encoded.
    pub fn response(self, media_type: &'static str, body: Bytes) -> Response {
        let mut response = ok(media_type, body);
        response.headers_mut().insert(VARY, HeaderValue::from_static("Accept-Encoding"));
        if self == Self::Gzip {
            response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_that_asks_for_gzip_gets_it() {
        let encoding = |accepted| {
            let header = (ACCEPT_ENCODING, HeaderValue::from_static(accepted));
            Encoding::accepted_by(&HeaderMap::from_iter([header]))
        };
        assert_eq!(["gzip", "br, GZIP;q=0.5"].map(encoding), [Encoding::Gzip; 2]);
        assert_eq!(["", "identity", "gzip; q=0.0, br"].map(encoding), [Encoding::Plain; 3]);
    }
}
