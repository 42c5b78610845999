//! `/metrics`, `/healthz` and `/readyz`.

use std::time::Duration;

use hyper::StatusCode;

use super::http::{Encoding, Handler, Peer, Request, Response, text};
use super::scrapes::Scrapes;

const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct MetricsPort {
    pub scrapes: Scrapes,
    pub needs_certificate: bool,
}

impl Handler for MetricsPort {
    const MAX_CONNECTIONS: usize = 128;
    const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
    const ANSWERS_HALF_CLOSED: bool = true;

    async fn respond(&self, request: &Request, peer: &Peer) -> Response {
        match request.uri().path() {
            "/metrics" if self.needs_certificate && !peer.has_certificate.get() => {
                text(StatusCode::FORBIDDEN, "a client certificate is needed")
            }
            "/metrics" => {
                let encoding = Encoding::accepted_by(request.headers());
                match self.scrapes.next(encoding).await {
                    Ok(body) => encoding.response(METRICS, body),
                    Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error),
                }
            }
            // Nothing is answered until the programs are attached, so an answer means both.
            "/healthz" | "/readyz" => text(StatusCode::OK, "ok"),
            _ => text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
        }
    }
}
