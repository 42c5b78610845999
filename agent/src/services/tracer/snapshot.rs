//! The latest trace, cut out for an incident or a recording.

use std::collections::VecDeque;
use std::io::{Seek, Write};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use runlag_perfdata::{Body, SampleId, kind};
use runlag_pmu::{Description, Kind, Readout, Records, Synthesizer, TraceWriter};
use runlag_schedfile::EventWriter;
use runlag_tracelive::{Call, Files, LiveDecoder, Options, Patterns, Waits};
use rustc_hash::FxHashMap;

use crate::services::events::host_header;

const HISTORY_NS: u64 = 10_000_000_000;
const HISTORY_BYTES: usize = 32 << 20;
/// A ring of the usual size takes a tenth of this.
const DECODE_TIME: Duration = Duration::from_secs(1);

/// A session's latest readouts.
#[derive(Default)]
pub struct History {
    readouts: VecDeque<Readout>,
    bytes: usize,
    /// CoreSight's trace ids, which the kernel tells only once.
    trace_ids: Records,
}

fn size(readout: &Readout) -> usize {
    readout.records.bytes() + readout.chunks.iter().map(|chunk| chunk.bytes.len()).sum::<usize>()
}

impl History {
    pub fn keep(&mut self, readout: Readout) {
        self.bytes += size(&readout);
        let now = readout.until;
        self.readouts.push_back(readout);
        while self.readouts.len() > 1
            && let Some(old) = self
                .readouts
                .pop_front_if(|it| self.bytes > HISTORY_BYTES || it.until + HISTORY_NS < now)
        {
            self.bytes -= size(&old);
            old.records
                .iter()
                .filter(|it| it.kind == kind::AUX_OUTPUT_HW_ID)
                .for_each(|it| self.trace_ids.copy(&it));
        }
    }

    /// One readout with the trace of the CPUs from `since` on, or as much of it as is `max_bytes` bytes each.
    fn cut(&self, description: &Description, since: u64, max_bytes: usize) -> Option<Readout> {
        let cpus = &description.cpus;
        let last = self.readouts.back()?;
        let mut cut = Readout {
            records: self.trace_ids.clone(),
            chunks: Vec::new(),
            ends_in_pause: true,
            ..last.clone()
        };
        let mut last_seen = FxHashMap::default();
        for record in self.readouts.iter().flat_map(|readout| readout.records.iter()) {
            let Ok(id) = record.sample_id() else { continue };
            let is_local =
                matches!(record.kind, kind::SWITCH_CPU_WIDE | kind::AUX | kind::ITRACE_START);
            if !is_local || id.cpu.is_some_and(|cpu| cpus.contains(&cpu)) {
                cut.records.copy(&record);
                if record.kind == kind::AUX {
                    last_seen.insert(id.cpu, id);
                }
            }
        }
        // Says who ran on a CPU that has not switched for longer than the history reaches.
        cut.records.iter().filter(|it| it.kind == kind::SWITCH_CPU_WIDE).for_each(|it| {
            last_seen.remove(&it.sample_id().ok().and_then(|id| id.cpu));
        });
        for id in last_seen.into_values() {
            let (pid, tid) = (id.pid.unwrap_or(0), id.tid.unwrap_or(0));
            cut.records.push(&Body::ItraceStart { pid, tid }, &SampleId { time: Some(0), ..id });
        }
        // The readout before has the sync point for the start.
        let first =
            self.readouts.partition_point(|readout| readout.until < since).saturating_sub(1);
        // PT does not show where it has paused.
        let pause = self.readouts.iter().rposition(|readout| readout.ends_in_pause);
        let first = first.max(
            pause.filter(|_| description.plan.pmu.kind == Kind::IntelPt).map_or(0, |it| it + 1),
        );
        for &cpu in cpus.iter().rev() {
            let mut room = max_bytes;
            for readout in self.readouts.range(first..).rev() {
                for chunk in readout.chunks.iter().rev().filter(|chunk| chunk.owner == cpu) {
                    if room > 0 {
                        room = room.saturating_sub(chunk.bytes.len());
                        cut.chunks.push(chunk.clone());
                    }
                }
            }
        }
        cut.chunks.reverse();
        cut.chunks.iter().any(|chunk| !chunk.bytes.is_empty()).then_some(cut)
    }

    /// Drops the trace that came from overwriting rings, which the next snapshot has again.
    pub fn drop_trace(&mut self) {
        if let Some(last) = self.readouts.back_mut() {
            self.bytes -= last.chunks.drain(..).map(|chunk| chunk.bytes.len()).sum::<usize>();
        }
    }
}

/// A thread's time in one function's own code.
pub struct FunctionTime {
    pub tid: u32,
    pub function: String,
    pub own_ns: u64,
}

/// Stands by itself: it has the records of every process in its trace.
pub struct Snapshot {
    description: Description,
    known: Records,
    readout: Readout,
    /// Longest first. Of a span that the ring does not reach back over, only the end counts.
    pub functions: Vec<FunctionTime>,
}

impl Snapshot {
    /// `since` is on the scheduler events' clock.
    pub fn cut(
        history: &History,
        description: &Description,
        cpu: Option<u32>,
        since: u64,
        max_bytes: usize,
    ) -> Option<Self> {
        let mut description = description.clone();
        if !description.plan.shares_sink() {
            description.cpus.retain(|it| cpu.is_none_or(|cpu| cpu == *it));
        }
        let since = since.wrapping_sub(history.readouts.back()?.clock_offset) as i64;
        let readout = history.cut(&description, since.max(0) as u64, max_bytes)?;
        let mut known = Synthesizer::default().complete(&readout.records, description.is_selective);
        if description.plan.traces_kernel() {
            Synthesizer::add_kernel(&mut known);
        }
        Some(Self { description, known, readout, functions: Vec::new() })
    }

    /// Decodes the trace, and gives back `files` with those that it has opened.
    pub fn find_functions(&mut self, cpu: u32, span: &RangeInclusive<u64>, files: Files) -> Files {
        let (&from, &to) = (span.start(), span.end());
        let mut times = FxHashMap::default();
        let mut add = |call: &Call| {
            let inside = (call.start + call.duration).min(to).saturating_sub(call.start.max(from));
            let own = u128::from(call.own) * u128::from(inside) / u128::from(call.duration.max(1));
            if own > 0 && call.cpu == cpu {
                times.entry((call.thread.tid, call.name.id)).or_insert((call.name.clone(), 0)).1 +=
                    own as u64;
            }
        };
        let mut decoding = LiveDecoder::new(
            Options { functions: Patterns::new(["*"]), shortest: 1, threads: 1 },
            files,
        );
        if self.description.plan.timing_problem().is_none() {
            let [from, to] = [from, to].map(|time| time.wrapping_sub(self.readout.clock_offset));
            decoding.begin(&self.description, &self.known, from..=to);
            decoding.round(&self.readout, DECODE_TIME, &Waits::default(), &mut add);
            decoding.end(&Waits::default(), &mut add);
        }
        self.functions.extend(times.into_iter().map(|((tid, _), (name, own_ns))| {
            let is_named = !name.function.starts_with("0x");
            let function = if is_named {
                name.function.clone()
            } else {
                runlag_symbols::unnamed_in(&name.dso)
            };
            FunctionTime { tid, function, own_ns }
        }));
        self.functions.sort_by_key(|time| std::cmp::Reverse(time.own_ns));
        decoding.files().clone()
    }
}

/// A recording of this host that has the trace, if there is any, and awaits the scheduler's events.
pub fn begin_file<W: Write + Seek>(out: W, trace: Option<&Snapshot>) -> Result<EventWriter<W>> {
    let mut header = host_header()?;
    let Some(Snapshot { description, known, readout, .. }) = trace else {
        return Ok(EventWriter::new(out, header)?);
    };
    let mut trace = TraceWriter::new(description, readout.clock_offset, &mut header);
    let mut writer = EventWriter::new(out, header)?;
    trace.write_records(writer.shared(), known)?;
    trace.write_records(writer.shared(), &readout.records)?;
    trace.write_chunks(writer.shared(), readout)?;
    Ok(writer)
}
