//! A session from its start to its end, round by round.

use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use runlag_capture::host;
use runlag_pmu::{Error, Readout, Records, Scope, Session, Synthesizer};
use runlag_sync::lock;
use runlag_tracelive::{Call, LiveDecoder, Options, Patterns, Round};

use super::agent_mode::{Job, Kind};
use super::{Client, Worker};
use crate::services::tracer::Snapshot;
use crate::services::tracer::join::{CallFilter, Join};
use crate::services::tracer::snapshot::History;

/// Half of the time within which a call reaches a client.
const ROUND: Duration = Duration::from_millis(100);
/// A shared sink has no interrupt, so it is emptied before it is likely to have wrapped.
const SHARED_SINK_ROUND: Duration = Duration::from_millis(20);
/// What decoding is behind by more than this is dropped.
const LONGEST_DECODE: Duration = Duration::from_millis(250);

pub struct Active<'a> {
    pub job: Job,
    pub is_broken: bool,
    session: Session,
    synthesizer: Synthesizer,
    history: History,
    /// Only where calls are wanted.
    join: Option<Join<'a>>,
    next_round: Instant,
    /// For a window.
    end: Option<Instant>,
    is_paused: bool,
}

impl Active<'_> {
    pub fn wait(&mut self, wakeup: BorrowedFd) {
        let until = self.end.map_or(self.next_round, |end| end.min(self.next_round));
        self.session.wait(until.saturating_duration_since(Instant::now()), Some(wakeup));
    }

    fn plan_round(&mut self) {
        let has_shared_sink =
            self.job.decodes() && !self.is_paused && self.session.description().plan.shares_sink();
        self.next_round = Instant::now() + if has_shared_sink { SHARED_SINK_ROUND } else { ROUND };
    }
}

impl Worker<'_> {
    pub(super) fn open(&mut self, job: Job) -> Result<()> {
        let plan = self.agent_mode.plan(&job.events)?;
        let mut session = Session::open(&plan, &job.setup, host::now)?;
        let (mut synthesizer, mut known) = (Synthesizer::default(), Records::default());
        if job.decodes() {
            // Whatever else turns up is looked at then, unless it has already exited.
            match &job.setup.scope {
                Scope::Processes(pids) => synthesizer.add(pids.iter().copied(), &mut known),
                _ if job.kind == Kind::Stream => synthesizer.add_all(&mut known),
                _ => {}
            }
            if plan.traces_kernel() {
                Synthesizer::add_kernel(&mut known);
            }
            let kept =
                self.decoding.take().filter(|(_, wanted_calls)| *wanted_calls == job.wanted_calls);
            let (decoding, _) = self.decoding.insert(kept.unwrap_or_else(|| {
                let (functions, shortest) =
                    (Patterns::new(&job.wanted_calls.0), job.wanted_calls.1);
                let options = Options { functions, shortest, threads: self.budget.threads() };
                (LiveDecoder::new(options, self.files.0.clone()), job.wanted_calls.clone())
            }));
            decoding.ignore_own_trace();
            decoding.begin(session.description(), &known, 0..=u64::MAX);
        }
        let join =
            (job.decodes() && !job.wanted_calls.0.is_empty()).then(|| Join::new(self.capture));
        session.resume()?;
        let (now, history) = (Instant::now(), History::default());
        let end = (job.kind == Kind::Window).then(|| now + self.agent_mode.window);
        let (is_broken, is_paused) = (false, false);
        self.active
            .insert(Active {
                job,
                is_broken,
                session,
                synthesizer,
                history,
                join,
                next_round: now,
                end,
                is_paused,
            })
            .plan_round();
        lock(self.stats).counts.is_active = true;
        self.charge(Duration::ZERO);
        self.budget.mark_decoding_stopped();
        Ok(())
    }

    /// One round, after which tracing pauses or carries on as the budget has it.
    pub(super) fn step(&mut self) -> Result<(), Error> {
        let Some(active) = &mut self.active else { return Ok(()) };
        if active.end.is_some_and(|end| Instant::now() >= end) {
            self.close();
            return Ok(());
        }
        active.plan_round();
        let readout = active.session.read()?;
        let (is_stale, has_ended) = (readout.is_stale, active.session.has_ended());
        self.take(readout);
        let Some(active) = &mut self.active else { return Ok(()) };
        if is_stale || has_ended || active.end.is_some() && self.budget.is_spent() {
            self.close();
            if has_ended {
                self.clients.retain(|client| !client.is_confirmed());
            }
        } else if active.is_paused && self.budget.time_to_recover().is_zero() {
            active.is_paused = false;
            active.session.resume()?;
        } else if !active.is_paused && active.job.decodes() && self.budget.is_spent() {
            active.is_paused = true;
            let readout = active.session.pause()?;
            self.take(readout);
        }
        Ok(())
    }

    /// Releases the hardware, after a last round.
    pub(super) fn close(&mut self) {
        let Some(active) = &mut self.active else { return };
        if !active.is_broken
            && let Ok(readout) = active.session.pause()
        {
            self.take(readout);
        }
        self.listen(|decoding, waits, listener| decoding.end(waits, listener));
        self.publish(&Round::default(), 0);
        if let Some(window) = self.active.take().filter(|active| active.job.kind == Kind::Window) {
            self.sampling.end_window(&window.session.description().cpus, self.capture);
        }
        lock(self.stats).counts.is_active = false;
    }

    /// Decodes a readout if the job is to, and keeps it for snapshots.
    fn take(&mut self, readout: Readout) {
        self.charge(Duration::ZERO);
        let Some(active) = &mut self.active else { return };
        let description = active.session.description();
        let cpus = active.job.share_of.unwrap_or(description.cpus.len());
        if let Some((decoding, _)) = self.decoding.as_mut().filter(|_| active.job.decodes()) {
            decoding.add_synthesized(
                &active.synthesizer.complete(&readout.records, description.is_selective),
            );
            if let Some(join) = &mut active.join {
                join.catch_up();
            }
            lock(self.stats).counts.backlog_bytes =
                readout.chunks.iter().map(|it| it.bytes.len() as u64).sum();
        }
        let time_per_thread = self.budget.time_per_thread().min(LONGEST_DECODE);
        let round = self.listen(|decoding, waits, listener| {
            decoding.round(&readout, time_per_thread, waits, listener)
        });
        let round = round.unwrap_or_default();
        let kept = 1.0 - round.dropped_bytes as f64 / round.bytes.max(1) as f64;
        lock(self.stats).counts.traced +=
            Duration::from_nanos(readout.traced_ns).mul_f64(kept / cpus as f64);
        self.publish(&round, readout.until.wrapping_add(readout.clock_offset));
        let Some(active) = &mut self.active else { return };
        if let Some(join) = &mut active.join {
            round.exited.iter().for_each(|tid| join.forget(*tid));
        }
        if round.lost_records > 0 {
            // Mappings may be among them.
            active.synthesizer = Synthesizer::default();
        }
        active.history.keep(readout);
        self.charge(round.workers_time);
        if round.bytes > 0 {
            self.budget.mark_decoding_stopped();
        }
    }

    /// Runs `decode` with a listener that hands each call to whoever wants it.
    fn listen<T>(
        &mut self,
        decode: impl FnOnce(&mut LiveDecoder, &runlag_tracelive::Waits, &mut dyn FnMut(&Call)) -> T,
    ) -> Option<T> {
        let active = self.active.as_mut().filter(|active| active.job.decodes())?;
        let (decoding, _) = self.decoding.as_mut()?;
        let Some(Join { waits, cgroups, .. }) = &mut active.join else {
            return Some(decode(decoding, &Default::default(), &mut |_| {}));
        };
        let mut metrics_filter =
            active.job.updates_metrics.then(|| CallFilter::new(&self.agent_mode.request.selection));
        let mut listeners = Vec::from_iter(
            self.clients.iter_mut().filter(|it| it.is_confirmed()).map(Client::listener),
        );
        Some(decode(decoding, waits, &mut |call| {
            if metrics_filter.as_mut().is_some_and(|filter| filter.matches(call, cgroups)) {
                self.histograms.add(call);
            }
            listeners.iter_mut().for_each(|listener| listener.add(call, cgroups));
        }))
    }

    fn publish(&mut self, round: &Round, until: u64) {
        let clients = self.clients.iter_mut().filter(|client| client.is_confirmed());
        let lost: u64 = clients.map(|client| client.end_round(round, until)).sum();
        let over_limit = std::mem::take(&mut self.histograms.over_limit);
        let mut stats = lock(self.stats);
        stats.functions.clone_from(&self.histograms.functions);
        let counts = &mut stats.counts;
        counts.backlog_bytes = 0;
        counts.bytes += round.bytes;
        counts.instructions += round.instructions;
        counts.dropped_bytes += round.dropped_bytes;
        counts.lost_records += round.lost_records;
        counts.lost_calls += lost + over_limit;
        round.errors.iter().for_each(|(gap, count, _)| counts.add_gaps(*gap, *count));
        drop(stats);
        if over_limit > 0 {
            let most = self.agent_mode.max_functions;
            self.warn(format!(
                "more than {most} functions match --hw-trace-function; raise --max-series for more"
            ));
        }
        if let Some(why) = &round.failure {
            self.warn(format!("cannot decode the trace: {why}"));
        }
    }

    pub(super) fn snapshot(
        &mut self,
        cpu: Option<u32>,
        span: &RangeInclusive<u64>,
    ) -> Result<Option<Snapshot>, Error> {
        let is_traced = |active: &&mut Active| {
            cpu.is_none_or(|cpu| active.session.description().cpus.contains(&cpu))
        };
        let Some(active) = self.active.as_mut().filter(is_traced) else { return Ok(None) };
        if self.budget.is_deep_in_debt() {
            return Ok(None);
        }
        let overwrites = !active.job.decodes();
        let readout =
            if overwrites { active.session.snapshot(cpu) } else { active.session.read() }?;
        self.take(readout);
        let Some(Active { history, session, job, .. }) = &mut self.active else { return Ok(None) };
        let mut snapshot =
            Snapshot::cut(history, session.description(), cpu, *span.start(), job.setup.aux_bytes);
        if overwrites {
            history.drop_trace();
        }
        if let Some((snapshot, cpu)) = snapshot.as_mut().zip(cpu) {
            let decoding = self.decoding.as_ref().filter(|_| !overwrites);
            let files = decoding.map_or(&self.files.0, |(decoding, _)| decoding.files());
            self.files.0 = snapshot.find_functions(cpu, span, files.clone());
        }
        self.charge(Duration::ZERO);
        self.budget.mark_decoding_stopped();
        Ok(snapshot)
    }
}
