//! A command's connection to the socket: its slot among the clients, and its limits in time.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, Sender};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::net::SendFlags;

use super::Agent;

pub const MAX_CLIENTS: u64 = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A client that takes nothing for so long keeps its slot only while another is free.
const STALL: Duration = Duration::from_secs(5);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Is counted until it is dropped.
pub struct Client {
    stream: UnixStream,
    agent: Arc<Agent>,
    /// For all of its request, however slowly that trickles in.
    deadline: Instant,
    has_slot: bool,
    /// The thread that sends heartbeats until the sender is dropped.
    heartbeat: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Client {
    pub fn new(stream: UnixStream, agent: Arc<Agent>) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_write_timeout(Some(STALL))?;
        let has_slot = agent.counters.clients.fetch_add(1, Relaxed) < MAX_CLIENTS;
        Ok(Self {
            stream,
            agent,
            deadline: Instant::now() + REQUEST_TIMEOUT,
            has_slot,
            heartbeat: None,
        })
    }

    pub fn has_slot(&self) -> bool {
        self.has_slot
    }

    pub fn uid(&self) -> io::Result<u32> {
        Ok(runlag_capture::host::peer_of(&self.stream)?.uid)
    }

    /// Until the next write, tells the command every second that the agent is alive.
    pub fn start_heartbeat(&mut self) -> io::Result<()> {
        let ((sender, stop), stream) = (mpsc::channel(), self.stream.try_clone()?);
        let beat = move || {
            while stop.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ = rustix::net::send(&stream, b" ", SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
        };
        let thread = std::thread::Builder::new().name("runlag-beat".into()).spawn(beat)?;
        self.heartbeat = Some((sender, thread));
        Ok(())
    }

    pub fn wait_for_disconnect(&mut self) -> io::Result<()> {
        self.stream.set_read_timeout(None)?;
        self.stream.read(&mut [0]).map(drop)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.agent.counters.clients.fetch_sub(1, Relaxed);
    }
}

impl Read for Client {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let too_slow = || io::Error::other(format!("the request took over {REQUEST_TIMEOUT:?}"));
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or_else(too_slow)?;
        self.stream.set_read_timeout(Some(left))?;
        let is_late = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
        self.stream.read(buffer).map_err(|error| if is_late(&error) { too_slow() } else { error })
    }
}

impl Write for Client {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some((sender, thread)) = self.heartbeat.take() {
            drop(sender);
            let _ = thread.join();
        }
        let counters = &self.agent.counters;
        loop {
            match self.stream.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    if counters.clients.load(Relaxed) >= MAX_CLIENTS {
                        counters.dropped_connections.fetch_add(1, Relaxed);
                        return Err(io::Error::other(
                            "it had stopped reading, and all client slots were taken",
                        ));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
