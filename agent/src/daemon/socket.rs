//! The Unix socket. Each client gets a thread and its own position in the rings.

use std::fs::DirBuilder;
use std::io::{BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use runlag_api::protocol::{self, Call, Request};
use runlag_api::query::Query;
use runlag_capture::Event;
use rustix::fs::Mode;
use tokio::net::UnixListener;

use super::Agent;
use super::answers::{self, one_at_a_time};
use super::client::{Client, MAX_CLIENTS};
use crate::services::events::subscription::Subscription;
use crate::services::events::{inventory, overview};

/// Removes its file when dropped.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub fn bind(path: &Path) -> Result<Self> {
        let listener = prepare_path(path)
            .and_then(|()| {
                // Through the umask, so that the socket is never open to others, even briefly.
                let umask = rustix::process::umask(Mode::from_raw_mode(0o117));
                let bound = UnixListener::bind(path);
                rustix::process::umask(umask);
                Ok(bound?)
            })
            .with_context(|| {
                format!("cannot create the socket {} (set by --socket)", path.display())
            })?;
        Ok(Self { listener, path: path.into() })
    }

    pub async fn serve(&self, agent: &Arc<Agent>) {
        loop {
            let client = super::accepted(async || self.listener.accept().await).await;
            if let Err(error) = client.into_std().and_then(|client| admit(client, agent)) {
                agent.counters.dropped_connections.fetch_add(1, Relaxed);
                log::debug!("refused a client: {error}");
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Makes the socket's folder, and removes a socket that a crash left behind.
fn prepare_path(path: &Path) -> Result<()> {
    let Ok(existing) = fs::symlink_metadata(path) else {
        let folder = path.parent().unwrap_or(path);
        return Ok(DirBuilder::new().recursive(true).mode(0o755).create(folder)?);
    };
    if !existing.file_type().is_socket() {
        bail!("a file that is not a socket is there; move it, or choose another path");
    }
    match UnixStream::connect(path) {
        Ok(_) => {
            bail!("it is in use, probably by another agent; stop that, or choose another path")
        }
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) => Err(error.into()),
    }
}

fn admit(stream: UnixStream, agent: &Arc<Agent>) -> io::Result<()> {
    let mut client = Client::new(stream, agent.clone())?;
    if !client.has_slot() {
        let refusal = format!("the agent already has {MAX_CLIENTS} clients; stop one of them");
        protocol::send_reply(&mut client, &Err::<(), _>(refusal.clone()))?;
        return Err(io::Error::other(refusal));
    }
    let agent = agent.clone();
    std::thread::Builder::new().name("runlag-client".into()).spawn(move || {
        if let Err(error) = serve_connection(client, &agent) {
            log::debug!("a client left: {error}");
        }
        if agent.counters.clients.load(Relaxed) == 0 {
            runlag_capture::host::release_free_memory();
        }
    })?;
    Ok(())
}

fn serve_connection(mut client: Client, agent: &Agent) -> io::Result<()> {
    let call = protocol::receive_call(&mut BufReader::new(&mut client));
    client.start_heartbeat()?;
    match call {
        Ok(Call::Ping) => reply(&mut client, Ok(())),
        Ok(Call::Match { mut unmatched, pid_namespace }) => {
            one_at_a_time(|| {
                inventory::look_in_agent(&agent.capture, pid_namespace, &mut unmatched)
            });
            reply(&mut client, Ok(unmatched))
        }
        Ok(Call::Events(request)) => send_events(client, request, agent),
        Ok(Call::Trace(request)) => super::trace_requests::serve(client, request, agent),
        Ok(Call::Incidents(query)) => send_answer(client, query, agent),
        Ok(Call::Follow(query)) => send_new_incidents(client, query, agent),
        Ok(Call::Blame(query)) => reply(&mut client, answers::blame(query, agent)),
        Ok(Call::Overview) => reply(&mut client, Ok(overview(&agent.capture, &agent.pods))),
        Ok(Call::Tier) => reply(&mut client, Ok(&agent.tier)),
        Ok(Call::FindPods(patterns)) => reply(&mut client, agent.pods.find(&patterns)),
        Ok(Call::Keep(incident)) => {
            let uid = client.uid()?;
            reply(&mut client, agent.incidents.keep(*incident, uid))
        }
        Ok(Call::Recording(id)) => send_file(client, agent.incidents.recording(id)),
        Err(error) => reply::<()>(&mut client, Err(error.into())),
    }
}

fn send_answer(mut client: Client, query: Query, agent: &Agent) -> io::Result<()> {
    let answer = answers::incidents(query, agent);
    let listed = answer.as_ref().map(|answer| answer.listed.clone()).unwrap_or_default();
    reply(&mut client, answer)?;
    listed.into_iter().try_for_each(|id| reply(&mut client, agent.incidents.incident(id)))
}

fn send_new_incidents(mut client: Client, query: Query, agent: &Agent) -> io::Result<()> {
    let follower = match agent.incidents.follow(query) {
        Ok(follower) => follower,
        Err(error) => return reply::<()>(&mut client, Err(error)),
    };
    reply(&mut client, Ok(()))?;
    loop {
        reply(&mut client, Ok(follower.next()))?;
    }
}

fn send_file(mut client: Client, file: Result<fs::File>) -> io::Result<()> {
    match file {
        Ok(mut file) => {
            reply(&mut client, Ok(file.metadata()?.len()))?;
            io::copy(&mut file, &mut client).map(drop)
        }
        Err(error) => reply::<()>(&mut client, Err(error)),
    }
}

fn reply<T: serde::Serialize>(client: &mut Client, outcome: Result<T>) -> io::Result<()> {
    protocol::send_reply(client, &outcome.map_err(|error| format!("{error:#}")))
}

fn send_events(mut client: Client, request: Request, agent: &Agent) -> io::Result<()> {
    let (info, mut subscription) = match Subscription::open(&agent.capture, request) {
        Ok(opened) => opened,
        Err(error) => return reply::<()>(&mut client, Err(error)),
    };
    reply(&mut client, Ok(info))?;
    loop {
        let batch = subscription.next_batch();
        for event in &batch.events {
            if let Event::Lost { count, .. } = event {
                agent.counters.lost_records.fetch_add(*count, Relaxed);
            }
        }
        protocol::send_batch(&mut client, &batch)?;
        if batch.is_last {
            return Ok(());
        }
    }
}
