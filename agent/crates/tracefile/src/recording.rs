//! One pass over perf.data, which notes all but the trace itself.

use std::sync::Arc;

use runlag_decode::Storage;
use runlag_perfdata::{Aux, Auxtrace, Body, Header, Reader, Record, SampleId, TimeConv, kind};

use crate::sideband::SidebandQueue;
use crate::{Error, Options};

pub struct Recording {
    pub header: Header,
    pub storage: Arc<dyn Storage>,
    /// The type and words of AUXTRACE_INFO.
    pub info: Option<(u32, Vec<u64>)>,
    /// In file order, each cut to what the file has of it.
    pub buffers: Vec<Auxtrace>,
    pub aux: Vec<(SampleId, Aux)>,
    /// AUX_OUTPUT_HW_ID records, with their CPUs.
    pub hardware_ids: Vec<(Option<u32>, u64)>,
    pub time_conv: Option<TimeConv>,
    pub queue: SidebandQueue,
    pub lost_records: u64,
    pub events: Vec<(u64, String)>,
    pub fault: Option<Error>,
}

impl Recording {
    pub fn read(
        mut reader: Reader,
        storage: Arc<dyn Storage>,
        len: u64,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut recording = Self {
            header: Header::default(),
            storage,
            info: None,
            buffers: Vec::new(),
            aux: Vec::new(),
            hardware_ids: Vec::new(),
            time_conv: None,
            queue: SidebandQueue::default(),
            lost_records: 0,
            events: Vec::new(),
            fault: None,
        };
        let mut read_all = || {
            while let Some(record) = reader.next_record()? {
                recording.add(&record, len, options)?;
            }
            Ok(())
        };
        match read_all() {
            Err(fault) if recording.buffers.is_empty() => return Err(fault),
            outcome => recording.fault = outcome.err(),
        }
        recording.header = reader.header().clone();
        Ok(recording)
    }

    fn add(&mut self, record: &Record, len: u64, options: &Options) -> Result<(), Error> {
        let (body, id) = (record.parse()?, record.sample_id()?);
        if options.keeps_events && record.kind < kind::HEADER_ATTR {
            self.events.push((id.time.unwrap_or(0), describe(record, &body, &id)));
        }
        match body {
            Body::AuxtraceInfo { trace_type, words } => self.info = Some((trace_type, words)),
            Body::Auxtrace(buffer) => {
                let size = buffer.size.min(len.saturating_sub(buffer.file_offset));
                self.buffers.push(Auxtrace { size, ..buffer });
            }
            Body::Aux(aux) => self.aux.push((id, aux)),
            Body::AuxOutputHwId(hardware_id) => self.hardware_ids.push((id.cpu, hardware_id)),
            Body::TimeConv(time_conv) => self.time_conv = Some(time_conv),
            Body::Lost { count, .. } => self.lost_records = self.lost_records.saturating_add(count),
            body => self.queue.add(record, body, &id)?,
        }
        Ok(())
    }
}

/// A line for the decoder's log.
fn describe(record: &Record, body: &Body, id: &SampleId) -> String {
    use runlag_text::escape;
    let what = match body {
        Body::Mmap(map) => {
            let (start, len, offset) = (map.address, map.length, map.file_offset);
            format!("MMAP {start:#x}({len:#x}) @ {offset:#x} {}", escape(map.path))
        }
        Body::Comm(comm) => format!("COMM {} exec={}", escape(comm.name), u8::from(comm.is_exec)),
        Body::Fork(task) => format!("FORK {}/{}", task.pid, task.tid),
        Body::Exit(task) => format!("EXIT {}/{}", task.pid, task.tid),
        Body::Switch(switch) => format!("SWITCH {}", if switch.is_out { "OUT" } else { "IN" }),
        Body::Aux(Aux { offset, size, flags }) => {
            format!("AUX {offset:#x}({size:#x}) flags={flags:#x}")
        }
        Body::ItraceStart { .. } => "ITRACE_START".into(),
        Body::TextPoke { address, new, .. } => format!("TEXT_POKE {address:#x} {new:02x?}"),
        Body::Lost { count, .. } => format!("LOST {count}"),
        _ if record.kind == kind::SAMPLE => "SAMPLE".into(),
        _ => format!("TYPE_{}", record.kind),
    };
    let (cpu, pid, tid) =
        (id.cpu.map_or(-1, i64::from), id.pid.unwrap_or(-1), id.tid.unwrap_or(-1));
    format!("cpu {cpu} {pid}/{tid} PERF_RECORD_{what}")
}
