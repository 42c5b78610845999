//! CoreSight trace in perf.data, from Linux perf or Android's simpleperf.
//!
//! Each `AUX` record describes one capture in a ring, and `AUXTRACE` records hold the ring's bytes.
//! A capture is either one CPU's bare trace, or frames. Frames come from a sink that several CPUs
//! may share, and land in the ring of whichever stopped last.

mod entries;
mod header;
mod ring;
mod sinks;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::entries::Entry;
use self::header::Header;
use self::sinks::Sinks;
use super::{Identity, Protocol, Recent, Setup, ThreadIds, Timebase, UnitStream, Unsupported};
use super::{Opened, UnknownIds};
use crate::{Source, Storage, Stream, Thread};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the CoreSight header is cut short")]
    Short,
    #[error("the CoreSight header has version {0}, and only versions 0 to 2 are known")]
    Version(u64),
    #[error("the CoreSight header describes an unknown kind of trace unit, {0:#x}")]
    Magic(u64),
    #[error("CPU {cpu}: {cause}")]
    Unsupported { cpu: u32, cause: Unsupported },
    #[error("trace id records have version {0}, and only version 0 is known")]
    IdVersion(u64),
    #[error(
        "trace id records do not say which CPU they are for: record with Linux 6.3's perf or later"
    )]
    IdWithoutCpu,
    #[error("CPU {0} has two different trace ids")]
    IdChanged(u32),
}

/// An `AUX` record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aux {
    pub offset: u64,
    pub size: u64,
    pub flags: u64,
    pub cpu: Option<u32>,
    pub thread: Option<Thread>,
    pub time: Option<u64>,
}

/// Whose ring it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Cpu(u32),
    Thread(u32),
}

/// An `AUXTRACE` record. `size` counts only what the file has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Auxtrace {
    pub owner: Owner,
    pub offset: u64,
    pub size: u64,
    pub file_offset: u64,
}

/// The records that concern CoreSight, in file order.
#[derive(Clone, Default)]
pub struct Recording {
    /// The words of `AUXTRACE_INFO`.
    pub info: Vec<u64>,
    /// `AUX_OUTPUT_HW_ID` records, with their CPUs.
    pub hardware_ids: Vec<(Option<u32>, u64)>,
    pub aux: Vec<Aux>,
    pub auxtrace: Vec<Auxtrace>,
    /// From `TIME_CONV`.
    pub to_kernel_time: Option<Arc<dyn Fn(u64) -> u64 + Send + Sync>>,
    pub has_32_bit_kernel: bool,
}

impl Recording {
    /// A stream for each CPU, or for each thread of a per-thread recording.
    pub fn open(&self, file: &Arc<dyn Storage>) -> Result<Opened, Error> {
        let header = Header::parse(&self.info)?;
        let sinks = Arc::new(Sinks::new(&header, &self.hardware_ids)?);
        let mut notes = Vec::new();
        let entries = self.entries(file, header.is_snapshot, &mut notes);
        let mut unknown_ids = UnknownIds::default();
        // The entries that can hold a CPU's trace are its own bare ones and its sink's frames.
        let mut groups: BTreeMap<Group, Vec<Entry>> = BTreeMap::new();
        for entry in entries {
            let sink = sinks.of(entry.cpu());
            unknown_ids.watch(&entry.buffer, sinks.ids(sink));
            let group = match entry.owner {
                Owner::Cpu(_) if entry.buffer.is_framed() => Group::Sink(sink),
                owner => Group::Ring(owner),
            };
            groups.entry(group).or_default().push(entry);
        }
        let groups: BTreeMap<_, Arc<[Entry]>> =
            groups.into_iter().map(|(group, entries)| (group, entries.into())).collect();

        let (setup, recent) = (self.setup(&header), Arc::new(Recent::default()));
        let ids = setup.identity.ids;
        let mut streams: Vec<Box<dyn Stream>> = Vec::new();
        for (&cpu, header::Cpu { unit, .. }) in &header.cpus {
            let framed =
                sinks.unit(cpu).and_then(|_| groups.get(&Group::Sink(sinks.of(Some(cpu)))));
            let bare = groups.get(&Group::Ring(Owner::Cpu(cpu)));
            if framed.or(bare).is_some() {
                let unit = sinks.unit(cpu).unwrap_or(*unit);
                let captures = by_time(framed, bare).map(move |it| it.capture(cpu, unit, ids));
                let source =
                    Source { name: format!("cpu{cpu}"), cpu: Some(cpu), ..Source::default() };
                streams.push(Box::new(UnitStream::new(source, setup.clone(), &recent, captures)));
            }
        }
        for (group, entries) in &groups {
            match *group {
                Group::Ring(Owner::Thread(tid)) => {
                    let sinks = sinks.clone();
                    let captures = by_time(Some(entries), None).flat_map(move |entry| {
                        let units = sinks.units(entry.cpu(), entry.buffer.is_framed());
                        units.into_iter().map(move |(cpu, unit)| entry.capture(cpu, unit, ids))
                    });
                    let thread = entries.iter().find_map(|entry| entry.aux.thread);
                    let source = Source { name: format!("tid{tid}"), thread, ..Source::default() };
                    streams.push(Box::new(UnitStream::new(
                        source,
                        setup.clone(),
                        &recent,
                        captures,
                    )));
                }
                Group::Ring(Owner::Cpu(cpu)) if !header.cpus.contains_key(&cpu) => {
                    notes.push(format!(
                        "the header has no trace unit for CPU {cpu}: its trace is left out"
                    ));
                }
                _ => {}
            }
        }
        Ok(Opened { streams, notes, unknown_ids })
    }

    fn setup(&self, header: &Header) -> Setup {
        let cpus = || header.cpus.values();
        let timebase = match &self.to_kernel_time {
            _ if !cpus().all(|cpu| cpu.unit.protocol.has_timestamps()) => Timebase::None,
            Some(convert) if cpus().all(|cpu| cpu.has_kernel_time) => {
                Timebase::Kernel(convert.clone())
            }
            _ => Timebase::Relative,
        };
        // All CPUs run one kernel, with one configuration.
        let ids = match cpus().next().map(|cpu| cpu.unit.protocol) {
            Some(Protocol::Etm4(config)) if config.traces_vmid => ThreadIds::Vmid,
            Some(Protocol::Etm4(config)) if !config.traces_context_id => ThreadIds::None,
            Some(Protocol::Etm4(_)) if !self.has_32_bit_kernel => ThreadIds::ContextId,
            Some(Protocol::Etm3(config)) if config.context_id_size < 4 => ThreadIds::None,
            _ => ThreadIds::ContextIdAboveAsid,
        };
        Setup { identity: Identity { ids, processes: None }, timebase, is_tolerant: false }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Sink(Option<u32>),
    Ring(Owner),
}

/// Merges two lists that are each in time order.
fn by_time(
    first: Option<&Arc<[Entry]>>,
    second: Option<&Arc<[Entry]>>,
) -> impl Iterator<Item = Entry> + use<> {
    let mut lists = [first, second].map(|list| (list.cloned().unwrap_or_default(), 0));
    std::iter::from_fn(move || {
        let unfinished = lists.iter_mut().filter(|(list, next)| *next < list.len());
        let (list, next) = unfinished.min_by_key(|(list, next)| list[*next].aux.time)?;
        *next += 1;
        Some(list[*next - 1].clone())
    })
}
