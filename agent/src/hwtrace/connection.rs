//! Commands' way to the tracer: over the agent's socket or, with no agent, to one of their own.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Write};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use runlag_capture::{Capture, Settings, host};
use serde::{Deserialize, Serialize};

use super::worker::AgentMode;
use super::{CallBatch, TraceRequest, Tracer, begin_file, plan};
use crate::daemon::{Client, Host};
use crate::live::protocol::{self, Call};
use crate::live::subscription::translate_ids;
use crate::live::{self, Source};
use crate::sched::flight::Flight;

/// A batch comes at least this often, so that either side notices the other's leaving.
const HEARTBEAT: Duration = Duration::from_millis(200);
const MAX_PATTERNS: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered once tracing is on. Batches follow, and `None` when the traced processes have ended.
    Calls { request: Box<TraceRequest>, pid_namespace: u32 },
    /// Answered once the agent has let go of the hardware, which it leaves alone until the client goes.
    Reserve,
    /// Answered by the length of a perf.data file, and then that.
    Recent(Duration),
}

pub enum Calls {
    Agent(BufReader<live::Connection>),
    Standalone(Receiver<CallBatch>),
}

fn receive(batches: &Receiver<CallBatch>) -> Option<CallBatch> {
    match batches.recv_timeout(HEARTBEAT) {
        Err(RecvTimeoutError::Disconnected) => None,
        batch => Some(batch.unwrap_or_default()),
    }
}

impl Calls {
    /// `None` once the traced processes have ended.
    pub fn next_batch(&mut self) -> Result<Option<CallBatch>> {
        let batch: Option<CallBatch> = match self {
            Self::Agent(agent) => protocol::receive_batch(agent).map_err(live::agent_failure)?,
            Self::Standalone(batches) => receive(batches),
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
    if let Some(agent) = live::connect(&source.socket)? {
        let message =
            Request::Calls { request: Box::new(request), pid_namespace: host::pid_namespace() };
        let ((), agent) = live::call(agent, &Call::Trace(message))?;
        return consume(Calls::Agent(agent));
    }
    plan(&request.hardware.hw_trace_event)?;
    let no_agent = format!("no agent is listening on {}", source.socket.display());
    let capture = Arc::new(Capture::attach(&Settings::default()).context(no_agent.clone())?);
    log::info!("{no_agent}; tracing standalone");
    let tracer = Tracer::new(&capture, AgentMode::default());
    let (_registration, batches) = tracer.follow(request)?;
    consume(Calls::Standalone(batches))
}

/// Keeps an agent off the hardware for as long as the result lives.
pub fn reserve_hardware(source: &Source) -> Result<Option<BufReader<live::Connection>>> {
    let ask = |agent| live::call(agent, &Call::Trace(Request::Reserve)).map(|((), agent)| agent);
    live::connect(&source.socket)?.map(ask).transpose()
}

/// Writes the agent's latest switches and trace to `file`.
pub fn save_recent(source: &Source, span: Duration, mut file: &File) -> Result<()> {
    let socket = source.socket.display();
    let agent = live::connect(&source.socket)?.with_context(|| {
        format!("no agent is listening on {socket}, and only a running agent has past events")
    })?;
    let (len, agent) = live::call::<u64>(agent, &Call::Trace(Request::Recent(span)))?;
    ensure!(
        io::copy(&mut agent.take(len), &mut file)? == len,
        "the agent stopped before it had sent the whole recording"
    );
    Ok(file.sync_all()?)
}

pub fn serve(mut client: Client, request: Request, host: &Host) -> io::Result<()> {
    let shown = |error: anyhow::Error| format!("{error:#}");
    match request {
        Request::Calls { mut request, pid_namespace } => {
            let followed = translate_ids(&host.capture, pid_namespace, &mut request.selection)
                .and_then(|()| {
                    ensure!(
                        request.functions.len() <= MAX_PATTERNS,
                        "--function can be given at most {MAX_PATTERNS} times"
                    );
                    host.tracer.follow(*request)
                });
            let followed = followed.map_err(shown);
            protocol::send_reply(&mut client, &followed.as_ref().map(drop).map_err(String::clone))?;
            while let Ok((_, batches)) = &followed {
                let batch = receive(batches);
                protocol::send_frame(&mut client, &batch, 256)?;
                if batch.is_none() {
                    break;
                }
            }
            Ok(())
        }
        Request::Reserve => {
            let registration = host.tracer.release_hardware().map_err(shown);
            protocol::send_reply(
                &mut client,
                &registration.as_ref().map(drop).map_err(String::clone),
            )?;
            client.wait_until_it_leaves()
        }
        Request::Recent(span) => {
            let file = recent(host, span).map_err(shown);
            protocol::send_reply(&mut client, &file.as_ref().map(Vec::len).map_err(String::clone))?;
            client.write_all(&file.unwrap_or_default())
        }
    }
}

fn recent(host: &Host, span: Duration) -> Result<Vec<u8>> {
    let (capture, now) = (&host.capture, host.capture.now());
    let start = now
        .saturating_sub(span.as_nanos().try_into().unwrap_or(u64::MAX))
        .max(capture.recorded_since());
    let trace = host.tracer.snapshots(None, start..=now);
    let trace = trace.context("the agent holds no trace; start it with --hw-trace snapshot")?;
    let mut writer = begin_file(Cursor::new(Vec::new()), Some(&trace))?;
    let (mut records, mut flight, mut events) = (Vec::new(), Flight::new(start), Vec::new());
    capture.stream(start).read(capture.now(), now, usize::MAX, |record| records.push(record));
    flight.add(&records)?;
    flight.finish()?;
    while flight.take(u64::MAX, &mut events)? {
        events.iter().try_for_each(|event| writer.write(event))?;
    }
    Ok(writer.finish()?.into_inner())
}
