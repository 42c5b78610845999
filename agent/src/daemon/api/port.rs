//! Who may use the API, and how much of the agent a request may take.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{ACCEPT, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::endpoints::{self, Form};
use super::reply::{Outcome, Refusal, Reply};
use super::routes::{self, Route};
use super::token::TokenFile;
use super::worker::{self, Worker};
use super::{page, profile};
use crate::daemon::Agent;
use crate::daemon::http::{self, Encoding, Handler, Peer, Request, Response};
use crate::formats::parameters::{MAX_ANSWER_BYTES, MAX_SECONDS, VERSION_HEADER, WHOLE_ANSWER};
use crate::support::token_bucket::{TokenBucket, thread_time};

/// For TLS and HTTP, which anyone who can reach the port can cause.
const SHARE_OF_A_CORE: f64 = 0.05;
const BURST_SECONDS: f64 = 1.0;
const MAX_PROFILES: usize = 8;
/// Of all the answers that clients have yet to read.
const MAX_UNSENT_BYTES: usize = 2 * MAX_ANSWER_BYTES;
/// Proxies refuse a response whose headers are much larger.
const MAX_NOTE_BYTES: usize = 3000;

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
         img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub struct ApiPort {
    agent: Arc<Agent>,
    token: Option<TokenFile>,
    worker: Worker,
    profiles: Semaphore,
    unsent_bytes: Arc<Semaphore>,
    budget: RefCell<TokenBucket>,
    /// This thread's CPU time, as far as the budget has been charged.
    charged: Cell<Duration>,
}

/// A body that counts as unsent until its connection drops it.
struct Unsent {
    body: Bytes,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl ApiPort {
    pub fn new(agent: Arc<Agent>, token: Option<TokenFile>, worker: Worker) -> Self {
        Self {
            agent,
            token,
            worker,
            profiles: Semaphore::new(MAX_PROFILES),
            unsent_bytes: Semaphore::new(MAX_UNSENT_BYTES).into(),
            budget: TokenBucket::new(BURST_SECONDS, SHARE_OF_A_CORE, Instant::now()).into(),
            charged: Cell::default(),
        }
    }

    async fn wait_for_budget(&self) {
        let used = thread_time();
        self.budget.borrow_mut().spend((used - self.charged.replace(used)).as_secs_f64());
        let wait = self.budget.borrow_mut().time_until_available(Instant::now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    fn admit(&self, request: &Request, peer: &Peer) -> Outcome<()> {
        let has_token = || self.token.as_ref().is_some_and(|it| it.admits(request.headers()));
        if peer.has_certificate.get() || has_token() {
            peer.is_preferred.set(true);
            return Ok(());
        }
        Err(match self.token {
            Some(_) => Refusal(
                StatusCode::UNAUTHORIZED,
                "the token is missing or wrong; send the one in the agent's api-token-file as \
                 `Authorization: Bearer TOKEN`"
                    .into(),
            ),
            None => Refusal(
                StatusCode::FORBIDDEN,
                "a client certificate from the agent's api-client-ca is needed".into(),
            ),
        })
    }

    async fn answer(&self, request: &Request, peer: &Peer) -> Outcome<Response> {
        if let Some((media_type, content)) = page::file(request.uri().path()) {
            return Ok(http::ok(media_type, content));
        }
        self.admit(request, peer)?;
        let (uri, headers) = (request.uri(), request.headers());
        let (route, parameters) = routes::parse(uri.path(), uri.query().unwrap_or_default())?;
        let (agent, room) = (self.agent.clone(), self.unsent_bytes.clone());
        let is_whole = headers.get(ACCEPT).is_some_and(|it| it == WHOLE_ANSWER);
        let form = if is_whole { Form::Whole } else { Form::Public };
        let work: Box<dyn FnOnce() -> Outcome + Send> = match route {
            Route::Profile => {
                let turn = self.profiles.try_acquire();
                let _turn = turn.map_err(|_| Refusal::busy("too many profiles are being taken"))?;
                let reply = profile::collect(parameters, agent, &self.worker).await?;
                // The format is compressed already.
                return response(reply, Encoding::Plain, room);
            }
            Route::Incidents => Box::new(move || endpoints::incidents(parameters, form, &agent)),
            Route::Explain(it) => {
                Box::new(move || endpoints::explain(it, parameters, form, &agent))
            }
            Route::Blame => Box::new(move || endpoints::blame(parameters, form, &agent)),
            Route::PageIncidents => Box::new(move || page::incidents(parameters, &agent)),
            Route::PageExplain(it) => Box::new(move || page::explain(it, parameters, &agent)),
            Route::PageBlame => Box::new(move || page::blame(parameters, &agent)),
        };
        let encoding = Encoding::accepted_by(headers);
        self.worker.run(move || response(work()?, encoding, room)).await
    }

    fn refuse(&self, Refusal(status, reason): Refusal) -> Response {
        let mut response = http::text(status, &reason);
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        } else if status == StatusCode::TOO_MANY_REQUESTS {
            self.agent.counters.dropped_connections.fetch_add(1, Relaxed);
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("5"));
        }
        response
    }
}

fn response(reply: Reply, encoding: Encoding, room: Arc<Semaphore>) -> Outcome<Response> {
    let body = encoding.encode(reply.body.into_boxed_slice().into());
    let room = room.try_acquire_many_owned(body.len() as u32);
    let _room = room.map_err(|_| Refusal::busy("other clients have yet to read their answers"))?;
    let mut response =
        encoding.response(reply.media_type, Bytes::from_owner(Unsent { body, _room }));
    let headers = response.headers_mut();
    headers.insert(VERSION_HEADER, HeaderValue::from_static(env!("CARGO_PKG_VERSION")));
    for note in fitting(reply.notes).iter().flat_map(|it| HeaderValue::from_bytes(it.as_bytes())) {
        headers.append("runlag-note", note);
    }
    Ok(response)
}

/// As many notes as the headers have room for, and then how many are left out.
fn fitting(mut notes: Vec<String>) -> Vec<String> {
    let (count, mut room) = (notes.len(), MAX_NOTE_BYTES);
    notes.retain(|note| {
        let fits = note.len() <= room;
        if fits {
            room -= note.len();
        }
        fits
    });
    if notes.len() < count {
        notes.push(format!("notes left out for lack of room: {}", count - notes.len()));
    }
    notes
}

impl Handler for ApiPort {
    const MAX_CONNECTIONS: usize = 64;
    const RESPONSE_TIMEOUT: Duration =
        Duration::from_secs(MAX_SECONDS + 3 * worker::TIMEOUT.as_secs());
    // A client that gives up must free its place in the queue, or its profile.
    const ANSWERS_HALF_CLOSED: bool = false;

    async fn before_accepting(&self) {
        self.wait_for_budget().await;
    }

    async fn respond(&self, request: &Request, peer: &Peer) -> Response {
        self.wait_for_budget().await;
        let mut response = self.answer(request, peer).await.unwrap_or_else(|it| self.refuse(it));
        for (name, value) in HEADERS {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::api::reply::JSON;

    #[test]
    fn an_answer_takes_up_room_until_it_has_been_sent() {
        let room = Arc::new(Semaphore::new(15));
        let respond = || response(Reply::of(JSON, &"1234567")?, Encoding::Plain, room.clone());
        let first = respond().unwrap();
        assert_eq!(respond().unwrap_err().0, StatusCode::TOO_MANY_REQUESTS);
        drop(first);
        assert!(respond().is_ok());
    }

    #[test]
    fn notes_that_have_no_room_are_counted() {
        let notes = vec!["x".repeat(MAX_NOTE_BYTES + 1), "short".into()];
        assert_eq!(fitting(notes), ["short", "notes left out for lack of room: 1"]);
    }
}
