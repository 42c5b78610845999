//! Adds readouts to a perf.data file, as `perf record` would have written them.

use std::io::{self, Seek, Write};

use runlag_perfdata::{Attr, Auxtrace, Body, Header, IdIndexEntry, SampleId, Writer, kind};

use crate::{CoreSight, Description, Hardware, Readout, Records, attrs};

/// Event ids are synthesized, clear of those of the scheduler's events.
const SIDEBAND_ID: u64 = 1000;
const FIRST_TRACE_ID: u64 = 1001;

/// All times are moved by one constant, so that they start out on the caller's clock.
pub struct TraceWriter {
    description: Description,
    clock_offset: u64,
    has_begun: bool,
    /// The CPU of the first trace id record.
    first_announced: Option<u32>,
}

fn trace_id(owner: u32) -> u64 {
    FIRST_TRACE_ID + u64::from(owner)
}

impl TraceWriter {
    /// Adds the events to `header`. `clock_offset` is that of a readout.
    pub fn new(description: &Description, clock_offset: u64, header: &mut Header) -> Self {
        let plan = &description.plan;
        header.add_attr(Attr {
            ids: description.owners().iter().copied().map(trace_id).collect(),
            ..plan.attr.clone()
        });
        header.add_attr(Attr {
            ids: vec![SIDEBAND_ID],
            ..attrs::sideband_attr(plan.traces_kernel())
        });
        header.set_pmus(&[(plan.pmu.number, plan.pmu.kind.name())]);
        let mut description = description.clone();
        description.time.zero = description.time.zero.wrapping_add(clock_offset);
        Self { description, clock_offset, has_begun: false, first_announced: None }
    }

    /// How perf.data names a ring.
    fn entry(&self, owner: u32) -> IdIndexEntry {
        let index = self.description.owners().partition_point(|other| *other < owner) as u64;
        let (cpu, tid) = if self.description.plan.is_per_thread {
            (-1, owner as i32)
        } else {
            (owner as i32, -1)
        };
        IdIndexEntry { id: trace_id(owner), index, cpu, tid }
    }

    /// Whether the trace id of `cpu` is better left out. TRBE's trace needs none, and perf refuses a
    /// thread's ring that has those of several CPUs. The first will do for all units like it.
    fn is_repeat(&mut self, cpu: u32) -> bool {
        let Description { plan, threads, .. } = &self.description;
        let Hardware::CoreSight(CoreSight { units, shares_sink: false }) = &plan.hardware else {
            return false;
        };
        let first = *self.first_announced.get_or_insert(cpu);
        threads.len() == 1 && cpu != first && units.get(&cpu) == units.get(&first)
    }

    fn begin<W: Write + Seek>(&self, writer: &mut Writer<W>) -> io::Result<()> {
        let entries = self.description.owners().iter().map(|owner| self.entry(*owner));
        let (trace_type, words) = self.description.info();
        let index = Body::IdIndex(entries.collect());
        [Body::TimeConv(self.description.time), index, Body::AuxtraceInfo { trace_type, words }]
            .iter()
            .try_for_each(|body| writer.record(body, &SampleId::default()))
    }

    pub fn write_records<W: Write + Seek>(
        &mut self,
        writer: &mut Writer<W>,
        records: &Records,
    ) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.begin(writer)?;
        }
        let mut body = Vec::new();
        for record in records.iter() {
            let id = record.sample_id().map_err(io::Error::other)?;
            if record.kind == kind::AUX_OUTPUT_HW_ID && id.cpu.is_some_and(|it| self.is_repeat(it))
            {
                continue;
            }
            let event = match record.kind {
                kind::AUX | kind::ITRACE_START | kind::AUX_OUTPUT_HW_ID => {
                    let is_per_thread = self.description.plan.is_per_thread;
                    let owner = if is_per_thread { id.tid.map(|tid| tid as u32) } else { id.cpu };
                    trace_id(owner.unwrap_or(0))
                }
                _ => SIDEBAND_ID,
            };
            // Records that were synthesized have no time.
            let time = id
                .time
                .filter(|time| *time != 0)
                .map_or(0, |it| it.wrapping_add(self.clock_offset));
            record.body.clone_into(&mut body);
            if let [.., time_word, _cpu, id_word] = body.as_chunks_mut().0 {
                (*time_word, *id_word) = (time.to_le_bytes(), event.to_le_bytes());
            }
            writer.raw_record(record.kind, record.misc, &body)?;
        }
        Ok(())
    }

    pub fn write_chunks<W: Write + Seek>(
        &mut self,
        writer: &mut Writer<W>,
        readout: &Readout,
    ) -> io::Result<()> {
        self.write_records(writer, &Records::default())?;
        for chunk in readout.chunks.iter().filter(|chunk| !chunk.bytes.is_empty()) {
            let IdIndexEntry { index, cpu, tid, .. } = self.entry(chunk.owner);
            let record = Auxtrace {
                offset: chunk.offset,
                reference: readout.reference,
                index: index as u32,
                tid,
                cpu,
                ..Auxtrace::default()
            };
            writer.auxtrace(record, &chunk.bytes)?;
        }
        Ok(())
    }
}
