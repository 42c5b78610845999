//! A recording as the input of `timehist` and `latency`.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use runlag_perfdata::Reader;
use runlag_sched::Event;
use runlag_schedfile::{Options, Recording};
use runlag_text::escape;

use super::progress::Progress;
use crate::exit::Usage;

const HOW_TO_RECORD: &str = "record one with `runlag record` or `perf sched record`";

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
        let name = match path == Path::new("-") {
            true if io::stdin().is_terminal() => {
                bail!(Usage("standard input is a terminal, not a recording".into()))
            }
            true => "standard input".into(),
            false => escape(path.as_os_str().as_bytes()).into_owned(),
        };
        let reader = Reader::open(path).map_err(Into::into);
        let recording = reader.and_then(|reader| Recording::new(reader, options));
        let recording = recording.map_err(|error| explain(&name, error))?;
        if recording.has_inferred_formats() {
            log::warn!("{name} has lost its event formats; going by the events' shapes");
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

    pub fn no_switches(&self) -> anyhow::Error {
        anyhow!("{}: the recording holds no switches; {HOW_TO_RECORD}", self.name)
    }
}

fn explain(name: &str, error: runlag_schedfile::Error) -> anyhow::Error {
    match error.is_wrong_input() {
        true => anyhow!("{name}: {error}; {HOW_TO_RECORD}"),
        false => anyhow::Error::new(error).context(name.to_owned()),
    }
}
