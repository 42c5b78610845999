//! A recording as the input of `timehist` and `latency`.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use runlag_perfdata::Reader;
use runlag_sched::{Coverage, Event};
use runlag_schedfile::{Options, Recording};
use runlag_text::escape;

use crate::cli::exit::Usage;
use crate::cli::progress::Progress;

const HOW_TO_RECORD: &str = "record one with `runlag record` or `perf sched record`";
const NO_SWITCH_INS: &str = "the recording is of chosen tasks and lacks the times at which they \
    got a CPU, so no wait, delay or run time is known; add `--switch-events --sample-cpu` to \
    `perf record`, or record the whole host with `runlag record` or `perf sched record`";

pub struct FileInput {
    pub recording: Recording,
    name: String,
    progress: Progress,
}

impl FileInput {
    pub fn open(path: Option<&Path>, options: Options, prints_rows: bool) -> Result<Self> {
        let default = Path::new("perf.data");
        if path.is_none() && !default.exists() {
            bail!("there is no perf.data here; give -i FILE, or --last 5s to ask the agent");
        }
        let path = path.unwrap_or(default);
        let name = if path != Path::new("-") {
            escape(path.as_os_str().as_bytes()).into_owned()
        } else if io::stdin().is_terminal() {
            bail!(Usage(
                "standard input is a terminal; pipe a recording in, or give -i FILE".into()
            ))
        } else {
            "standard input".into()
        };
        let reader = Reader::open(path).map_err(Into::into);
        let recording = reader.and_then(|reader| Recording::new(reader, options));
        let recording = recording.map_err(|error| explain(&name, error))?;
        if recording.has_inferred_formats() {
            log::warn!("{name} lacks its event formats, so events are recognised by their layout");
        }
        Ok(Self { recording, name, progress: Progress::new(prints_rows) })
    }

    pub fn read(&mut self, events: &mut Vec<Event>) -> Result<bool> {
        let has_more = self.recording.read(events);
        match has_more {
            Ok(true) => self.progress.update(self.recording.progress()),
            _ => self.progress = Progress::Off,
        }
        has_more.map_err(|error| explain(&self.name, error))
    }

    pub fn require_durations(&self) -> Result<()> {
        require_durations(&self.recording).context(self.name.clone())
    }

    pub fn no_switches(&self) -> anyhow::Error {
        anyhow!("{}: the recording holds no switches; {HOW_TO_RECORD}", self.name)
    }
}

fn explain(name: &str, error: runlag_schedfile::Error) -> anyhow::Error {
    with_advice(error).context(name.to_owned())
}

/// Adds how to record, if the input is the wrong kind of file.
pub fn with_advice(error: runlag_schedfile::Error) -> anyhow::Error {
    if error.is_wrong_input() { anyhow!("{error}; {HOW_TO_RECORD}") } else { error.into() }
}

/// Fails for a recording from which no time can be measured.
pub fn require_durations(recording: &Recording) -> Result<()> {
    ensure!(recording.coverage().has_durations(), NO_SWITCH_INS);
    Ok(())
}

/// Says what a recording that has been read was missing.
pub fn warn_of_missing_events(recording: &Recording) {
    if let lost @ 1.. = recording.lost() {
        log::warn!("the recorder lost {lost} events; values across them are unknown");
    }
    if let late @ 1.. = recording.late_switches() {
        log::warn!("{late} switches are out of order in the file; waits near them may be wrong");
    }
    if let count @ 1.. = recording.unidentified_records() {
        log::warn!(
            "{count} switch and exit records are left out, because the recording was made in a \
             pid namespace and never shows their tasks' host tids; record on the host"
        );
    }
    if let Coverage::Cpus(cpus) = recording.coverage() {
        let cpus = Vec::from_iter(cpus.iter().map(u32::to_string)).join(",");
        log::warn!(
            "only CPU {cpus} was recorded, so waits and delays include any time that a task ran \
             on another CPU; unless the tasks are pinned, record without -C"
        );
    }
}
