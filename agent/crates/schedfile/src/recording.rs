//! A perf.data file as scheduler events in time order.

use std::sync::mpsc::{self, Receiver};
use std::{io, mem, thread};

use runlag_perfdata::{Header, Reader, SampleFormat};
use runlag_sched::{Event, Kind, MAX_CPUS};

use crate::decode::{Decoder, SIDEBAND};
use crate::scan::{Piece, Scanner, Status};
use crate::tracepoints::{self, Fields};
use crate::{Error, Result, SharedStacks, Sorter, infer};

/// What is decoded beyond switches, wakeups, migrations, forks, names and losses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Every `Runtime` event. Otherwise they come only until their CPU's first switch, which is
    /// enough to tell a busy CPU from an idle one.
    pub runtimes: bool,
    /// Call chains, to this many frames.
    pub stack_depth: Option<usize>,
}

/// One thread reads and decodes ahead, while the caller's merges and analyses.
pub struct Recording {
    header: Header,
    stacks: Option<SharedStacks>,
    has_inferred_formats: bool,
    cpus: u32,
    /// The time of the latest event that has been given out.
    latest: u64,
    late_switches: u64,
    pieces: Receiver<Piece>,
    sorter: Sorter,
    status: Status,
    /// How reading ended, which is told after the last event.
    end: Option<runlag_perfdata::Result<()>>,
}

impl Recording {
    pub fn new(mut reader: Reader<'static>, options: Options) -> Result<Self> {
        let stored = reader.header().tracepoint_formats();
        let has_tracepoints =
            reader.header().attrs().iter().any(|attr| attr.tracepoint().is_some());
        let has_inferred_formats = stored.is_none() && has_tracepoints && reader.can_rewind();
        let formats = match stored {
            None if has_inferred_formats => infer::formats(&mut reader)?,
            stored => stored.unwrap_or_default(),
        };
        let attrs = reader.header().attrs();
        let tracepoints = match tracepoints::find(attrs, &formats) {
            // A cut before the first switch is the better explanation.
            Err(error) if formats.is_empty() && (has_tracepoints || attrs.is_empty()) => {
                while reader.next_record()?.is_some() {}
                return Err(error);
            }
            tracepoints => tracepoints?,
        };
        let switches = attrs.iter().zip(&tracepoints).find_map(|(attr, tracepoint)| {
            matches!(tracepoint.as_ref()?.fields, Fields::Switch(_)).then_some(attr)
        });
        let has_stacks =
            switches.is_some_and(|attr| attr.sample_format.contains(SampleFormat::CALLCHAIN));
        let stacks = options.stack_depth.filter(|_| has_stacks).map(SharedStacks::new);
        let rings = switches.map_or(0, |attr| attr.ids.len());
        let decoder = Decoder::new(tracepoints, rings, options, stacks.clone());

        let header = reader.header().clone();
        let cpus = header.cpus().map_or(rings as u32, |(_, online)| online).min(MAX_CPUS);
        let (sender, pieces) = mpsc::sync_channel(4);
        let scanner = Scanner::new(reader, decoder);
        thread::Builder::new().spawn(move || scanner.run(&sender)).map_err(Error::Thread)?;
        let (sorter, status, end) = Default::default();
        Ok(Self {
            header,
            stacks,
            has_inferred_formats,
            cpus,
            latest: 0,
            late_switches: 0,
            pieces,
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
            _ if !events.is_empty() => self.settle(events),
            Some(end) => return Ok(mem::replace(end, Ok(())).map(|()| false)?),
            None => {
                let piece =
                    self.pieces.recv().map_err(|error| Error::Thread(io::Error::other(error)))?;
                (self.status, self.end) = (piece.status, piece.end);
                self.sorter.add(piece.chunks).map_err(Error::Sort)?;
            }
        }
        Ok(true)
    }

    fn settle(&mut self, events: &mut Vec<Event>) {
        let late = events.iter().take_while(|event| event.time < self.latest);
        self.late_switches +=
            late.filter(|event| matches!(event.kind, Kind::Switch(_))).count() as u64;
        self.latest = self.latest.max(events[events.len() - 1].time);
        if self.status.is_foreign {
            events.retain(|event| event.cpu != SIDEBAND);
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
