//! The Unix socket. Each client gets a thread and its own position in the rings.

use std::fs::{self, DirBuilder};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use runlag_capture::{Event, lock};
use rustix::fs::Mode;
use tokio::net::UnixListener;

use super::Host;
use super::client::{Client, MAX_CLIENTS};
use crate::incidents::query::Query;
use crate::live::inventory;
use crate::live::overview::Overview;
use crate::live::protocol::{self, Call, Request};
use crate::live::subscription::Subscription;

/// Held for work whose memory grows with the store or the flight recorder, so that the agent needs
/// as much for 64 clients as for one. It is never held while writing to a client.
static HEAVY_WORK: Mutex<()> = Mutex::new(());

/// Removes its file when dropped.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub fn bind(path: &Path) -> Result<Self> {
        let listener = clear_the_way(path)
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

    pub async fn serve(&self, host: &Arc<Host>) {
        loop {
            let client = super::accepted(async || self.listener.accept().await).await;
            if let Err(error) = client.into_std().and_then(|client| admit(client, host)) {
                host.service.dropped_connections.fetch_add(1, Relaxed);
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
fn clear_the_way(path: &Path) -> Result<()> {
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

fn admit(stream: UnixStream, host: &Arc<Host>) -> io::Result<()> {
    let mut client = Client::new(stream, host.clone())?;
    if !client.has_place() {
        let refusal = format!("the agent already has {MAX_CLIENTS} clients; stop one of them");
        protocol::send_reply(&mut client, &Err::<(), _>(refusal.clone()))?;
        return Err(io::Error::other(refusal));
    }
    let host = host.clone();
    std::thread::Builder::new().name("runlag-client".into()).spawn(move || {
        if let Err(error) = converse(client, &host) {
            log::debug!("a client left: {error}");
        }
        if host.service.clients.load(Relaxed) == 0 {
            runlag_capture::host::release_free_memory();
        }
    })?;
    Ok(())
}

fn converse(mut client: Client, host: &Host) -> io::Result<()> {
    let call = protocol::receive_call(&mut BufReader::new(&mut client));
    client.start_heartbeat()?;
    match call {
        Ok(Call::Ping) => reply(&mut client, Ok(())),
        Ok(Call::Match { mut unmatched, pid_namespace }) => {
            in_turn(|| inventory::look_in_agent(&host.capture, pid_namespace, &mut unmatched));
            reply(&mut client, Ok(unmatched))
        }
        Ok(Call::Events(request)) => send_events(client, request, host),
        Ok(Call::Trace(request)) => crate::hwtrace::serve(client, request, host),
        Ok(Call::Stories(query)) => send_answer(client, query, host),
        Ok(Call::Overview) => reply(&mut client, Ok(Overview::of(&host.capture, &host.pods))),
        Ok(Call::Tier) => reply(&mut client, crate::tier::of_agent()),
        Ok(Call::FindPods(patterns)) => reply(&mut client, host.pods.find(&patterns)),
        Ok(Call::Keep(story)) => {
            let uid = client.uid()?;
            reply(&mut client, host.desk.keep(*story, uid))
        }
        Ok(Call::Recording(id)) => send_file(client, host.desk.recording(id)),
        Err(error) => reply::<()>(&mut client, Err(error)),
    }
}

fn in_turn<T>(work: impl FnOnce() -> T) -> T {
    let _turn = lock(&HEAVY_WORK);
    let outcome = work();
    runlag_capture::host::release_free_memory();
    outcome
}

fn send_answer(mut client: Client, query: Query, host: &Host) -> io::Result<()> {
    let answer = in_turn(|| host.desk.answer(query));
    let listed = answer.as_ref().map(|answer| answer.listed.clone()).unwrap_or_default();
    reply(&mut client, answer)?;
    listed.into_iter().try_for_each(|id| reply(&mut client, host.desk.incident(id)))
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

fn send_events(mut client: Client, request: Request, host: &Host) -> io::Result<()> {
    let (opening, mut subscription) = match Subscription::open(&host.capture, request) {
        Ok(opened) => opened,
        Err(error) => return reply::<()>(&mut client, Err(error)),
    };
    reply(&mut client, Ok(opening))?;
    loop {
        let batch = subscription.next_batch();
        for event in &batch.events {
            if let Event::Lost { count, .. } = event {
                host.service.lost_records.fetch_add(*count, Relaxed);
            }
        }
        protocol::send_batch(&mut client, &batch)?;
        if batch.is_last {
            return Ok(());
        }
    }
}
