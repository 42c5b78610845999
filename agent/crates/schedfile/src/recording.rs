//! A perf.data file as scheduler events in time order.

use runlag_perfdata::{Header, Reader, SampleFormat, kind};
use runlag_sched::Event;

use crate::decode::{Decoder, SIDEBAND};
use crate::tracepoints::{self, Fields};
use crate::{Error, Result, Sorter, Stacks, infer};

/// What is decoded beyond switches, wakeups, migrations, forks, names and losses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Every `Runtime` event. Otherwise they come only until their CPU's first switch, which is
    /// enough to tell a busy CPU from an idle one.
    pub runtimes: bool,
    /// Call chains, to this many frames.
    pub stack_depth: Option<usize>,
}

pub struct Recording<'a> {
    reader: Reader<'a>,
    decoder: Decoder,
    sorter: Sorter,
    /// The latest times at the ends of the last three rounds. perf promises that no later record
    /// is older than the second. Waiting for the first lets a gap be announced before it begins.
    rounds: [Option<u64>; 3],
    /// How reading ended, which is told after the last event.
    end: Option<Result<()>>,
    has_inferred_formats: bool,
}

impl<'a> Recording<'a> {
    pub fn new(mut reader: Reader<'a>, options: Options) -> Result<Self> {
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
        let has_stacks = attrs.iter().zip(&tracepoints).any(|(attr, tracepoint)| {
            attr.sample_format.contains(SampleFormat::CALLCHAIN)
                && tracepoint.as_ref().is_some_and(|it| matches!(it.fields, Fields::Switch(_)))
        });
        let stacks = options.stack_depth.filter(|_| has_stacks).map(Stacks::new);
        let decoder = Decoder::new(tracepoints, options, stacks);
        let (sorter, rounds, end) = Default::default();
        Ok(Self { reader, decoder, sorter, rounds, end, has_inferred_formats })
    }

    /// Replaces `events` with the next few hundred, or with none while it reads ahead. False at
    /// the end.
    ///
    /// A recording that is cut short or damaged gives the events before the fault, then the error.
    pub fn read(&mut self, events: &mut Vec<Event>) -> Result<bool> {
        events.clear();
        // Names and forks can be used only once the recorder's pid namespace is known.
        let limit = self.rounds[0].filter(|_| self.decoder.ids.is_root.is_some());
        if let Some(limit) = self.end.as_ref().map(|_| u64::MAX).or(limit) {
            self.sorter.take(limit, events).map_err(Error::Sort)?;
        }
        match &mut self.end {
            _ if !events.is_empty() => self.settle_sideband(events),
            Some(end) => return std::mem::replace(end, Ok(())).map(|()| false),
            None => self.read_some()?,
        }
        Ok(true)
    }

    /// Reads to the end of a round, or for a short while, so that progress can be shown.
    fn read_some(&mut self) -> Result<()> {
        let has_rounds = !self.reader.has_parts();
        for _ in 0..1 << 16 {
            let end = match self.reader.next_record() {
                Ok(Some(record)) if record.kind == kind::FINISHED_ROUND && has_rounds => {
                    self.rounds = [self.rounds[1], self.rounds[2], Some(self.sorter.seal())];
                    break;
                }
                Ok(Some(record)) => match self.decoder.decode(&record, &mut self.sorter) {
                    Ok(()) => continue,
                    Err(error) => Err(error.into()),
                },
                Ok(None) => Ok(()),
                Err(error) => Err(error.into()),
            };
            self.sorter.seal();
            self.end = Some(end);
            break;
        }
        self.sorter.check().map_err(Error::Sort)
    }

    fn settle_sideband(&self, events: &mut Vec<Event>) {
        let is_root = self.decoder.ids.is_root != Some(false);
        events.retain_mut(|event| {
            let is_sideband = event.cpu == SIDEBAND;
            if is_sideband {
                event.cpu = 0;
            }
            is_root || !is_sideband
        });
    }

    pub fn header(&self) -> &Header {
        self.reader.header()
    }

    /// The bytes read so far, and the recording's size if that is known.
    pub fn progress(&self) -> (u64, Option<u64>) {
        self.reader.progress()
    }

    /// `None` unless call chains were asked for and recorded.
    pub fn stacks(&self) -> Option<&Stacks> {
        self.decoder.stacks.as_ref()
    }

    /// How many events the recorder dropped, of those read so far.
    pub fn lost(&self) -> u64 {
        self.decoder.lost[0].max(self.decoder.lost[1])
    }

    /// Whether the file had lost its formats, so that events were recognised by their shape.
    pub fn has_inferred_formats(&self) -> bool {
        self.has_inferred_formats
    }
}
