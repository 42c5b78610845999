//! A perf.data file as scheduler events in time order.

use std::sync::mpsc::{self, Receiver};
use std::{io, mem, thread};

use runlag_perfdata::{Header, Reader, SampleFormat};
use runlag_sched::{Coverage, Event, MAX_CPUS};

use crate::coverage::{self, CoverageDetector};
use crate::decode::{Decoder, SIDEBAND};
use crate::per_task::{self, HostIds};
use crate::scan::{Batch, Scanner, Status};
use crate::tracepoints::{self, Fields, Tracepoint};
use crate::{Error, Options, Result, SharedStacks, Sorter, infer};

/// One thread reads and decodes ahead, while the caller's merges and analyses.
pub struct Recording {
    header: Header,
    stacks: Option<SharedStacks>,
    has_inferred_formats: bool,
    has_runtimes: bool,
    host_ids: HostIds,
    cpus: u32,
    /// The time of the latest event that has been given out.
    latest: u64,
    late_switches: u64,
    batches: Receiver<Batch>,
    sorter: Sorter,
    status: Status,
    /// How reading ended, which is told after the last event.
    end: Option<runlag_perfdata::Result<()>>,
}

impl Recording {
    pub fn new(mut reader: Reader<'static>, options: Options) -> Result<Self> {
        let switch_records = per_task::switch_record_attr(reader.header().attrs());
        let (tracepoints, has_inferred_formats) = find_tracepoints(&mut reader, switch_records)?;
        if let Some(option) = coverage::switch_filter(reader.header().command_line()) {
            return Err(Error::Sampled {
                event: "sched:sched_switch".into(),
                option: option.into(),
            });
        }
        let is_switch = |it: &Option<Tracepoint>| {
            it.as_ref().is_some_and(|it| matches!(it.fields, Fields::Switch(_)))
        };
        let tracepoint = tracepoints.iter().position(is_switch);
        let switch_attr = tracepoint.or(switch_records).ok_or(Error::NoSwitches(Vec::new()))?;
        let has_runtimes =
            tracepoints.iter().flatten().any(|it| matches!(it.fields, Fields::Runtime { .. }));
        let switches = &reader.header().attrs()[switch_attr];
        let stacks = match options.stack_depth {
            Some(depth)
                if tracepoint.is_some()
                    && switches.sample_format.contains(SampleFormat::CALLCHAIN) =>
            {
                Some(SharedStacks::new(reader.header(), switches, depth, options.symfs))
            }
            _ => None,
        };
        let rings = switches.ids.len();
        let detector =
            CoverageDetector::new(reader.header(), switch_attr, switch_records.is_some());
        if tracepoint.is_none() && !detector.coverage.is_per_task() {
            return Err(no_raw_data());
        }
        let decoder =
            Decoder::new(tracepoints, rings, options, stacks.clone(), detector, switch_records);

        let header = reader.header().clone();
        let cpus = header.cpus().map_or(rings as u32, |(_, online)| online).min(MAX_CPUS);
        let (sender, batches) = mpsc::sync_channel(4);
        let scanner = Scanner::new(reader, decoder);
        thread::Builder::new().spawn(move || scanner.run(&sender)).map_err(Error::Thread)?;
        let (sorter, status, end) = Default::default();
        Ok(Self {
            header,
            stacks,
            has_inferred_formats,
            has_runtimes,
            host_ids: HostIds::default(),
            cpus,
            latest: 0,
            late_switches: 0,
            batches,
            sorter,
            status,
            end,
        })
    }

    /// Replaces `events` with the next few hundred, or with none while it reads ahead. False at
    /// the end.
    ///
    /// A recording that is cut short or damaged gives the events before the fault, then the error.
    pub fn read(&mut self, events: &mut Vec<Event>) -> Result<bool> {
        events.clear();
        if let Some(limit) = self.status.complete {
            self.sorter.take(limit, events).map_err(Error::Sort)?;
        }
        match &mut self.end {
            _ if !events.is_empty() => self.finish_batch(events),
            Some(end) => return Ok(mem::replace(end, Ok(())).map(|()| false)?),
            None => {
                let batch =
                    self.batches.recv().map_err(|error| Error::Thread(io::Error::other(error)))?;
                (self.status, self.end) = (batch.status, batch.end);
                self.host_ids.tasks.extend(batch.host_ids);
                self.sorter.add(batch.chunks).map_err(Error::Sort)?;
            }
        }
        Ok(true)
    }

    fn finish_batch(&mut self, events: &mut Vec<Event>) {
        let late = events.iter().take_while(|event| event.time < self.latest);
        self.late_switches += late.filter(|event| event.kind.ends_time_slice()).count() as u64;
        self.latest = self.latest.max(events[events.len() - 1].time);
        if self.status.is_in_pid_namespace {
            events.retain_mut(|event| event.cpu != SIDEBAND && self.host_ids.translate(event));
        }
        events.iter_mut().filter(|event| event.cpu == SIDEBAND).for_each(|event| event.cpu = 0);
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The number of CPUs that were online.
    pub fn cpus(&self) -> u32 {
        self.cpus
    }

    /// Known once [`read`](Self::read) has given an event.
    pub fn coverage(&self) -> &Coverage {
        &self.status.coverage
    }

    /// Whether it has sched_stat_runtime, which shows that a CPU without switches was busy.
    pub fn has_runtimes(&self) -> bool {
        self.has_runtimes
    }

    /// How many switch and exit records were left out, because their task's host tid is unknown.
    pub fn unidentified_records(&self) -> u64 {
        self.host_ids.dropped
    }

    /// How many switches came later in the file than its rounds allow, and so out of order.
    pub fn late_switches(&self) -> u64 {
        self.late_switches
    }

    /// The bytes read so far, and the recording's size if that is known.
    pub fn progress(&self) -> (u64, Option<u64>) {
        self.status.progress
    }

    /// `None` unless call chains were asked for and recorded.
    pub fn stacks(&self) -> Option<&SharedStacks> {
        self.stacks.as_ref()
    }

    /// How many events the recorder dropped, of those read so far.
    pub fn lost(&self) -> u64 {
        self.status.lost
    }

    /// Whether the file had lost its formats, so that events were recognised by their shape.
    pub fn has_inferred_formats(&self) -> bool {
        self.has_inferred_formats
    }
}

/// How to read each of the recording's events, and whether their formats had to be inferred.
fn find_tracepoints(
    reader: &mut Reader,
    switch_records: Option<usize>,
) -> Result<(Vec<Option<Tracepoint>>, bool)> {
    let attrs = reader.header().attrs();
    if tracepoints::has_bare_switches(attrs) {
        return match switch_records {
            Some(_) => Ok((Vec::new(), false)),
            None => Err(no_raw_data()),
        };
    }
    let has_tracepoints = attrs.iter().any(|attr| attr.tracepoint().is_some());
    let (formats, are_inferred) = match reader.header().tracepoint_formats() {
        Some(stored) => (stored, false),
        None if has_tracepoints && reader.can_rewind() => (infer::formats(reader)?, true),
        None => (Vec::new(), false),
    };
    let attrs = reader.header().attrs();
    match tracepoints::find(attrs, &formats) {
        // A cut before the first switch is the better explanation.
        Err(error) if formats.is_empty() && (has_tracepoints || attrs.is_empty()) => {
            while reader.next_record()?.is_some() {}
            Err(error)
        }
        tracepoints => Ok((tracepoints?, are_inferred)),
    }
}

fn no_raw_data() -> Error {
    Error::Incomplete { event: "sched:sched_switch".into(), what: tracepoints::RAW_DATA }
}
