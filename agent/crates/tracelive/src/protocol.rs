//! Turns a readout into each CPU's work for its protocol's decoder.

use std::io;
use std::sync::Arc;

use runlag_decode::coresight::perf::{Aux, Auxtrace, Owner, Recording};
use runlag_decode::pt::{Config, Conversion};
use runlag_decode::{Clock, Storage, Thread};
use runlag_perfdata::{Body, kind};
use runlag_pmu::{Chunk, Description, Hardware, Readout};
use runlag_tracefile::parse_filters;

use crate::cpu_decoder::Work;
use crate::host_state::HostState;

pub(crate) enum Protocol {
    Pt {
        config: Config,
        filter: String,
        opened_at: u64,
    },
    /// All but the AUX records and their bytes.
    CoreSight(Recording),
}

impl Protocol {
    pub fn new(description: &Description) -> (Self, Clock) {
        let Description { plan, time, filter, opened_at, .. } = description;
        match &plan.hardware {
            Hardware::Intel(intel) => {
                let conversion =
                    Conversion { shift: time.shift as u8, mult: time.mult as u32, zero: time.zero };
                let config = Config {
                    mtc_period: plan.term("mtc_period") as u8,
                    tsc_per_crystal: Some(intel.tsc_per_crystal),
                    nominal_ratio: Some(intel.nominal_ratio as u8),
                    conversion: Some(conversion),
                    skips_guests: true,
                    ..Config::default()
                };
                (
                    Self::Pt { config, filter: filter.clone(), opened_at: *opened_at },
                    if plan.term("tsc") == 0 { Clock::None } else { Clock::Kernel },
                )
            }
            Hardware::CoreSight(coresight) => {
                let time = *time;
                let recording = Recording {
                    info: description.info().1,
                    to_kernel_time: Some(Arc::new(move |ticks| time.nanoseconds(ticks))),
                    ..Recording::default()
                };
                let clock = match plan.term("timestamp") {
                    0 => Clock::None,
                    _ if coresight.has_kernel_time() => Clock::Kernel,
                    _ => Clock::Relative,
                };
                (Self::CoreSight(recording), clock)
            }
        }
    }

    /// The work of each CPU that has any, or why the trace cannot be decoded at all.
    pub fn divide(
        &mut self,
        readout: &Readout,
        host: &HostState,
    ) -> Result<Vec<(u32, Work)>, String> {
        match self {
            Self::Pt { config, filter, opened_at } => {
                // A filter's file has no image until a process has mapped it.
                let filters = parse_filters(filter, |path| host.images_named(path));
                let times = Some(*opened_at..=readout.sideband_until);
                let config = Arc::new(Config { filters, times, ..config.clone() });
                let work = |chunks: &[Chunk]| {
                    let (config, reference) = (config.clone(), readout.reference);
                    (chunks[0].owner, Work::Pt { config, reference, chunks: chunks.to_vec() })
                };
                Ok(readout.chunks.chunk_by(|one, next| one.owner == next.owner).map(work).collect())
            }
            Self::CoreSight(recording) => divide_coresight(recording, readout),
        }
    }
}

fn divide_coresight(
    recording: &mut Recording,
    readout: &Readout,
) -> Result<Vec<(u32, Work)>, String> {
    recording.aux.clear();
    for record in
        readout.records.iter().filter(|it| matches!(it.kind, kind::AUX | kind::AUX_OUTPUT_HW_ID))
    {
        let (Ok(body), Ok(id)) = (record.parse(), record.sample_id()) else { continue };
        match body {
            Body::AuxOutputHwId(word) if !recording.hardware_ids.contains(&(id.cpu, word)) => {
                recording.hardware_ids.push((id.cpu, word));
            }
            Body::Aux(runlag_perfdata::Aux { offset, size, flags }) => {
                let thread = id
                    .pid
                    .zip(id.tid)
                    .map(|(pid, tid)| Thread { pid: pid as u32, tid: tid as u32 });
                recording.aux.push(Aux { offset, size, flags, cpu: id.cpu, thread, time: id.time });
            }
            _ => {}
        }
    }
    let place = |(index, chunk): (usize, &Chunk)| Auxtrace {
        owner: Owner::Cpu(chunk.owner),
        offset: chunk.offset,
        size: chunk.bytes.len() as u64,
        file_offset: (index as u64) << u32::BITS,
    };
    recording.auxtrace = readout.chunks.iter().enumerate().map(place).collect();
    let storage: Arc<dyn Storage> = Arc::new(Chunks(readout.chunks.clone()));
    let streams = recording.open(&storage).map_err(|error| error.to_string())?.streams.into_iter();
    Ok(streams.filter_map(|stream| Some((stream.source().cpu?, Work::Pieces(stream)))).collect())
}

/// A position has the chunk's index in its upper half.
struct Chunks(Vec<Chunk>);

impl Storage for Chunks {
    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        let chunk =
            self.0.get((position >> u32::BITS) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        chunk.bytes.read_at(position & u64::from(u32::MAX), bytes)
    }
}
