//! `runlag export`: a recording or an incident as a Perfetto timeline.

mod perfetto;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use runlag_decode::{Clock, Detail};
use runlag_incident::Incident;
use runlag_perfdata::Reader;
use runlag_sched::Window;
use runlag_schedfile::Recording;

use self::perfetto::calls::Calls;
use self::perfetto::scheduling::Scheduling;
use self::perfetto::writer::Writer;
use super::decode::input::ImageArgs;
use super::decode::report;
use super::exit::Usage;
use super::input::file;
use super::interrupt;
use super::lookup::LocalLookup;
use super::output_file::temporary_for;
use super::progress::Progress;
use crate::support::path::shown;

/// The kernel's own event sources have lower types, and no trace unit is among them.
const FIRST_DYNAMIC_PMU: u32 = 6;
/// Perfetto's web page holds a whole trace in memory, several times over.
const LARGE_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// Export the incident with this id, which `runlag incidents` lists
    #[arg(conflicts_with = "input")]
    id: Option<u64>,
    /// Export this perf.data, with scheduler events, hardware trace or both; - is standard input
    /// [default: perf.data]
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["state_dir", "socket"])]
    input: Option<PathBuf>,
    /// The file to write. One that exists is replaced only when the new one is complete
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Export only this period, such as 812.25,812.5, in the seconds of timehist's time column.
    /// Either end may be left out
    #[arg(long, value_name = "START,STOP", allow_hyphen_values = true)]
    time: Option<Window>,
    /// Leave out calls shorter than this, such as 10us
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    min_duration: Option<Duration>,
    /// Look for the traced programs and libraries under this folder instead of /
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// The traced kernel's vmlinux, for a recording that was made without --kcore
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    #[command(flatten)]
    lookup: LocalLookup,
}

pub fn run(args: &Args) -> Result<()> {
    let output = shown(&args.output);
    let unwritable = || format!("cannot write {output}");
    let given = args.input.as_deref().unwrap_or("perf.data".as_ref());
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    if args.id.is_none() && identity(given).is_some_and(|it| Some(it) == identity(&args.output)) {
        bail!(Usage(format!("{output} is the input; choose another --output")));
    }
    let draft = temporary_for(&args.output).with_context(unwritable)?;
    interrupt::remove_on_signal(draft.path().into())?;

    let (incident, copy, name) = match args.id {
        Some(id) => {
            let (incident, recording) = args.lookup.incident(id)?;
            (Some(incident), Some(recording), format!("incident {id}"))
        }
        None if given == Path::new("-") => (None, seekable_copy(given)?, "standard input".into()),
        None => (None, seekable_copy(given).with_context(|| shown(given))?, shown(given)),
    };
    let path = copy.as_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
    let path = path.as_ref().map_or(given, Path::new);

    let mut file = draft.as_file();
    let mut writer = Writer::new(&mut file);
    if let Some(incident) = &incident {
        mark(&mut writer, incident);
    }
    let mut export = Export { args, path, writer, switches: None, calls: None, fault: None };
    export.add_all().context(name.clone())?;
    let Export { writer, switches, calls, fault, .. } = export;
    let is_empty = switches.unwrap_or(0) == 0 && !writer.has_slices;
    writer.finish().and_then(|()| file.sync_all()).with_context(unwritable)?;

    let (switches, calls) = (switches.unwrap_or(0), calls.unwrap_or(0));
    match fault {
        Some(fault) if is_empty => return Err(fault.context(name)),
        Some(fault) => {
            let kept = shown(&draft.keep()?.1);
            return Err(
                fault.context(format!("{name} could be read only in part, which is in {kept}"))
            );
        }
        None if args.time.is_some() || args.min_duration.is_some() => {
            ensure!(
                !is_empty,
                "{name}: --time and --min-duration leave no switch or call; widen them"
            )
        }
        None => ensure!(
            !is_empty,
            "{name}: the recording has no context switch, and no hardware trace with timestamps"
        ),
    }
    if file.metadata()?.len() > LARGE_BYTES {
        log::warn!("{output} may be too large for a browser; use --time or --min-duration");
    }
    draft.persist(&args.output).with_context(unwritable)?;
    log::info!("wrote {switches} switches and {calls} calls to {output}");
    Ok(())
}

/// A copy of an input that could not be read twice.
fn seekable_copy(path: &Path) -> Result<Option<File>> {
    if path == Path::new("-") {
        ensure!(
            !io::stdin().is_terminal(),
            Usage("standard input is a terminal; pipe a recording in, or give -i FILE".into())
        );
    } else if path.is_dir() || path.metadata()?.is_file() {
        return Ok(None);
    }
    Ok(Some(runlag_perfdata::seekable(path)?))
}

fn mark(writer: &mut Writer, incident: &Incident) {
    let track = writer.track("Incident".into());
    let span = incident.time_ns.saturating_sub(incident.duration_ns)..incident.time_ns;
    writer.slice(track, span, &incident.verdict(), Some(("story", &incident.to_string())));
}

struct Export<'a> {
    args: &'a Args,
    path: &'a Path,
    writer: Writer<'a>,
    /// How many were written, if the input has that kind of data.
    switches: Option<u64>,
    calls: Option<u64>,
    /// The damage at which reading stopped.
    fault: Option<anyhow::Error>,
}

impl Export<'_> {
    fn add_all(&mut self) -> Result<()> {
        let (may_have_trace, recording) = match Reader::open(self.path) {
            Ok(reader) => (
                reader.header().attrs().iter().any(|attr| attr.pmu >= FIRST_DYNAMIC_PMU),
                Recording::new(reader, runlag_schedfile::Options::default()),
            ),
            // It may be a CoreSight snapshot.
            Err(_) if self.path.is_dir() => return self.add_calls(),
            Err(error) => return Err(error.into()),
        };
        match recording {
            Ok(recording) => match self.add_scheduling(recording) {
                Err(error) if may_have_trace => log::warn!("scheduling is left out: {error}"),
                outcome => outcome?,
            },
            Err(error @ runlag_schedfile::Error::Sampled { .. }) if may_have_trace => {
                log::warn!("scheduling is left out: {error}");
            }
            Err(_) if may_have_trace => {}
            Err(error) => return Err(file::with_advice(error)),
        }
        if may_have_trace { self.add_calls() } else { Ok(()) }
    }

    fn add_scheduling(&mut self, mut recording: Recording) -> Result<()> {
        let window = self.args.time.unwrap_or_default();
        let mut scheduling = Scheduling::new(&mut self.writer, recording.header(), window);
        let (mut events, mut progress) = (Vec::new(), Progress::new(false));
        self.fault = loop {
            let has_more = recording.read(&mut events);
            file::require_durations(&recording)?;
            scheduling.is_per_task = recording.coverage().is_per_task();
            match has_more {
                Ok(true) if scheduling.add(&events) => progress.update(recording.progress()),
                end => break end.err().map(Into::into),
            }
        };
        drop(progress);
        self.switches = Some(scheduling.finish());
        file::warn_of_missing_events(&recording);
        Ok(())
    }

    fn add_calls(&mut self) -> Result<()> {
        let images = ImageArgs::new(self.args.symfs.clone(), self.args.vmlinux.clone());
        let input = match runlag_tracefile::open(self.path, &images.options()?) {
            Err(runlag_tracefile::Error::NoTrace) if self.switches.is_some() => return Ok(()),
            Err(error) if self.switches.is_some() => {
                log::warn!("the hardware trace is left out: {error}");
                return Ok(());
            }
            input => input?,
        };
        input.notes.iter().for_each(|note| log::warn!("{note}"));
        let sources: Vec<_> = input.streams.iter().map(|stream| stream.source()).collect();
        let has = |clock| sources.iter().any(|source| source.clock == clock);
        if has(Clock::None) {
            log::warn!("hardware trace that was recorded without timestamps is left out");
        }
        if has(Clock::Relative) {
            if self.switches.is_some() {
                log::warn!("the hardware trace is left out: it is not on the scheduler's clock");
                return Ok(());
            }
            ensure!(
                self.args.time.is_none(),
                "this trace is not on the kernel's clock; leave out --time"
            );
            log::warn!("the trace has only its own clock, whose ticks are shown as nanoseconds");
        }

        let mut calls = Calls::new(&mut self.writer, &input.sideband, &sources);
        let shortest = self.args.min_duration.unwrap_or_default();
        calls.shortest = shortest.as_nanos().try_into().unwrap_or(u64::MAX);
        calls.progress = (Progress::new(false), input.bytes);
        let options = runlag_decode::Options {
            detail: Detail::Calls,
            threads: super::decode::default_threads(),
            window: self.args.time.map(|window| window.clip(0)..=window.clip(u64::MAX)),
            ..Default::default()
        };
        let summary = runlag_decode::decode(&input.sideband, input.streams, &options, &mut calls)?;
        self.calls = Some(calls.finish());
        let losses = report::losses(&input.sideband, &summary.totals, &Default::default());
        let late_note = input.late_notes.and_then(|note| note());
        losses.iter().chain(&late_note).for_each(|message| log::warn!("{message}"));
        self.fault = self.fault.take().or(input.fault.map(Into::into));
        Ok(())
    }
}
