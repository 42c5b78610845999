//! `runlag record`: the flight recorder's events as perf.data.

mod hardware;
mod workload;

use std::ffi::OsString;
use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use runlag_api::protocol::{Request, Span};
use runlag_capture::host;
use runlag_sched::Kind;
use runlag_schedfile::EventWriter;
use tempfile::NamedTempFile;

use self::hardware::Recording;
use self::workload::Workload;
use super::exit::Usage;
use super::interrupt::Interrupt;
use super::output_file::temporary_for;
use super::source::{EventStream, Source};
use super::{source, traced_calls};
use crate::services::events::{EventConverter, host_header};
use crate::services::tracer;
use crate::support::path::shown;
use crate::support::values;

/// A wakeup is learnt only when its task runs, so events wait this long to be written in order.
/// The wakeup of a longer delay is written late, yet still before its switch.
const HOLD_BACK_NS: u64 = 2_000_000_000;
/// A task's last switch comes just after its parent learns of its exit.
const EXIT_GRACE_NS: u64 = 1_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. One that exists is replaced only when the new one is complete
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,
    /// Stop after this long, such as 10s [default: at Ctrl-C, or when the command ends]
    #[arg(long, value_name = "DUR", value_parser = values::span)]
    duration: Option<Duration>,
    /// Save the last DUR, such as 5s, from the agent's flight recorder
    #[arg(long, value_name = "DUR", value_parser = values::span)]
    #[arg(conflicts_with_all = ["duration", "command"])]
    last: Option<Duration>,
    /// Also record hardware trace: of the command if there is one, and else of the whole host
    #[arg(long)]
    hw_trace: bool,
    /// Give each thread its own ring of trace, as perf does: the command's first thread, or those
    /// that --hw-trace-pid has now. Threads that start later are not traced
    #[arg(long, requires = "hw_trace")]
    #[arg(conflicts_with_all = ["last", "hw_trace_cgroup", "hw_trace_cpu"])]
    per_thread: bool,
    #[command(flatten)]
    target: tracer::Target,
    #[command(flatten)]
    source: Source,
    /// Record the whole host while this runs
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    let interrupt = Interrupt::catch(Duration::from_secs(60))?;
    let name = shown(&args.output);
    let draft = temporary_for(&args.output).with_context(|| format!("cannot write {name}"))?;
    if !args.hw_trace && args.target != tracer::Target::default() {
        bail!(Usage("the --hw-trace-* flags need --hw-trace".into()));
    }
    if args.per_thread && args.command.is_empty() && args.target.hw_trace_pid.is_empty() {
        bail!(Usage("--per-thread needs a command or --hw-trace-pid".into()));
    }
    if let Some(last) = args.last.filter(|_| args.hw_trace) {
        traced_calls::save_recent(&args.source, last, draft.as_file())?;
        draft.persist(&args.output).with_context(|| format!("cannot write {name}"))?;
        log::info!("wrote the agent's switches and trace to {name}");
        return Ok(());
    }
    let span = args.last.map_or(Span::Coming(args.duration), Span::Past);
    let (recorder, fault) = args.source.with_events(Request::new(span, None), |mut stream| {
        if let Some(last) = args.last {
            source::warn_if_short(&stream.info, last);
        }
        let command = Workload::command(&args.command);
        let (trace, mut workload) = match args.hw_trace {
            false => (None, command.map(Workload::start).transpose()?),
            true => Recording::start(&args.source, &args.target, args.per_thread, command)
                .map(|(trace, workload)| (Some(trace), workload))?,
        };
        let mut recorder = Recorder::new(&draft, &name, stream.info.start, trace)?;
        if args.last.or(args.duration).is_none() && args.command.is_empty() {
            log::info!("recording until Ctrl-C");
        }
        let should_stop =
            || interrupt.has_come() || workload.as_mut().is_some_and(Workload::has_ended);
        let fault = recorder.follow(&mut stream, should_stop)?;
        Ok((recorder, fault))
    })?;
    let switches = recorder.finish()?;
    if let Some(fault) = fault {
        let (_, kept) = draft.keep()?;
        return Err(fault.context(format!(
            "recording stopped early; what was recorded is in {}",
            shown(&kept)
        )));
    }
    draft.persist(&args.output).with_context(|| format!("cannot write {name}"))?;
    log::info!("wrote {switches} switches to {name}");
    Ok(())
}

struct Recorder<'a> {
    converter: EventConverter,
    writer: EventWriter<BufWriter<&'a File>>,
    failure: String,
    switches: u64,
    trace: Option<Recording>,
}

impl<'a> Recorder<'a> {
    fn new(
        draft: &'a NamedTempFile,
        name: &str,
        start: u64,
        mut trace: Option<Recording>,
    ) -> Result<Self> {
        let mut header = host_header()?;
        if let Some(trace) = &mut trace {
            trace.describe(&mut header);
        }
        let writer =
            EventWriter::new(BufWriter::with_capacity(256 << 10, draft.as_file()), header)?;
        let failure = format!("cannot write {name}");
        Ok(Self { converter: EventConverter::new(start), writer, failure, switches: 0, trace })
    }

    /// Records to the end of the stream, or to the moment at which `should_stop`. Gives the stream's
    /// failure apart, because what came before it is sound.
    fn follow(
        &mut self,
        stream: &mut EventStream,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<Option<anyhow::Error>> {
        let mut stop = None;
        loop {
            let batch = match stream.next_batch() {
                Ok(Some(batch)) => batch,
                end => return Ok(end.err()),
            };
            self.converter.add(&batch.events)?;
            self.write_until(batch.until.saturating_sub(HOLD_BACK_NS))?;
            if stop.is_none() && should_stop() {
                stop = Some(host::now() + EXIT_GRACE_NS);
            }
            if stop.is_some_and(|stop| batch.until >= stop) {
                return Ok(None);
            }
        }
    }

    /// With trace, the file has a round for each harvest.
    fn write_until(&mut self, time: u64) -> Result<()> {
        let Some(mut trace) = self.trace.take() else { return self.write_events(time, 0) };
        let failure = self.failure.clone();
        trace.write_trace(self.writer.shared(), time == u64::MAX).context(failure.clone())?;
        while let Some(until) = trace.next_round().filter(|until| *until <= time) {
            self.write_events(until, trace.drift())?;
            trace.end_round(self.writer.shared()).context(failure.clone())?;
        }
        if time == u64::MAX {
            self.write_events(time, trace.drift())?;
        }
        self.trace = Some(trace);
        Ok(())
    }

    /// `drift` is added to the events' times.
    fn write_events(&mut self, time: u64, drift: u64) -> Result<()> {
        let mut events = Vec::new();
        while self.converter.take(time, &mut events)? {
            for event in &mut events {
                event.time = event.time.wrapping_add(drift);
                if let Kind::Switch(_) = event.kind {
                    self.switches += 1;
                }
                self.writer.write(event).with_context(|| self.failure.clone())?;
            }
        }
        Ok(())
    }

    /// Completes the file on its disk, and gives the number of switches in it.
    fn finish(mut self) -> Result<u64> {
        self.converter.finish()?;
        self.write_until(u64::MAX)?;
        self.writer.finish().and_then(|out| out.get_ref().sync_all()).context(self.failure)?;
        if self.converter.lost > 0 {
            log::warn!("{} events were lost; the file says where", self.converter.lost);
        }
        if let Some(trace) = &self.trace {
            trace.report();
        }
        Ok(self.switches)
    }
}
