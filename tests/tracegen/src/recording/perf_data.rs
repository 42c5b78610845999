//! Writes a recording as `perf record` would: a tracing event, and a dummy one for the sideband.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::BufWriter;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use runlag_perfdata::constants::{PERF_RECORD_MISC_KERNEL, PERF_RECORD_MISC_USER};
use runlag_perfdata::{self as perf, Attr, AttrFlags, Body, Feature, SampleFormat, SampleId};

use super::{AUX_OVERWRITE, PMU_TYPE, Recording, Scope, Source};
use crate::run::Arch;
use crate::timeline::{self, Event, EventKind, Task, kernel};

const TRACE_ID: u64 = 100;
const SIDEBAND_ID: u64 = 200;

/// A record, and the trace that follows it if it is an AUXTRACE.
struct Entry<'a> {
    time: u64,
    id: SampleId,
    body: Body<'a>,
    trace: &'a [u8],
}

impl<'a> Entry<'a> {
    fn new(event: u64, time: u64, cpu: u32, task: Task, body: Body<'a>) -> Self {
        let (pid, tid) = (Some(task.pid as i32), Some(task.tid as i32));
        let stamp = Some(if time == 0 { 0 } else { timeline::nanoseconds(time) });
        let id = SampleId { pid, tid, time: stamp, id: Some(event), cpu: Some(cpu) };
        Self { time, id, body, trace: &[] }
    }
}

pub fn write(recording: &Recording, path: &Path) -> Result<()> {
    let mut path = path.to_owned();
    // `perf record --kcore` makes a folder.
    if recording.event.traces_kernel {
        let copy = path.join("kcore_dir");
        fs::create_dir_all(&copy)?;
        fs::write(copy.join("kcore"), kernel::kcore())?;
        fs::write(copy.join("kallsyms"), kernel::kallsyms())?;
        fs::write(copy.join("modules"), "")?;
        path.push("data");
    }
    let mut entries = preamble(recording);
    entries.extend(recording.timeline.events.iter().filter_map(|event| sideband(recording, event)));
    entries.extend(starts(recording));
    entries.extend(trace(recording));
    entries.sort_by_key(|entry| entry.time);
    let mut writer = perf::Writer::new(BufWriter::new(File::create(path)?), header(recording))?;
    for entry in entries {
        if let Body::Auxtrace(record) = entry.body {
            writer.auxtrace(record, entry.trace)?;
            writer.record(&Body::FinishedRound, &entry.id)?;
        } else {
            writer.record(&entry.body, &entry.id)?;
        }
    }
    writer.finish()?;
    Ok(())
}

fn header(recording: &Recording) -> perf::Header {
    use AttrFlags as Flags;
    let (event, timeline) = (&recording.event, recording.timeline);
    let name = format!("{}//{}", event.pmu, if event.traces_kernel { "" } else { "u" });
    let mut tracer = Attr::new(&name, PMU_TYPE, event.config, vec![TRACE_ID]);
    tracer.flags.set(Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_HV, !event.traces_kernel);
    let mut dummy = Attr::new("dummy:u", 1, 9, vec![SIDEBAND_ID]);
    dummy.flags |= Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_HV | Flags::MMAP | Flags::MMAP2;
    dummy.flags |= Flags::COMM | Flags::COMM_EXEC | Flags::TASK;
    dummy.flags.set(Flags::CONTEXT_SWITCH, event.scope != Scope::PerThread);
    dummy.flags.set(Flags::TEXT_POKE, event.traces_kernel);
    let mut header = perf::Header::default();
    for mut attr in [tracer, dummy] {
        attr.sample_format.set(SampleFormat::TIME, event.is_timed);
        let needs_cpu = event.scope != Scope::PerThread || !event.hardware_ids.is_empty();
        attr.sample_format.set(SampleFormat::CPU, needs_cpu);
        header.add_attr(attr);
    }
    let arch = match timeline.run.arch {
        Arch::X86_64 | Arch::I386 => "x86_64",
        Arch::Arm64 => "aarch64",
        Arch::Arm32 => "armv7l",
    };
    header.set_string(Feature::ARCH, arch.as_bytes());
    header.set_string(Feature::HOSTNAME, b"generated");
    header.set_string(Feature::OSRELEASE, b"6.12.0");
    header.set_cpus(timeline.machine.cpus, timeline.machine.cpus);
    header.set_pmus(&[(1, "software"), (PMU_TYPE, event.pmu)]);
    let mut paths = HashSet::new();
    for mapping in timeline.run.mappings.iter().filter(|mapping| paths.insert(&mapping.path)) {
        let (path, id) = (mapping.path.as_os_str().as_bytes(), &mapping.build_id);
        header.add_build_id(perf::BuildId { path, id, cpu_mode: PERF_RECORD_MISC_USER });
    }
    header
}

/// What perf writes itself before the kernel's first record.
fn preamble<'a>(recording: &Recording) -> Vec<Entry<'a>> {
    let (trace_type, words) = recording.event.info.clone();
    let (shift, mult, zero) = (timeline::TIME_SHIFT, timeline::TIME_MULT, timeline::TIME_ZERO);
    let clock = perf::TimeConv { shift, mult, zero, has_zero: true, ..Default::default() };
    let mut bodies = vec![Body::TimeConv(clock), Body::AuxtraceInfo { trace_type, words }];
    if recording.event.traces_kernel {
        bodies.push(Body::Mmap(perf::Mmap {
            pid: -1,
            address: kernel::BASE,
            length: kernel::text().len() as u64,
            file_offset: kernel::BASE,
            is_executable: true,
            cpu_mode: PERF_RECORD_MISC_KERNEL,
            path: b"[kernel.kallsyms]_text",
            ..Default::default()
        }));
    }
    bodies.into_iter().map(|body| Entry::new(SIDEBAND_ID, 0, 0, Task::IDLE, body)).collect()
}

fn sideband<'a>(recording: &'a Recording, event: &'a Event) -> Option<Entry<'a>> {
    let (pid, tid) = (event.task.pid as i32, event.task.tid as i32);
    let child = |child: Task| {
        let timestamp = timeline::nanoseconds(event.time);
        perf::Task { pid: child.pid as i32, ppid: pid, tid: child.tid as i32, ptid: tid, timestamp }
    };
    let switch = |is_out, is_preempted, other: Task| {
        let other = match recording.event.scope {
            Scope::SystemWide => Some((other.pid as i32, other.tid as i32)),
            Scope::Workload if event.task != Task::IDLE => None,
            _ => return None,
        };
        Some(Body::Switch(perf::ContextSwitch { is_out, is_preempted, other }))
    };
    let body = match &event.kind {
        EventKind::Exec { name } => {
            Body::Comm(perf::Comm { pid, tid, name: name.as_bytes(), is_exec: true })
        }
        EventKind::Map { mapping } => {
            let mapping = &recording.timeline.run.mappings[*mapping];
            Body::Mmap(perf::Mmap {
                pid,
                tid,
                address: mapping.start,
                length: mapping.len,
                file_offset: mapping.offset,
                is_executable: true,
                cpu_mode: PERF_RECORD_MISC_USER,
                build_id: None,
                path: mapping.path.as_os_str().as_bytes(),
            })
        }
        EventKind::Fork { child: task } => Body::Fork(child(*task)),
        EventKind::Exit => Body::Exit(child(event.task)),
        EventKind::SwitchOut { next, preempted } => switch(true, *preempted, *next)?,
        EventKind::SwitchIn { previous } => switch(false, false, *previous)?,
        EventKind::TextPoke { address, old, new } if recording.event.traces_kernel => {
            Body::TextPoke { address: *address, old, new }
        }
        EventKind::TextPoke { .. } => return None,
    };
    Some(Entry::new(SIDEBAND_ID, event.time, event.cpu, event.task, body))
}

/// The records that come when an event first traces, and when it first uses a CPU.
fn starts<'a>(recording: &Recording) -> Vec<Entry<'a>> {
    let (event, mut entries) = (&recording.event, vec![]);
    let (mut started, mut identified) = (HashSet::new(), HashSet::new());
    let is_system_wide = event.scope == Scope::SystemWide;
    for stay in &recording.timeline.stays {
        if stay.task == Task::IDLE && !is_system_wide {
            continue;
        }
        let mut add =
            |body| entries.push(Entry::new(TRACE_ID, stay.start, stay.cpu, stay.task, body));
        let cpu = (event.scope != Scope::PerThread).then_some(stay.cpu);
        if started.insert((cpu, (!is_system_wide).then_some(stay.task))) {
            add(Body::ItraceStart { pid: stay.task.pid as i32, tid: stay.task.tid as i32 });
        }
        if let Some(id) = event.hardware_ids.get(stay.cpu as usize)
            && identified.insert(stay.cpu)
        {
            add(Body::AuxOutputHwId(*id));
        }
    }
    entries
}

fn trace<'a>(recording: &'a Recording) -> Vec<Entry<'a>> {
    let mut entries = vec![];
    for (position, ring) in recording.rings.iter().enumerate() {
        for span in &ring.spans {
            let stay = &recording.timeline.stays[span.stay];
            let offset =
                if span.flags & AUX_OVERWRITE == 0 { span.bytes.start } else { span.bytes.end };
            let (offset, size) = (offset as u64, span.bytes.len() as u64);
            let body = Body::Aux(perf::Aux { offset, size, flags: span.flags });
            entries.push(Entry::new(TRACE_ID, span.time, stay.cpu, stay.task, body));
        }
        let (index, cpu, tid) = match (ring.source, recording.event.scope) {
            (Source::Cpu(cpu), Scope::SystemWide) => (cpu, cpu as i32, -1),
            (Source::Cpu(cpu), _) => {
                (cpu, cpu as i32, recording.timeline.run.threads[0].tid as i32)
            }
            (Source::Thread(tid), _) => (position as u32, -1, tid as i32),
        };
        for (bytes, time) in &ring.reads {
            let (offset, reference) = (bytes.start as u64, *time);
            let record =
                perf::Auxtrace { offset, reference, index, tid, cpu, ..Default::default() };
            let entry = Entry::new(TRACE_ID, *time, 0, Task::IDLE, Body::Auxtrace(record));
            entries.push(Entry { trace: &ring.bytes[bytes.clone()], ..entry });
        }
    }
    entries
}
