//! Gets hardware trace from the agent or, with no agent, from a tracer of the command's own.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use runlag_api::hardware_trace::{CallBatch, Request, TraceRequest};
use runlag_api::protocol::Call;
use runlag_api::{Connection, client, protocol};
use runlag_capture::{Capture, Settings, host};

use super::source::Source;
use crate::services::tracer::{self, Tracer, plan};

pub enum Calls {
    Agent(BufReader<Connection>),
    Standalone(Receiver<CallBatch>),
}

impl Calls {
    /// `None` once the traced processes have ended.
    pub fn next_batch(&mut self) -> Result<Option<CallBatch>> {
        let batch: Option<CallBatch> = match self {
            Self::Agent(agent) => {
                protocol::receive_batch(agent).map_err(runlag_api::Error::from)?
            }
            Self::Standalone(batches) => tracer::next_batch(batches),
        };
        if let Some(failure) = batch.as_ref().and_then(|batch| batch.failure.as_ref()) {
            bail!("tracing stopped: {failure}");
        }
        Ok(batch)
    }
}

/// Traces for as long as `consume` runs, which starts once tracing is on.
pub fn follow<T>(
    source: &Source,
    request: TraceRequest,
    consume: impl FnOnce(Calls) -> Result<T>,
) -> Result<T> {
    if let Some(agent) = client::connect(&source.socket)? {
        let message =
            Request::Calls { request: Box::new(request), pid_namespace: host::pid_namespace() };
        let ((), agent) = client::call(agent, &Call::Trace(message))?;
        return consume(Calls::Agent(agent));
    }
    plan(&request.hardware.events)?;
    let no_agent = format!("no agent is listening on {}", source.socket.display());
    let capture = Arc::new(Capture::attach(&Settings::default()).context(no_agent.clone())?);
    log::info!("{no_agent}; tracing standalone");
    let tracer = Tracer::standalone(&capture);
    let (_registration, batches) = tracer.follow(request)?;
    consume(Calls::Standalone(batches))
}

/// Keeps an agent off the hardware for as long as the result lives.
pub fn reserve_hardware(source: &Source) -> Result<Option<BufReader<Connection>>> {
    let ask = |agent| client::call(agent, &Call::Trace(Request::Reserve)).map(|((), agent)| agent);
    Ok(client::connect(&source.socket)?.map(ask).transpose()?)
}

/// Writes the agent's latest switches and trace to `file`.
pub fn save_recent(source: &Source, span: Duration, mut file: &File) -> Result<()> {
    let socket = source.socket.display();
    let agent = client::connect(&source.socket)?.with_context(|| {
        format!("no agent is listening on {socket}, and only a running agent has past events")
    })?;
    let (len, agent) = client::call::<u64>(agent, &Call::Trace(Request::Recent(span)))?;
    ensure!(
        io::copy(&mut agent.take(len), &mut file)? == len,
        "the agent stopped before it had sent the whole recording"
    );
    Ok(file.sync_all()?)
}
