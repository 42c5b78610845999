//! The events that `timehist` and `latency` analyse: a file's, or the flight recorder's.

pub mod file;

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use runlag_api::protocol::{Request, Span};
use runlag_api::{Selection, Unmatched};
use runlag_capture::host;
use runlag_sched::{Coverage, Event, Filter, Seconds, Window};
use runlag_schedfile::{Options, Recording};
use runlag_text::escape;
use rustc_hash::FxHashMap;

use self::file::FileInput;
use super::exit::Usage;
use super::selection::SelectionArgs;
use super::source::{self, Source};
use crate::services::events::EventConverter;
use crate::support::values;

#[derive(clap::Args)]
pub struct InputArgs {
    /// Read this recording, made by `runlag record` or `perf sched record`; - is standard input
    /// [default: perf.data]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Read the last DUR, such as 5s, from the running agent instead of a file
    #[arg(long, value_name = "DUR", value_parser = values::span, conflicts_with = "input")]
    last: Option<Duration>,
    #[command(flatten)]
    source: Source,

    /// Show only this period, such as 812.25,812.5, in the seconds of timehist's time column.
    /// Either end may be left out
    #[arg(long, value_name = "START,STOP", allow_hyphen_values = true)]
    time: Option<Window>,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Accepted as in perf; runlag reads files of any owner
    #[arg(short, long, hide = true)]
    force: bool,
}

pub struct Input {
    source: Origin,
    pub window: Window,
    pub filter: Filter,
    cpus: u32,
    cgroups: FxHashMap<u32, String>,
    /// The times of the first and the last switch.
    span: Option<(u64, u64)>,
    fault: Option<anyhow::Error>,
    unmatched: Unmatched,
}

enum Origin {
    File(Box<FileInput>),
    FlightRecorder(Box<EventConverter>),
}

impl InputArgs {
    pub fn open(&self, options: Options, prints_rows: bool) -> Result<Input> {
        let selection = Selection::from(self.selection.clone());
        if let Some(last) = self.last {
            return self.ask_agent(selection, last);
        }
        if selection.needs_cgroups() {
            bail!(Usage(
                "--cgroup, --unit and --pod need --last, because a file has no cgroups or pods"
                    .into()
            ));
        }
        let file = FileInput::open(self.input.as_deref(), options, prints_rows)?;
        let cpus = file.recording.cpus();
        Ok(self.input_of(Origin::File(file.into()), cpus, &selection))
    }

    /// Reads everything before anything is printed, or the ring could overrun while a pager waits.
    fn ask_agent(&self, mut selection: Selection, last: Duration) -> Result<Input> {
        self.source.resolve(&mut selection)?;
        let Selection { pid, tid, .. } = &selection;
        let ids = [&pid[..], tid].concat();
        let request = Request { ids, ..Request::new(Span::Past(last), None) };
        self.source.with_events(request, |mut stream| {
            source::warn_if_short(&stream.info, last);
            let (mut converter, mut paths) =
                (EventConverter::new(stream.info.start), FxHashMap::default());
            while let Some(batch) = stream.next_batch()? {
                converter.add(&batch.events)?;
                paths.extend(batch.cgroups.into_iter().filter_map(|(id, path)| Some((id, path?))));
            }
            converter.finish()?;

            let (pids, tids) = stream.info.host_ids.split_at(pid.len());
            let cpus = host::Cpus::read()?.present;
            let on_host = Selection { pid: pids.into(), tid: tids.into(), ..selection.clone() };
            let mut input = self.input_of(Origin::FlightRecorder(converter.into()), cpus, &on_host);
            input.window.start = input.window.start.max(Some(stream.info.start));
            if selection.needs_cgroups() {
                let picked = paths.iter().filter(|(_, path)| selection.picks_cgroup(Some(path)));
                input.filter.cgroups = Some(picked.map(|(&id, _)| id).collect());
            }
            input.cgroups = paths.iter().map(|(&id, path)| (id, escape(path).into())).collect();
            Ok(input)
        })
    }

    fn input_of(&self, source: Origin, cpus: u32, selection: &Selection) -> Input {
        let Selection { pid, tid, comm, cpu, min_delay, .. } = selection;
        let listed = |ids: &[u32]| (!ids.is_empty()).then(|| ids.iter().copied().collect());
        let names = comm.iter().map(|name| name.as_bytes().to_vec());
        let filter = Filter {
            pids: listed(pid),
            tids: listed(tid),
            names: (!comm.is_empty()).then(|| names.collect()),
            cpus: cpu.clone(),
            min_delay: min_delay.map(|delay| delay.as_nanos().try_into().unwrap_or(u64::MAX)),
            ..Filter::default()
        };
        let (window, cgroups) = (self.time.unwrap_or_default(), FxHashMap::default());
        // With --last, the agent has been asked already.
        let unmatched =
            if self.last.is_some() { Unmatched::default() } else { Unmatched::new(selection) };
        Input { source, window, filter, cpus, cgroups, span: None, fault: None, unmatched }
    }
}

impl Input {
    /// Replaces `events` with the next few, or with none. False at the end, or at a fault, which
    /// [`finish`](Self::finish) reports.
    pub fn read(&mut self, events: &mut Vec<Event>) -> bool {
        let has_more = match &mut self.source {
            Origin::File(file) => file.read(events),
            Origin::FlightRecorder(converter) => converter.take(u64::MAX, events),
        };
        let switches = || events.iter().filter(|event| event.kind.ends_time_slice());
        self.unmatched.see_events(events);
        if let Some((first, last)) = switches().next().zip(switches().next_back()) {
            self.span = Some((self.span.map_or(first.time, |(first, _)| first), last.time));
        }
        has_more.unwrap_or_else(|fault| {
            self.fault = Some(fault);
            false
        })
    }

    /// `None` for the flight recorder.
    pub fn recording(&self) -> Option<&Recording> {
        if let Origin::File(file) = &self.source { Some(&file.recording) } else { None }
    }

    /// Known once [`read`](Self::read) has given an event.
    pub fn coverage(&self) -> &Coverage {
        self.recording().map_or(&Coverage::Host, Recording::coverage)
    }

    /// Fails for an input from which no time can be measured.
    pub fn require_durations(&self) -> Result<()> {
        match &self.source {
            Origin::File(file) => file.require_durations(),
            Origin::FlightRecorder(_) => Ok(()),
        }
    }

    pub fn cpus(&self) -> u32 {
        self.cpus
    }

    #[inline]
    pub fn cgroup(&self, number: u32) -> Option<&str> {
        self.cgroups.get(&number).map(String::as_str)
    }

    /// Whether the events so far reach into the window, so that there is something to print.
    pub fn has_data(&self) -> bool {
        let is_inverted = self.window.stop.is_some_and(|stop| Some(stop) < self.window.start);
        !is_inverted && self.span.is_some_and(|(first, last)| self.window.overlaps(first, last))
    }

    /// Reports what was wrong with the input, once all that it held has been printed.
    pub fn finish(self) -> Result<()> {
        match &self.source {
            Origin::File(file) => file::warn_of_missing_events(&file.recording),
            Origin::FlightRecorder(converter) if converter.lost > 0 => {
                let lost = converter.lost;
                log::warn!("the recorder lost {lost} events; values across them are unknown");
            }
            Origin::FlightRecorder(_) => {}
        }
        let has_data = self.has_data();
        if has_data {
            self.unmatched.messages("in the recording").iter().for_each(|it| log::warn!("{it}"));
        }
        match (self.fault, self.span, &self.source) {
            (Some(fault), ..) => Err(fault),
            (_, None, Origin::File(file)) => Err(file.no_switches()),
            (_, None, Origin::FlightRecorder(_)) => {
                bail!("no context switch happened in that time; give a longer --last")
            }
            (_, Some((first, last)), _) if !has_data => {
                let (first, last) = (Seconds(first), Seconds(last));
                bail!("--time is outside the recording, which spans {first},{last}")
            }
            _ => Ok(()),
        }
    }
}
