//! Arm CoreSight, of user space only.

mod etm3;
mod etm4;
mod etm4_packets;
mod frames;
mod sink;
mod unit;

use std::collections::BTreeMap;
use std::fmt::Write;

pub use self::etm4_packets::ThreadId;
use self::unit::{Encoder, Unit};
use crate::recording::{Event, PMU_TYPE, Recording, Scope, Seen};
use crate::timeline::Timeline;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Etm3,
    Ptm,
    Etm4,
    Ete,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sink {
    /// Unformatted, one for each CPU.
    Trbe,
    /// Frames, in a sink for each CPU.
    Private,
    /// Frames of all CPUs, in one sink.
    Shared,
}

/// Where the recording says which CPU has which trace id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TraceIds {
    /// In a header of this version, 0 or 1.
    InHeader(u64),
    /// In AUX_OUTPUT_HW_ID records.
    Global,
    /// In such records of version 0.1, so that private sinks all have the same.
    PerSink,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub scope: Scope,
    /// Those of the even and the odd CPUs.
    pub protocols: [Protocol; 2],
    pub sink: Sink,
    /// A sink of frames keeps only this many of a record's last bytes.
    pub sink_size: usize,
    pub trace_ids: TraceIds,
    pub thread_id: ThreadId,
    pub timestamp_period: Option<u64>,
    /// Whether timestamps come from the kernel's counter.
    pub has_kernel_time: bool,
    pub return_stack: bool,
    pub broadcasts: bool,
    pub counts_cycles: bool,
    /// One branch in this many overflows the unit's buffer; 0 for none.
    pub overflow_odds: u32,
    pub is_snapshot: bool,
    /// How many bytes gather before a sink of one CPU is drained, or a ring is read.
    pub watermark: usize,
}

/// `perf record -e cs_etm/timestamp=9/u` on a server with TRBE.
impl Default for Settings {
    fn default() -> Self {
        Self {
            scope: Scope::Workload,
            protocols: [Protocol::Ete; 2],
            sink: Sink::Trbe,
            sink_size: usize::MAX,
            trace_ids: TraceIds::PerSink,
            thread_id: ThreadId::InContextId,
            timestamp_period: Some(256),
            has_kernel_time: true,
            return_stack: false,
            broadcasts: false,
            counts_cycles: false,
            overflow_odds: 0,
            is_snapshot: false,
            watermark: 1 << 20,
        }
    }
}

impl Settings {
    /// Whether the recording lets timestamps be converted to the kernel's clock.
    pub fn gives_kernel_time(&self) -> bool {
        let says_so = |protocol| matches!(protocol, Protocol::Etm4 | Protocol::Ete);
        self.has_kernel_time
            && self.timestamp_period.is_some()
            && self.protocols.into_iter().all(says_so)
            && !matches!(self.trace_ids, TraceIds::InHeader(_))
    }

    fn protocol(&self, cpu: u32) -> Protocol {
        self.protocols[cpu as usize % 2]
    }

    fn trace_id(&self, cpu: u32) -> u8 {
        match self.trace_ids {
            TraceIds::InHeader(_) => 0x10 + 2 * cpu as u8,
            TraceIds::PerSink if self.sink != Sink::Shared => 1,
            _ => 9 - cpu as u8,
        }
    }
}

impl Protocol {
    fn encoder(self, settings: Settings) -> Box<dyn Encoder> {
        match self {
            Protocol::Etm3 | Protocol::Ptm => {
                Box::new(etm3::Etm3::new(settings, self == Protocol::Ptm))
            }
            Protocol::Etm4 | Protocol::Ete => Box::new(etm4::Etm4::new(settings)),
        }
    }

    /// The name by which OpenCSD knows it, the magic number of perf's header, and the registers.
    fn describe(self, settings: &Settings, trace_id: u64) -> (&'static str, u8, Vec<u64>) {
        match self {
            Protocol::Etm3 => ("ETMV3", 0x30, etm3::registers(settings, trace_id, false)),
            Protocol::Ptm => ("PTM", 0x30, etm3::registers(settings, trace_id, true)),
            Protocol::Etm4 => ("ETMV4I", 0x40, etm4::registers(settings, trace_id, false)),
            Protocol::Ete => ("ETE", 0x50, etm4::registers(settings, trace_id, true)),
        }
    }
}

pub fn record(timeline: &Timeline, settings: Settings) -> Recording<'_> {
    let mut seen = vec![Seen::No; timeline.pieces.len()];
    let (mut units, mut takes) = (BTreeMap::<u32, Unit>::new(), vec![]);
    for stretch in timeline.stretches.iter().filter(|it| !it.in_kernel && !it.pieces.is_empty()) {
        let cpu = timeline.stays[stretch.stay].cpu;
        let has_stopped = units.get_mut(&cpu).is_some_and(|unit| {
            settings.scope != Scope::SystemWide && unit.take.stay != stretch.stay
                || settings.sink != Sink::Shared && unit.len() >= settings.watermark
        });
        if has_stopped {
            takes.extend(units.remove(&cpu).map(Unit::finish));
        }
        let new = || Unit::new(timeline, settings, stretch);
        units.entry(cpu).or_insert_with(new).trace(stretch, &mut seen);
    }
    takes.extend(units.into_values().map(Unit::finish));
    let rings = sink::collect(timeline, &settings, takes, &mut seen);
    let cpus = 0..timeline.machine.cpus;
    let event = Event {
        pmu: "cs_etm",
        config: bits([
            (settings.broadcasts, 8),
            (settings.counts_cycles, 12),
            (settings.thread_id == ThreadId::InContextId, 14),
            (settings.thread_id == ThreadId::InVmid, 15),
            (settings.timestamp_period.is_some(), 28),
            (settings.return_stack, 29),
        ]),
        scope: settings.scope,
        traces_kernel: false,
        is_timed: settings.timestamp_period.is_some(),
        info: (3, info(&settings, cpus.end)),
        hardware_ids: cpus.clone().filter_map(|cpu| hardware_id(&settings, cpu)).collect(),
    };
    Recording { timeline, event, rings, seen, peer_setup: peer_setup(&settings, cpus.end) }
}

fn info(settings: &Settings, cpus: u32) -> Vec<u64> {
    let version = if let TraceIds::InHeader(version) = settings.trace_ids { version } else { 2 };
    let mut words = vec![version, u64::from(PMU_TYPE) << 32 | u64::from(cpus)];
    words.push(settings.is_snapshot.into());
    for cpu in (0..cpus).map(u64::from) {
        // The header always has the old, fixed id, which a record may then replace.
        let (_, magic, mut registers) =
            settings.protocol(cpu as u32).describe(settings, 0x10 + 2 * cpu);
        if version == 2 && magic != 0x30 {
            registers.push(settings.has_kernel_time.into());
        }
        words.extend([u64::from_le_bytes([magic; 8]), cpu]);
        words.extend((version > 0).then_some(registers.len() as u64));
        words.extend(registers);
    }
    words
}

fn hardware_id(settings: &Settings, cpu: u32) -> Option<u64> {
    let id = u64::from(settings.trace_id(cpu));
    let sink = 0x5eed_0000 + if settings.sink == Sink::Shared { 0 } else { u64::from(cpu) };
    match settings.trace_ids {
        TraceIds::InHeader(_) => None,
        TraceIds::Global => Some(id),
        TraceIds::PerSink => Some(1 << 56 | sink << 8 | id),
    }
}

/// See peers/opencsd.c.
fn peer_setup(settings: &Settings, cpus: u32) -> String {
    let mut text = String::new();
    for cpu in 0..cpus {
        let id = settings.trace_id(cpu).into();
        let (name, _, registers) = settings.protocol(cpu).describe(settings, id);
        let tree = if settings.sink == Sink::Shared { 0 } else { cpu };
        let layout = if settings.sink == Sink::Trbe { "raw" } else { "frames" };
        let registers: String = registers.iter().map(|value| format!(" {value:x}")).collect();
        writeln!(text, "unit cpu{cpu} {tree:x} {layout} {name}{registers}").expect("strings grow");
    }
    text
}

/// A word with those of the numbered bits that are set.
fn bits(terms: impl IntoIterator<Item = (bool, u32)>) -> u64 {
    terms.into_iter().map(|(is_set, bit)| u64::from(is_set) << bit).sum()
}

/// As many seven-bit groups of `time` as cover what has changed since `last`; a ninth byte has eight.
fn put_timestamp(bytes: &mut Vec<u8>, time: u64, last: &mut Option<u64>) {
    let changed = last.replace(time).map_or(u64::MAX, |last| last ^ time);
    for shift in (0..56).step_by(7) {
        let has_more = changed >> (shift + 7) != 0;
        bytes.push((time >> shift) as u8 & 0x7f | u8::from(has_more) << 7);
        if !has_more {
            return;
        }
    }
    bytes.push((time >> 56) as u8);
}
