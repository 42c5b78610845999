//! What travels over the agent's socket.
//!
//! The client sends a call and the agent a reply, each a line of JSON, which any two versions can
//! exchange. Until the reply is ready, the agent sends a space every second, to show that it is
//! alive. Batches of events may follow, each a little-endian `u32` length and that much postcard.

use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

use runlag_capture::{Event, host};
use runlag_host::PodPattern;
use runlag_incident::Incident;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::blame::BlameQuery;
use crate::query::Query;
use crate::{Selection, Unmatched, hardware_trace};

/// Raised with every change to the types below, or to the events.
const VERSION: u32 = 6;
const MAX_CALL_BYTES: u64 = 1 << 20;
const MAX_REPLY_BYTES: u64 = 64 << 20;
const MAX_BATCH_BYTES: u32 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Answered by an [`StreamInfo`], and then batches.
    Events(Request),
    /// Answered by an [`Answer`](crate::query::Answer), and then by a reply for each
    /// incident that it lists.
    Incidents(Query),
    /// Answered with nothing, and then by [`NewIncident`](crate::query::NewIncident)s without end.
    Follow(Query),
    /// Answered by a [`BlameAnswer`](crate::blame::BlameAnswer).
    Blame(BlameQuery),
    /// Answered by the length of an incident's recording, and then its bytes.
    Recording(u64),
    /// Answered by an [`Overview`](super::overview::Overview).
    Overview,
    /// Answered by the uids of the pods that match.
    FindPods(Vec<PodPattern>),
    /// Answered by those of the selectors that match nothing that the agent has seen either.
    Match {
        unmatched: Unmatched,
        pid_namespace: u32,
    },
    /// Answered at once, with nothing.
    Ping,
    /// Answered by a [`TierStatus`](runlag_host::tier::TierStatus).
    Tier,
    /// A slow call for the store. Answered by the incident as it was kept.
    Keep(Box<Incident>),
    Trace(hardware_trace::Request),
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub span: Span,
    /// With a selection, only the switches that it picks; without, every event.
    pub selection: Option<Selection>,
    /// Pids and tids for the reply to translate.
    pub ids: Vec<u32>,
    /// The inode of the pid namespace that those ids and the selection's are from.
    pub pid_namespace: u32,
}

impl Request {
    pub fn new(span: Span, selection: Option<Selection>) -> Self {
        Self { span, selection, ids: Vec::new(), pid_namespace: host::pid_namespace() }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Span {
    /// So long until now, or as much of that as every CPU's ring still holds.
    Past(Duration),
    /// From now on, for so long or until the client leaves.
    Coming(Option<Duration>),
}

#[derive(Serialize, Deserialize)]
pub struct StreamInfo {
    pub agent_version: String,
    /// When the request arrived, on the events' clock.
    pub now: u64,
    /// The events are complete from this time on.
    pub start: u64,
    /// CPU numbers are below this.
    pub cpus: u32,
    /// The request's `ids`, as the events have them.
    pub host_ids: Vec<u32>,
}

pub type Reply<T> = Result<T, String>;

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    /// The path of each cgroup that the events name, unless it was sent lately.
    pub cgroups: Vec<(u32, Option<Vec<u8>>)>,
    /// The client may forget the paths of earlier batches.
    pub resets_cgroups: bool,
    pub events: Vec<Event>,
    /// No later batch holds an event before this time.
    pub until: u64,
    pub is_last: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    protocol: u32,
    request: T,
}

pub fn send_call(to: &mut impl Write, request: &Call) -> io::Result<()> {
    send_line(to, &Versioned { protocol: VERSION, request })
}

pub fn receive_call(from: &mut impl BufRead) -> io::Result<Call> {
    let line = receive_line(from, MAX_CALL_BYTES)?;
    let Versioned::<IgnoredAny> { protocol, .. } = serde_json::from_slice(&line)?;
    if protocol != VERSION {
        return Err(io::Error::other(format!(
            "the agent is runlag {} and speaks protocol {VERSION}, not {protocol}; restart it, or \
             use the same version",
            env!("CARGO_PKG_VERSION")
        )));
    }
    Ok(serde_json::from_slice::<Versioned<Call>>(&line)?.request)
}

pub fn send_reply(to: &mut impl Write, reply: &Reply<impl Serialize>) -> io::Result<()> {
    send_line(to, reply)
}

pub fn receive_reply<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<Reply<T>> {
    Ok(serde_json::from_slice(&receive_line(from, MAX_REPLY_BYTES)?)?)
}

pub fn send_batch(to: &mut impl Write, batch: &Batch) -> io::Result<()> {
    send_frame(to, batch, 64 + 96 * batch.events.len())
}

/// `size` is about how many bytes it takes.
pub fn send_frame(to: &mut impl Write, batch: &impl Serialize, size: usize) -> io::Result<()> {
    let mut frame = Vec::with_capacity(size);
    frame.extend([0; 4]);
    let mut frame = postcard::to_extend(batch, frame).map_err(io::Error::other)?;
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

pub fn receive_batch<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > MAX_BATCH_BYTES {
        return Err(io::Error::other(format!("a batch of {length} bytes is too long")));
    }
    let mut frame = vec![0; length as usize];
    from.read_exact(&mut frame)?;
    postcard::from_bytes(&frame).map_err(io::Error::other)
}

fn send_line(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

fn receive_line(from: &mut impl BufRead, limit: u64) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    if from.take(limit).read_until(b'\n', &mut line)? as u64 == limit {
        return Err(io::Error::other(format!("the message is longer than {} MiB", limit >> 20)));
    }
    Ok(line)
}
