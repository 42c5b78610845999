//! What records other than samples say.

use byteorder::{BigEndian, ByteOrder, LittleEndian};
use linux_perf_data::linux_perf_event_reader::{
    CommOrExecRecord, ContextSwitchRecord, LostRecord, Mmap2FileId, Mmap2Record, MmapRecord,
    RawData, TaskWasPreempted,
};
use runlag_text::until_nul;

use crate::constants::{PERF_RECORD_MISC_CPUMODE_MASK, PERF_RECORD_MISC_MMAP_BUILD_ID};
use crate::{Endianness, Record, Result, kind};

pub use linux_perf_data::linux_perf_event_reader::ForkOrExitRecord as Task;

pub(crate) const PROT_EXEC: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// `MMAP` or `MMAP2`.
    Mmap(Mmap<'a>),
    Comm(Comm<'a>),
    Fork(Task),
    Exit(Task),
    /// The ring was full, and `count` records of any of its events were dropped.
    Lost {
        id: u64,
        count: u64,
    },
    LostSamples {
        count: u64,
    },
    /// `SWITCH` or `SWITCH_CPU_WIDE`.
    Switch(ContextSwitch),
    Aux(Aux),
    ItraceStart {
        pid: i32,
        tid: i32,
    },
    AuxOutputHwId(u64),
    Ksymbol {
        address: u64,
        length: u32,
        symbol_type: u16,
        flags: u16,
        name: &'a [u8],
    },
    TextPoke {
        address: u64,
        old: &'a [u8],
        new: &'a [u8],
    },
    /// No later record is older than the newest one before the previous `FinishedRound`.
    FinishedRound,
    IdIndex(Vec<IdIndexEntry>),
    /// `trace_type` is 1 for Intel PT and 3 for CoreSight. The words are the tracer's own.
    AuxtraceInfo {
        trace_type: u32,
        words: Vec<u64>,
    },
    Auxtrace(Auxtrace),
    TimeConv(TimeConv),
    /// A sample (see [`Record::sample`]), or a kind that is not parsed here.
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mmap<'a> {
    pub pid: i32,
    pub tid: i32,
    pub address: u64,
    pub length: u64,
    pub file_offset: u64,
    pub is_executable: bool,
    /// `PERF_RECORD_MISC_KERNEL`, `PERF_RECORD_MISC_USER`, or one of the guest modes.
    pub cpu_mode: u16,
    pub build_id: Option<Vec<u8>>,
    pub path: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comm<'a> {
    pub pid: i32,
    pub tid: i32,
    pub name: &'a [u8],
    pub is_exec: bool,
}

/// The task in the record's sample id leaves or enters the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextSwitch {
    pub is_out: bool,
    pub is_preempted: bool,
    /// The pid and tid of the next or previous task, in CPU-wide recordings.
    pub other: Option<(i32, i32)>,
}

/// The kernel's note that trace has reached the AUX ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aux {
    pub offset: u64,
    pub size: u64,
    /// `PERF_AUX_FLAG_*`.
    pub flags: u64,
}

/// Announces `size` bytes of trace, which follow the record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Auxtrace {
    pub size: u64,
    /// Where the trace was in the AUX ring's stream.
    pub offset: u64,
    pub reference: u64,
    pub index: u32,
    /// -1 in per-CPU recordings.
    pub tid: i32,
    /// -1 in per-thread recordings.
    pub cpu: i32,
    /// Where the trace is in the file. In a cut file less than `size` may be there.
    pub file_offset: u64,
}

/// The ring, CPU and thread of an event id. The last two can be -1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdIndexEntry {
    pub id: u64,
    pub index: u64,
    pub cpu: i32,
    pub tid: i32,
}

/// Turns the hardware's counter into the recording's time, as in `perf_event_mmap_page`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeConv {
    pub shift: u64,
    pub mult: u64,
    pub zero: u64,
    pub cycles: u64,
    pub mask: u64,
    pub has_zero: bool,
    pub is_short: bool,
}

impl TimeConv {
    pub fn nanoseconds(&self, mut ticks: u64) -> u64 {
        if self.is_short {
            ticks = self.cycles.wrapping_add(ticks.wrapping_sub(self.cycles) & self.mask);
        }
        let scaled = (u128::from(ticks) * u128::from(self.mult)) >> (self.shift & 63);
        self.zero.wrapping_add(scaled as u64)
    }
}

impl<'a> Record<'a> {
    pub fn parse(&self) -> Result<Body<'a>> {
        match self.header.endian {
            Endianness::LittleEndian => self.parse_as::<LittleEndian>(),
            Endianness::BigEndian => self.parse_as::<BigEndian>(),
        }
        .ok_or(self.damaged("record"))
    }

    fn parse_as<T: ByteOrder>(&self) -> Option<Body<'a>> {
        let data = RawData::Single(self.body);
        let mut at = self.header.cursor(self.body);
        Some(match self.kind {
            kind::MMAP | kind::MMAP2 => Body::Mmap(self.mmap::<T>()?),
            kind::COMM => {
                let CommOrExecRecord { pid, tid, name, is_execve } =
                    CommOrExecRecord::parse::<T>(data, self.misc).ok()?;
                Body::Comm(Comm { pid, tid, name: contiguous(name)?, is_exec: is_execve })
            }
            kind::FORK => Body::Fork(Task::parse::<T>(data).ok()?),
            kind::EXIT => Body::Exit(Task::parse::<T>(data).ok()?),
            kind::LOST => {
                let LostRecord { id, count } = LostRecord::parse::<T>(data).ok()?;
                Body::Lost { id, count }
            }
            kind::LOST_SAMPLES => Body::LostSamples { count: at.u64()? },
            kind::SWITCH => switch(ContextSwitchRecord::from_misc(self.misc)),
            kind::SWITCH_CPU_WIDE => {
                switch(ContextSwitchRecord::parse_cpu_wide::<T>(data, self.misc).ok()?)
            }
            kind::AUX => Body::Aux(Aux { offset: at.u64()?, size: at.u64()?, flags: at.u64()? }),
            kind::ITRACE_START => Body::ItraceStart { pid: at.i32()?, tid: at.i32()? },
            kind::AUX_OUTPUT_HW_ID => Body::AuxOutputHwId(at.u64()?),
            kind::KSYMBOL => Body::Ksymbol {
                address: at.u64()?,
                length: at.u32()?,
                symbol_type: at.u16()?,
                flags: at.u16()?,
                name: until_nul(at.rest()),
            },
            kind::TEXT_POKE => {
                let (address, old, new) = (at.u64()?, at.u16()?, at.u16()?);
                Body::TextPoke { address, old: at.take(old.into())?, new: at.take(new.into())? }
            }
            kind::FINISHED_ROUND => Body::FinishedRound,
            kind::ID_INDEX => {
                let entries = (0..at.u64()?).map(|_| {
                    let (id, index) = (at.u64()?, at.u64()?);
                    Some(IdIndexEntry { id, index, cpu: at.u64()? as i32, tid: at.u64()? as i32 })
                });
                Body::IdIndex(entries.collect::<Option<_>>()?)
            }
            kind::AUXTRACE_INFO => {
                let (trace_type, _reserved) = (at.u32()?, at.u32()?);
                Body::AuxtraceInfo { trace_type, words: at.words().collect() }
            }
            kind::AUXTRACE => {
                let trace = linux_perf_data::Auxtrace::parse::<T>(data).ok()?;
                Body::Auxtrace(Auxtrace {
                    size: trace.size,
                    offset: trace.offset,
                    reference: trace.reference,
                    index: trace.index,
                    tid: trace.tid as i32,
                    cpu: trace.cpu as i32,
                    file_offset: self.offset + 8 + self.body.len() as u64,
                })
            }
            kind::TIME_CONV => Body::TimeConv(TimeConv {
                shift: at.u64()?,
                mult: at.u64()?,
                zero: at.u64()?,
                // The rest dates from Linux 5.10.
                cycles: at.u64().unwrap_or(0),
                mask: at.u64().unwrap_or(0),
                has_zero: at.u8().is_none_or(|flag| flag != 0),
                is_short: at.u8().is_some_and(|flag| flag != 0),
            }),
            _ => Body::Other,
        })
    }

    fn mmap<T: ByteOrder>(&self) -> Option<Mmap<'a>> {
        let data = RawData::Single(self.body);
        // MMAP2 begins as MMAP does.
        let common = MmapRecord::parse::<T>(data, self.misc).ok()?;
        let mut mmap = Mmap {
            pid: common.pid,
            tid: common.tid,
            address: common.address,
            length: common.length,
            file_offset: common.page_offset,
            is_executable: common.is_executable,
            cpu_mode: self.misc & PERF_RECORD_MISC_CPUMODE_MASK,
            build_id: None,
            path: contiguous(common.path)?,
        };
        if self.kind == kind::MMAP2 {
            // The parser panics on a longer build id.
            if self.misc & PERF_RECORD_MISC_MMAP_BUILD_ID != 0 && *self.body.get(32)? > 20 {
                return None;
            }
            let more = Mmap2Record::parse::<T>(data, self.misc).ok()?;
            mmap.is_executable = more.protection & PROT_EXEC != 0;
            mmap.path = contiguous(more.path)?;
            if let Mmap2FileId::BuildId(id) = more.file_id {
                mmap.build_id = Some(id);
            }
        }
        Some(mmap)
    }
}

fn contiguous(data: RawData<'_>) -> Option<&[u8]> {
    if let RawData::Single(bytes) = data { Some(bytes) } else { None }
}

fn switch(record: ContextSwitchRecord) -> Body<'static> {
    Body::Switch(match record {
        ContextSwitchRecord::In { prev_pid, prev_tid } => {
            ContextSwitch { is_out: false, is_preempted: false, other: prev_pid.zip(prev_tid) }
        }
        ContextSwitchRecord::Out { next_pid, next_tid, preempted } => ContextSwitch {
            is_out: true,
            is_preempted: preempted == TaskWasPreempted::Yes,
            other: next_pid.zip(next_tid),
        },
    })
}
