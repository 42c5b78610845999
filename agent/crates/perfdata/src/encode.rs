//! Records as little-endian bytes: the inverse of `body` and `record`.

use crate::body::PROT_EXEC;
use crate::bytes::Put;
use crate::constants::*;
use crate::{Body, ContextSwitch, Mmap, Sample, SampleFormat as F, SampleId, kind};

/// Appends one of the kernel's records whole, as an event of this sample `format` writes it.
pub fn append_record(record: &Body, id: &SampleId, format: F, out: &mut Vec<u8>) {
    let mut bytes = Vec::new();
    if let Some((kind, misc)) = body(record, &mut bytes) {
        trailing_id(id, format, &mut bytes);
        out.u32(kind).u16(misc).u16(bytes.len() as u16 + 8).bytes(&bytes);
    }
}

/// Appends a body without its sample id, and gives the record's kind and `misc`.
pub(crate) fn body(body: &Body, out: &mut Vec<u8>) -> Option<(u32, u16)> {
    let mut misc = 0;
    let (kind, _) = match body {
        Body::Mmap(mapping) => return Some(mmap(mapping, out)),
        Body::Switch(context_switch) => return Some(switch(context_switch, out)),
        Body::Comm(comm) => {
            misc = if comm.is_exec { PERF_RECORD_MISC_COMM_EXEC } else { 0 };
            (kind::COMM, out.u32(comm.pid as u32).u32(comm.tid as u32).padded_string(comm.name))
        }
        Body::Fork(task) | Body::Exit(task) => {
            for id in [task.pid, task.ppid, task.tid, task.ptid] {
                out.u32(id as u32);
            }
            let kind = if matches!(body, Body::Fork(_)) { kind::FORK } else { kind::EXIT };
            (kind, out.u64(task.timestamp))
        }
        Body::Lost { id, count } => (kind::LOST, out.u64(*id).u64(*count)),
        Body::LostSamples { count } => (kind::LOST_SAMPLES, out.u64(*count)),
        Body::Aux(aux) => (kind::AUX, out.words(&[aux.offset, aux.size, aux.flags])),
        Body::ItraceStart { pid, tid } => {
            (kind::ITRACE_START, out.u32(*pid as u32).u32(*tid as u32))
        }
        Body::AuxOutputHwId(id) => (kind::AUX_OUTPUT_HW_ID, out.u64(*id)),
        Body::Ksymbol { address, length, symbol_type, flags, name } => {
            out.u64(*address).u32(*length).u16(*symbol_type).u16(*flags);
            (kind::KSYMBOL, out.padded_string(name))
        }
        Body::TextPoke { address, old, new } => {
            misc = PERF_RECORD_MISC_KERNEL;
            out.u64(*address).u16(old.len() as u16).u16(new.len() as u16).bytes(old).bytes(new);
            out.resize(out.len().next_multiple_of(8), 0);
            (kind::TEXT_POKE, out)
        }
        Body::FinishedRound => (kind::FINISHED_ROUND, out),
        Body::IdIndex(entries) => {
            out.u64(entries.len() as u64);
            for entry in entries {
                out.words(&[entry.id, entry.index, entry.cpu as u64, entry.tid as u64]);
            }
            (kind::ID_INDEX, out)
        }
        Body::AuxtraceInfo { trace_type, words } => {
            (kind::AUXTRACE_INFO, out.u32(*trace_type).u32(0).words(words))
        }
        Body::Auxtrace(trace) => {
            out.words(&[trace.size, trace.offset, trace.reference]).u32(trace.index);
            (kind::AUXTRACE, out.u32(trace.tid as u32).u32(trace.cpu as u32).u32(0))
        }
        Body::TimeConv(time) => {
            out.words(&[time.shift, time.mult, time.zero, time.cycles, time.mask]);
            (kind::TIME_CONV, out.fixed(&[time.has_zero.into(), time.is_short.into()], 8))
        }
        Body::Other => return None,
    };
    Some((kind, misc))
}

fn mmap(mmap: &Mmap, out: &mut Vec<u8>) -> (u32, u16) {
    const PROT_READ: u32 = 1;
    const MAP_PRIVATE: u32 = 2;
    let mut misc = mmap.cpu_mode;
    out.u32(mmap.pid as u32).u32(mmap.tid as u32);
    out.words(&[mmap.address, mmap.length, mmap.file_offset]);
    let id = mmap.build_id.as_deref().unwrap_or_default();
    out.u32(id.len().min(20) as u32).fixed(id, 20);
    if mmap.build_id.is_some() {
        misc |= PERF_RECORD_MISC_MMAP_BUILD_ID;
    }
    if !mmap.is_executable {
        misc |= PERF_RECORD_MISC_MMAP_DATA;
    }
    let protection = if mmap.is_executable { PROT_READ | PROT_EXEC } else { PROT_READ };
    out.u32(protection).u32(MAP_PRIVATE).padded_string(mmap.path);
    (kind::MMAP2, misc)
}

fn switch(switch: &ContextSwitch, out: &mut Vec<u8>) -> (u32, u16) {
    let misc = match (switch.is_out, switch.is_preempted) {
        (false, _) => 0,
        (true, false) => PERF_RECORD_MISC_SWITCH_OUT,
        (true, true) => PERF_RECORD_MISC_SWITCH_OUT | PERF_RECORD_MISC_SWITCH_OUT_PREEMPT,
    };
    let Some((pid, tid)) = switch.other else { return (kind::SWITCH, misc) };
    out.u32(pid as u32).u32(tid as u32);
    (kind::SWITCH_CPU_WIDE, misc)
}

pub(crate) fn trailing_id(id: &SampleId, format: F, out: &mut Vec<u8>) {
    common_id(id, format - F::ADDR, out);
    if format.contains(F::IDENTIFIER) {
        out.u64(id.id.unwrap_or(0));
    }
}

/// The fields that [`sample`] can write.
pub(crate) fn sample_fields() -> F {
    let id = F::IDENTIFIER | F::TID | F::TIME | F::ID | F::STREAM_ID | F::CPU;
    id | F::IP | F::ADDR | F::PERIOD | F::CALLCHAIN | F::RAW
}

pub(crate) fn sample(sample: &Sample, format: F, out: &mut Vec<u8>) {
    if format.contains(F::IDENTIFIER) {
        out.u64(sample.id.id.unwrap_or(0));
    }
    if format.contains(F::IP) {
        out.u64(sample.ip.unwrap_or(0));
    }
    common_id(&sample.id, format, out);
    if format.contains(F::PERIOD) {
        out.u64(sample.period.unwrap_or(1));
    }
    if format.contains(F::CALLCHAIN) {
        out.u64(sample.callchain.len() as u64 / 8).bytes(sample.callchain);
    }
    if format.contains(F::RAW) {
        let size = (sample.raw.len() + 4).next_multiple_of(8) - 4;
        out.u32(size as u32).fixed(sample.raw, size);
    }
}

fn common_id(id: &SampleId, format: F, out: &mut Vec<u8>) {
    let task = |id: Option<i32>| u64::from(id.unwrap_or(-1) as u32);
    let fields = [
        (F::TID, task(id.pid) | task(id.tid) << 32),
        (F::TIME, id.time.unwrap_or(0)),
        (F::ADDR, 0),
        (F::ID, id.id.unwrap_or(0)),
        (F::STREAM_ID, id.id.unwrap_or(0)),
        (F::CPU, id.cpu.unwrap_or(0).into()),
    ];
    for (field, value) in fields {
        if format.contains(field) {
            out.u64(value);
        }
    }
}
