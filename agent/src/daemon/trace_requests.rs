//! Answers clients' requests for hardware trace.

use std::io::{self, Cursor, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_api::hardware_trace::Request;
use runlag_api::protocol;

use super::Agent;
use super::client::Client;
use crate::services::events::EventConverter;
use crate::services::events::subscription::translate_ids;
use crate::services::tracer::{self, begin_file};

const MAX_PATTERNS: usize = 256;

pub fn serve(mut client: Client, request: Request, agent: &Agent) -> io::Result<()> {
    let shown = |error: anyhow::Error| format!("{error:#}");
    match request {
        Request::Calls { mut request, pid_namespace } => {
            let followed = translate_ids(&agent.capture, pid_namespace, &mut request.selection)
                .and_then(|()| {
                    ensure!(
                        request.functions.len() <= MAX_PATTERNS,
                        "--function can be given at most {MAX_PATTERNS} times"
                    );
                    agent.tracer.follow(*request)
                });
            let followed = followed.map_err(shown);
            protocol::send_reply(&mut client, &followed.as_ref().map(drop).map_err(String::clone))?;
            while let Ok((_, batches)) = &followed {
                let batch = tracer::next_batch(batches);
                protocol::send_frame(&mut client, &batch, 256)?;
                if batch.is_none() {
                    break;
                }
            }
            Ok(())
        }
        Request::Reserve => {
            let registration = agent.tracer.release_hardware().map_err(shown);
            protocol::send_reply(
                &mut client,
                &registration.as_ref().map(drop).map_err(String::clone),
            )?;
            client.wait_for_disconnect()
        }
        Request::Recent(span) => {
            let file = recent(agent, span).map_err(shown);
            protocol::send_reply(&mut client, &file.as_ref().map(Vec::len).map_err(String::clone))?;
            client.write_all(&file.unwrap_or_default())
        }
    }
}

fn recent(agent: &Agent, span: Duration) -> Result<Vec<u8>> {
    let (capture, now) = (&agent.capture, agent.capture.now());
    let start = now
        .saturating_sub(span.as_nanos().try_into().unwrap_or(u64::MAX))
        .max(capture.recorded_since());
    let trace = agent.tracer.snapshots(None, start..=now);
    let trace = trace.context("the agent holds no trace; start it with --hw-trace snapshot")?;
    let mut writer = begin_file(Cursor::new(Vec::new()), Some(&trace))?;
    let (mut records, mut converter, mut events) =
        (Vec::new(), EventConverter::new(start), Vec::new());
    capture.stream(start).read(capture.now(), now, usize::MAX, |record| records.push(record));
    converter.add(&records)?;
    converter.finish()?;
    while converter.take(u64::MAX, &mut events)? {
        events.iter().try_for_each(|event| writer.write(event))?;
    }
    Ok(writer.finish()?.into_inner())
}
