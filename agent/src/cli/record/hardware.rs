//! The trace half of `runlag record --hw-trace`.
//!
//! A thread of its own empties the rings. Trace goes into the file at once; its records wait for the
//! scheduler's events of the same time. The file's clock starts as theirs and runs with the trace's.

use std::collections::VecDeque;
use std::io::{self, Seek, Write};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, ensure};
use runlag_capture::host;
use runlag_perfdata::{Body, Header, SampleId, Writer, kind};
use runlag_pmu::{
    Description, Error, Readout, Records, Scope, Session, Setup, Synthesizer, TraceWriter,
    threads_of,
};

use super::workload::Workload;
use crate::cli::source::Source;
use crate::cli::traced_calls;
use crate::services::tracer::{self, Target, plan_with};

/// When the disk is slower than the trace, the rings fill and the file says where.
const BACKLOG: usize = 16;
const ROUND: Duration = Duration::from_millis(20);
/// What rings per thread come to together, unless the user has chosen their size.
const ALL_THREADS_BYTES: usize = 256 << 20;

pub struct Recording {
    description: Description,
    first_offset: u64,
    writer: Option<TraceWriter>,
    readouts: Receiver<Result<Readout, Error>>,
    is_stopping: Arc<AtomicBool>,
    /// Without their trace.
    waiting: VecDeque<Readout>,
    drift: u64,
    bytes: u64,
    gaps: u64,
    /// Threads and processes that threads with rings of their own have started.
    untraced_children: usize,
    is_stale: bool,
}

impl Recording {
    /// Starts tracing, and then the command.
    pub fn start(
        source: &Source,
        target: &Target,
        is_per_thread: bool,
        command: Option<Command>,
    ) -> Result<(Self, Option<Workload>)> {
        let plan = plan_with(&target.hardware.hw_trace_event, is_per_thread)?;
        let setup = setup(target, is_per_thread, command.is_some())?;
        let reservation = traced_calls::reserve_hardware(source)?;
        let open = |scope: Scope| {
            let (mut synthesizer, mut known) = (Synthesizer::default(), Records::default());
            let setup = Setup { scope, ..setup.clone() };
            let mut session = Session::open(&plan, &setup, host::now)?;
            Synthesizer::add_kernel(&mut known);
            match &setup.scope {
                Scope::Processes(pids) => synthesizer.add(pids.iter().copied(), &mut known),
                Scope::Children | Scope::PausedChild(_) => {}
                _ => synthesizer.add_all(&mut known),
            }
            session.resume()?;
            anyhow::Ok((session, synthesizer, known))
        };
        let start = || match command {
            // Such an event is not inherited, so it has to be opened on the command itself.
            Some(command) if is_per_thread && setup.scope == Scope::Children => {
                let (opened, workload) =
                    Workload::start_paused(command, |pid| open(Scope::PausedChild(pid)))?;
                anyhow::Ok((opened, Some(workload)))
            }
            command => Ok((open(setup.scope.clone())?, command.map(Workload::start).transpose()?)),
        };
        // On a thread that then ends, so that no thread of ours inherits the event.
        let started = std::thread::scope(|scope| scope.spawn(start).join());
        let ((mut session, mut synthesizer, mut known), workload) =
            started.unwrap_or_else(|it| std::panic::resume_unwind(it))?;

        let mut first = session.read()?;
        known.append(&synthesizer.complete(&first.records, session.description().is_selective));
        known.append(&first.records);
        first.records = known;
        let (description, first_offset) = (session.description().clone(), first.clock_offset);
        let (sender, readouts) = mpsc::sync_channel(BACKLOG);
        let _ = sender.send(Ok(first));
        let is_stopping = Arc::new(AtomicBool::new(false));
        let should_stop = is_stopping.clone();
        std::thread::Builder::new().name("runlag-trace".into()).spawn(move || {
            read_rings(session, synthesizer, &should_stop, &sender);
            drop(reservation);
        })?;
        let (writer, waiting, drift, bytes, gaps, untraced_children, is_stale) = Default::default();
        let recording = Self {
            description,
            first_offset,
            writer,
            readouts,
            is_stopping,
            waiting,
            drift,
            bytes,
            gaps,
            untraced_children,
            is_stale,
        };
        Ok((recording, workload))
    }

    pub fn describe(&mut self, header: &mut Header) {
        self.writer = Some(TraceWriter::new(&self.description, self.first_offset, header));
    }

    /// Writes the trace that has come. With `is_last`, stops tracing and waits for all of it.
    pub fn write_trace<W: Write + Seek>(
        &mut self,
        out: &mut Writer<W>,
        is_last: bool,
    ) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        self.is_stopping.store(is_last, Ordering::Relaxed);
        for _ in 0..if is_last { usize::MAX } else { BACKLOG } {
            let Some(readout) =
                (if is_last { self.readouts.recv().ok() } else { self.readouts.try_recv().ok() })
            else {
                break;
            };
            let mut readout = readout?;
            writer.write_chunks(out, &readout)?;
            self.is_stale |= readout.is_stale;
            self.untraced_children +=
                untraced_children(&self.description.threads, &readout.records);
            for chunk in readout.chunks.drain(..) {
                self.bytes += chunk.bytes.len() as u64;
                if chunk.is_truncated {
                    self.gaps += 1;
                }
            }
            self.waiting.push_back(readout);
        }
        Ok(())
    }

    /// The time, on the scheduler events' clock, at which the next round ends.
    pub fn next_round(&mut self) -> Option<u64> {
        let readout = self.waiting.front()?;
        self.drift = self.first_offset.wrapping_sub(readout.clock_offset);
        Some(readout.until.wrapping_add(readout.clock_offset))
    }

    /// What to add, wrapping, to the times of that round's scheduler events.
    pub fn drift(&self) -> u64 {
        self.drift
    }

    pub fn end_round<W: Write + Seek>(&mut self, out: &mut Writer<W>) -> io::Result<()> {
        if let Some((readout, writer)) = self.waiting.pop_front().zip(self.writer.as_mut()) {
            writer.write_records(out, &readout.records)?;
        }
        out.record(&Body::FinishedRound, &SampleId::default())
    }

    pub fn report(&self) {
        log::info!(
            "recorded {} of {} trace",
            bytesize::ByteSize(self.bytes),
            self.description.plan.pmu.kind.name()
        );
        if self.gaps > 0 {
            log::warn!(
                "the trace buffer filled up {} times, and the file marks each gap; try a larger --hw-trace-buffer",
                self.gaps
            );
        }
        if self.untraced_children > 0 {
            log::warn!(
                "--per-thread follows no new threads or processes, so {} went untraced",
                self.untraced_children
            );
        }
        if self.is_stale {
            log::warn!(
                "some trace is missing: a CPU went online or offline, the cgroup was replaced, or VMX was turned on in a CPU that cannot trace then"
            );
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }
}

fn setup(target: &Target, is_per_thread: bool, has_command: bool) -> Result<Setup> {
    let mut setup = tracer::setup(&[&target.request()]);
    let is_chosen = target.hw_trace_cgroup.is_some() || !target.hw_trace_pid.is_empty();
    ensure!(
        !is_chosen || setup.scope != Scope::Host,
        "--hw-trace-cgroup: the perf_event controller has no such cgroup"
    );
    if has_command && !is_chosen {
        setup.scope = Scope::Children;
    }
    if is_per_thread && target.hardware.hw_trace_buffer.is_none() {
        let threads: usize = target.hw_trace_pid.iter().map(|pid| threads_of(*pid).len()).sum();
        setup.aux_bytes = setup.aux_bytes.min(ALL_THREADS_BYTES / threads.next_power_of_two());
    }
    Ok(setup)
}

/// How many threads and processes `threads` have started.
fn untraced_children(threads: &[u32], records: &Records) -> usize {
    let is_among = |tid: i32| threads.binary_search(&(tid as u32)).is_ok();
    let forks = records.iter().filter(|record| record.kind == kind::FORK);
    forks
        .filter(
            |it| matches!(it.parse(), Ok(Body::Fork(it)) if is_among(it.ptid) && !is_among(it.tid)),
        )
        .count()
}

fn read_rings(
    mut session: Session,
    mut synthesizer: Synthesizer,
    should_stop: &AtomicBool,
    out: &SyncSender<Result<Readout, Error>>,
) {
    loop {
        session.wait(ROUND, None);
        let is_last = should_stop.load(Ordering::Relaxed);
        let readout = if is_last { session.pause() } else { session.read() }.map(|readout| {
            let mut records =
                synthesizer.complete(&readout.records, session.description().is_selective);
            records.append(&readout.records);
            Readout { records, ..readout }
        });
        let has_failed = readout.is_err();
        if out.send(readout).is_err() || has_failed || is_last {
            return;
        }
    }
}
