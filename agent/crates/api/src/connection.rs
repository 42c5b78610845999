//! A command's connection to the agent, which gives up on an agent that has stopped answering.
//!
//! An agent sends something at least once a second, however long its work takes. Silence thus means
//! that it is not running, and /proc tells whether that is only for want of a CPU.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use runlag_capture::host;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("the agent on {} does not answer: {}", .socket.display(), .reason)]
pub struct NoAnswer {
    socket: PathBuf,
    reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum AgentState {
    Stopped(u32),
    /// It is running, or waiting for a CPU.
    Runnable,
    /// It is asleep or frozen, or in a pid namespace that cannot be seen from here.
    Unknown,
}

/// Why to give up after so many seconds of silence, if it is time to.
fn reason_to_give_up(seconds: u32, state: AgentState) -> Option<String> {
    match state {
        AgentState::Stopped(pid) if seconds >= 2 => Some(format!(
            "process {pid} is stopped by a signal or a debugger; resume it with `kill -CONT {pid}`"
        )),
        AgentState::Unknown if seconds >= 5 => Some(format!(
            "it has sent nothing for {seconds} s; check whether it is stopped or frozen, or restart it"
        )),
        _ if seconds >= 60 => Some(format!(
            "it has sent nothing for {seconds} s, though it is ready to run; check its CPU limit"
        )),
        _ => None,
    }
}

fn state_of(pid: u32) -> AgentState {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let letter = |thread: fs::DirEntry| {
        let stat = fs::read(thread.path().join("stat")).ok()?;
        stat.get(stat.iter().rposition(|&byte| byte == b')')? + 2).copied()
    };
    let letters: Vec<u8> = threads.filter_map(letter).collect();
    if letters.contains(&b'R') {
        AgentState::Runnable
    } else if letters.iter().any(|letter| b"Tt".contains(letter)) {
        AgentState::Stopped(pid)
    } else {
        AgentState::Unknown
    }
}

pub struct Connection {
    stream: UnixStream,
    socket: PathBuf,
}

impl Connection {
    pub fn open(socket: &Path) -> io::Result<Self> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let stream = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        // Connecting waits too, once a stopped agent's backlog is full.
        set_socket_timeout(&stream, Timeout::Send, Some(SECOND))?;
        set_socket_timeout(&stream, Timeout::Recv, Some(SECOND))?;
        let address = SocketAddrUnix::new(socket)?;
        let connection = Self { stream: stream.into(), socket: socket.into() };
        connection.wait_for(|stream| Ok(rustix::net::connect(stream, &address)?))?;
        Ok(connection)
    }

    /// Timeouts are counted, rather than the clock read, in case this command is itself suspended.
    fn wait_for<T>(&self, mut attempt: impl FnMut(&UnixStream) -> io::Result<T>) -> io::Result<T> {
        let (mut seconds, mut was_runnable) = (0, false);
        loop {
            match attempt(&self.stream) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => seconds += 1,
                outcome => return outcome,
            }
            let pid = host::peer_of(&self.stream).ok().and_then(|peer| peer.pid);
            let mut state = pid.map_or(AgentState::Unknown, state_of);
            // A slow agent may be asleep for just the moment in which it is looked at.
            if std::mem::replace(&mut was_runnable, state == AgentState::Runnable) {
                state = AgentState::Runnable;
            }
            if let Some(reason) = reason_to_give_up(seconds, state) {
                let socket = self.socket.clone();
                return Err(io::Error::new(ErrorKind::TimedOut, NoAnswer { socket, reason }));
            }
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait_for(|mut stream| stream.read(buffer))
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.wait_for(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_that_only_lacks_a_cpu_is_waited_for_longest() {
        let patience = |state| (1..).find(|&seconds| reason_to_give_up(seconds, state).is_some());
        let states = [AgentState::Stopped(1), AgentState::Unknown, AgentState::Runnable];
        assert_eq!(states.map(patience), [2, 5, 60].map(Some));
        assert_eq!(state_of(std::process::id()), AgentState::Runnable);
    }
}
