//! A command that follows calls.

use std::sync::mpsc::{Sender, SyncSender, TrySendError};

use anyhow::{Result, ensure};
use runlag_api::hardware_trace::{CallBatch, CallRow, TraceRequest};
use runlag_text::escape;
use runlag_tracelive::{Call, Patterns, Round};
use rustc_hash::{FxHashMap, FxHashSet};

use super::AgentMode;
use crate::services::tracer::join::{CallFilter, Cgroups};

/// In one round. With the backlog, this bounds the memory that a client takes.
const MAX_CALLS: usize = 20_000;

pub struct Client {
    pub id: u64,
    pub request: TraceRequest,
    /// Until it has been told whether tracing has started.
    reply: Option<Sender<Result<()>>>,
    outbox: Outbox,
}

struct Outbox {
    batches: SyncSender<CallBatch>,
    batch: CallBatch,
    patterns: Patterns,
    /// Whether each name matches them.
    matches: FxHashMap<u64, bool>,
    warned: FxHashSet<String>,
}

/// Collects one round's calls.
pub struct CallCollector<'a>(&'a mut Outbox, CallFilter<'a>, u64);

impl Client {
    pub fn new(
        id: u64,
        request: TraceRequest,
        batches: SyncSender<CallBatch>,
        reply: Sender<Result<()>>,
    ) -> Self {
        let (batch, matches, warned) = Default::default();
        let outbox =
            Outbox { batches, batch, patterns: Patterns::new(&request.functions), matches, warned };
        Self { id, request, reply: Some(reply), outbox }
    }

    /// Refuses a client that cannot be served beside `others`. What it leaves open is as in `agent_mode`.
    pub fn admit(
        mut self,
        others: Option<&TraceRequest>,
        agent_mode: &AgentMode,
        is_reserved: bool,
    ) -> Option<Self> {
        let hardware = &mut self.request.hardware;
        let defaults = &others.unwrap_or(&agent_mode.request).hardware;
        if hardware.events.is_empty() {
            hardware.events.clone_from(&defaults.events);
        }
        hardware.buffer_bytes = hardware.buffer_bytes.or(defaults.buffer_bytes);
        let check = || {
            ensure!(
                !is_reserved,
                "`runlag record --hw-trace` is using the trace hardware; try again when it ends"
            );
            ensure!(
                others.is_none()
                    || hardware.events == defaults.events
                        && (hardware.filter.is_none() || hardware.filter == defaults.filter),
                "the agent is tracing with another event or address filter, and the hardware can use only one at a time; leave out --hw-trace-event and --hw-trace-filter"
            );
            if let Some(why) = agent_mode.plan(&hardware.events)?.timing_problem() {
                anyhow::bail!("calls cannot be timed: {why}");
            }
            Ok(())
        };
        if let Err(error) = check() {
            self.refuse(error);
            return None;
        }
        if let Some(filter) = others.and_then(|it| it.hardware.filter.as_ref()) {
            self.outbox.note(format!(
                "the agent's address filter limits the trace to: {}",
                escape(filter.as_bytes())
            ));
        }
        Some(self)
    }

    pub fn confirm(&mut self) {
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(Ok(()));
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.reply.is_none()
    }

    pub fn refuse(mut self, error: anyhow::Error) {
        match self.reply.take() {
            Some(reply) => drop(reply.send(Err(error))),
            None => {
                self.outbox.batch.failure = Some(format!("{error:#}"));
                self.outbox.send();
            }
        }
    }

    pub fn listener(&mut self) -> CallCollector<'_> {
        CallCollector(
            &mut self.outbox,
            CallFilter::new(&self.request.selection),
            self.request.shortest_ns,
        )
    }

    /// Sends the round's calls. Returns how many have been dropped since the last time.
    pub fn end_round(&mut self, round: &Round, until: u64) -> u64 {
        let batch = &mut self.outbox.batch;
        batch.until = batch.until.max(until);
        batch.decoded_bytes += round.bytes - round.dropped_bytes;
        batch.dropped_bytes += round.dropped_bytes;
        batch.errors += round.errors.iter().map(|(_, count, _)| count).sum::<u64>();
        let problems = round.errors.iter().filter_map(|(.., problem)| problem.as_ref());
        problems.for_each(|problem| self.outbox.note(format!("no code for {problem}")));
        self.outbox.send()
    }
}

impl Outbox {
    fn note(&mut self, note: String) {
        if self.warned.len() < 32 && self.warned.insert(note.clone()) {
            self.batch.notes.push(note);
        }
    }

    /// A client that is behind loses the calls, and gets the counts later.
    fn send(&mut self) -> u64 {
        let lost = self.batch.lost;
        self.batch.calls.sort_by_key(|call| call.time_ns);
        let Err(TrySendError::Full(batch)) = self.batches.try_send(std::mem::take(&mut self.batch))
        else {
            return lost;
        };
        self.batch =
            CallBatch { lost: lost + batch.calls.len() as u64, calls: Vec::new(), ..batch };
        0
    }
}

impl CallCollector<'_> {
    pub fn add(&mut self, call: &Call, cgroups: &mut Cgroups) {
        let Self(Outbox { batch, patterns, matches, .. }, filter, shortest) = self;
        if call.duration < *shortest
            || !*matches.entry(call.name.id).or_insert_with(|| patterns.matches(call.name))
            || !filter.matches(call, cgroups)
        {
            return;
        }
        if !call.is_whole {
            batch.cut += 1;
            return;
        }
        if batch.calls.len() == MAX_CALLS {
            batch.lost += 1;
            return;
        }
        batch.calls.push(CallRow {
            time_ns: call.start + call.duration,
            cpu: call.cpu,
            tid: call.thread.tid,
            pid: call.thread.pid,
            comm: call.comm.get().map(String::from),
            cgroup: cgroups.of(call.thread.tid).map(|path| escape(&path).into_owned()),
            dso: call.name.dso.clone(),
            function: call.name.function.clone(),
            duration_ns: call.duration,
            on_cpu_ns: call.duration - call.off_cpu,
            waiting_ns: call.waiting,
            asleep_ns: call.waiting.map(|waiting| call.off_cpu - waiting),
        });
    }
}
