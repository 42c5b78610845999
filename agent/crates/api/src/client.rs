//! Makes requests of a running agent.

use std::io::{self, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use runlag_incident::Incident;
use serde::de::DeserializeOwned;

use crate::blame::{BlameAnswer, BlameQuery};
use crate::connection::{Connection, NoAnswer};
use crate::protocol::{self, Call};
use crate::query::{Answer, NewIncident, Query};

pub const DEFAULT_SOCKET: &str = "/run/runlag/runlag.sock";

/// None has an `io::Error` as its source, or a broken socket would pass for a closed standard output.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "permission to use the agent's socket {} is denied; run as root, or join the socket's group",
        .0.display()
    )]
    Denied(PathBuf),
    #[error("cannot connect to {}: {}", .0.display(), .1)]
    Connect(PathBuf, io::Error),
    #[error(transparent)]
    NoAnswer(NoAnswer),
    #[error(
        "the agent stopped, or disconnected this command because it had stopped reading; check \
         that the agent runs, and try again"
    )]
    Disconnected,
    #[error("cannot read from the agent: {0}")]
    Read(io::Error),
    /// With the agent's reason.
    #[error("{0}")]
    Refused(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.downcast::<NoAnswer>() {
            Ok(no_answer) => Self::NoAnswer(no_answer),
            Err(error) => match error.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => Self::Disconnected,
                _ => Self::Read(error),
            },
        }
    }
}

/// `None` if no agent listens there.
pub fn connect(socket: &Path) -> Result<Option<Connection>, Error> {
    match Connection::open(socket) {
        Ok(agent) => Ok(Some(agent)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
            ErrorKind::PermissionDenied => Err(Error::Denied(socket.into())),
            ErrorKind::TimedOut => Err(error.into()),
            _ => Err(Error::Connect(socket.into(), error)),
        },
    }
}

/// The agent's reply, and the connection for whatever follows it.
pub fn call<T: DeserializeOwned>(
    agent: Connection,
    call: &Call,
) -> Result<(T, BufReader<Connection>), Error> {
    let mut agent = BufReader::new(agent);
    // An agent that refuses us may hang up first; its reason is still there to be read.
    if let Err(error) = protocol::send_call(agent.get_mut(), call)
        && error.kind() == ErrorKind::TimedOut
    {
        return Err(error.into());
    }
    let reply = protocol::receive_reply(&mut agent)?;
    Ok((reply.map_err(Error::Refused)?, agent))
}

/// The agent's answer, with the incidents that it lists.
pub fn query(agent: Connection, query: Query) -> Result<Answer, Error> {
    let (mut answer, mut agent) = call::<Answer>(agent, &Call::Incidents(query))?;
    for _ in std::mem::take(&mut answer.listed) {
        match protocol::receive_reply::<Option<Incident>>(&mut agent)? {
            Ok(Some(incident)) => answer.incidents.push(incident),
            Ok(None) => {}
            Err(error) => answer.skip(error),
        }
    }
    Ok(answer)
}

/// The incidents that the agent makes from now on.
pub fn follow(
    agent: Connection,
    query: Query,
) -> Result<impl Iterator<Item = Result<NewIncident, Error>>, Error> {
    let ((), mut agent) = call(agent, &Call::Follow(query))?;
    Ok(std::iter::repeat_with(move || protocol::receive_reply(&mut agent)?.map_err(Error::Refused)))
}

pub fn blame(agent: Connection, query: BlameQuery) -> Result<BlameAnswer, Error> {
    let answer: BlameAnswer = call(agent, &Call::Blame(query))?.0;
    if !answer.profile.is_consistent() {
        return Err(Error::Read(io::Error::other("its profile is damaged")));
    }
    Ok(answer)
}
