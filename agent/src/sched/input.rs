//! The events that `timehist` and `latency` analyse.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use runlag_perfdata::Reader;
use runlag_sched::{Event, Kind, MAX_CPUS, Seconds, Window};
use runlag_schedfile::{Options, Recording};
use runlag_text::escape;

use super::output::note;
use super::progress::Progress;
use crate::exit::Usage;

const HOW_TO_RECORD: &str = "record one with `runlag record` or `perf sched record`";

#[derive(clap::Args)]
pub struct InputArgs {
    /// A recording by `runlag record` or `perf sched record`; - is standard input
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    input: PathBuf,
    /// Only this span, in the seconds of the time column; either end may be left out
    #[arg(long, value_name = "START,STOP", allow_hyphen_values = true)]
    time: Option<Window>,
    /// Accepted as in perf; runlag reads files of any owner
    #[arg(short, long, hide = true)]
    force: bool,
}

pub struct Input {
    recording: Recording,
    name: String,
    pub window: Window,
    progress: Progress,
    /// The times of the first and the last switch.
    span: Option<(u64, u64)>,
    fault: Option<runlag_schedfile::Error>,
}

impl InputArgs {
    pub fn open(&self, options: Options, prints_rows: bool) -> Result<Input> {
        let name = match self.input == Path::new("-") {
            true if io::stdin().is_terminal() => {
                bail!(Usage("standard input is a terminal, not a recording".into()))
            }
            true => "standard input".into(),
            false => escape(self.input.as_os_str().as_bytes()).into_owned(),
        };
        let reader = Reader::open(&self.input).map_err(Into::into);
        let recording = reader.and_then(|reader| Recording::new(reader, options));
        let recording = recording.map_err(|error| explain(&name, error))?;
        if recording.has_inferred_formats() {
            note(format_args!("{name} has lost its event formats; going by the events' shapes"));
        }
        let (window, progress) = (self.time.unwrap_or_default(), Progress::new(prints_rows));
        Ok(Input { recording, name, window, progress, span: None, fault: None })
    }
}

impl Input {
    /// Replaces `events` with the next few, or with none. False at the end, or at a fault, which
    /// [`finish`](Self::finish) reports.
    pub fn read(&mut self, events: &mut Vec<Event>) -> bool {
        let has_more = self.recording.read(events).unwrap_or_else(|fault| {
            self.fault = Some(fault);
            false
        });
        match has_more {
            true => self.progress.update(self.recording.progress()),
            false => self.progress = Progress::Off,
        }
        let switches = || events.iter().filter(|event| matches!(event.kind, Kind::Switch(_)));
        if let Some((first, last)) = switches().next().zip(switches().next_back()) {
            self.span = Some((self.span.map_or(first.time, |(first, _)| first), last.time));
        }
        has_more
    }

    /// The number of CPUs that were online, or 0 if the recording does not say.
    pub fn cpus(&self) -> u32 {
        self.recording.header().cpus().map_or(0, |(_, online)| online.min(MAX_CPUS))
    }

    /// Whether the events so far reach into the window, so that there is something to print.
    pub fn has_data(&self) -> bool {
        self.span.is_some_and(|(first, last)| self.window.overlaps(first, last))
    }

    /// Reports what was wrong with the input, once all that it held has been printed.
    pub fn finish(self) -> Result<()> {
        let name = &self.name;
        if let lost @ 1.. = self.recording.lost() {
            note(format_args!("the recorder lost {lost} events; values across them are unknown"));
        }
        let has_data = self.has_data();
        match (self.fault, self.span) {
            (Some(fault), _) => Err(explain(name, fault)),
            (_, None) => bail!("{name}: the recording holds no switches; {HOW_TO_RECORD}"),
            (_, Some((first, last))) if !has_data => {
                let (first, last) = (Seconds(first), Seconds(last));
                bail!("--time is outside the recording, which spans {first},{last}")
            }
            _ => Ok(()),
        }
    }
}

fn explain(name: &str, error: runlag_schedfile::Error) -> anyhow::Error {
    match error.is_wrong_input() {
        true => anyhow!("{name}: {error}; {HOW_TO_RECORD}"),
        false => anyhow::Error::new(error).context(name.to_owned()),
    }
}
