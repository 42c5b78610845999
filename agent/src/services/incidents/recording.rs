//! The perf.data of an incident.

use std::io::Cursor;

use anyhow::Result;
use runlag_sched::Event;

use crate::services::tracer::{self, Snapshot};

pub fn encode(events: &[Event], trace: Option<&Snapshot>) -> Result<Vec<u8>> {
    let mut writer = tracer::begin_file(Cursor::new(Vec::new()), trace)?;
    events.iter().try_for_each(|event| writer.write(event))?;
    Ok(writer.finish()?.into_inner())
}
