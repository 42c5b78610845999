//! The searches that the socket and the API both make.

use std::sync::Mutex;

use anyhow::Result;
use runlag_api::blame::{BlameAnswer, BlameQuery};
use runlag_api::query::{Answer, Query};
use runlag_capture::host::{self, HOST_PID_NAMESPACE};
use runlag_sync::lock;

use super::Agent;
use crate::services::events::inventory;

/// Held for work whose memory grows with the store or the flight recorder, so that the agent needs
/// as much for 64 clients as for one. It is never held while writing to a client.
static HEAVY_WORK: Mutex<()> = Mutex::new(());

pub fn one_at_a_time<T>(work: impl FnOnce() -> T) -> T {
    let _turn = lock(&HEAVY_WORK);
    let outcome = work();
    host::release_free_memory();
    outcome
}

pub fn incidents(query: Query, agent: &Agent) -> Result<Answer> {
    one_at_a_time(|| agent.incidents.answer(query))
}

pub fn blame(query: BlameQuery, agent: &Agent) -> Result<BlameAnswer> {
    one_at_a_time(|| {
        let mut answer = agent.blame_service()?.answer(query)?;
        if !answer.unmatched.is_empty() {
            inventory::look_in_agent(&agent.capture, HOST_PID_NAMESPACE, &mut answer.unmatched);
        }
        Ok(answer)
    })
}
