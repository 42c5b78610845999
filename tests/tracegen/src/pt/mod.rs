//! Intel PT.

mod packets;
mod snapshot;
mod tracer;

use std::collections::BTreeMap;

use self::packets::{CRYSTAL_RATIO, MTC_PERIOD, NOMINAL_RATIO};
use self::tracer::Tracer;
use crate::recording::{Event, PMU_TYPE, Recording, Scope, Seen};
use crate::run::Mapping;
use crate::timeline::{TIME_MULT, TIME_SHIFT, TIME_ZERO, Timeline};

const TSC: u64 = 1 << 10;
const NO_RETURN_COMPRESSION: u64 = 1 << 11;
const MTC: u64 = 1 << 9;
const CYC: u64 = 1 << 1;
const PASS_THROUGH_BRANCHES: u64 = 1 << 13 | 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Returns {
    Uncompressed,
    /// A return that is not compressed empties the CPU's stack of calls.
    Compressed,
    /// A return that is not compressed pops one call, as in the SDM's model. libipt pops none and
    /// so goes astray.
    CompressedPastMismatch,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub scope: Scope,
    /// Needs [`Scope::SystemWide`].
    pub traces_kernel: bool,
    /// TSC, TMA and MTC packets, and times in the sideband.
    pub timed: bool,
    pub cycles: bool,
    /// A PSB comes every `2 KiB << psb_period`.
    pub psb_period: u64,
    pub returns: Returns,
    pub defers_tips: bool,
    pub long_tnt: bool,
    pub wide_addresses: bool,
    /// Erratum BDM70: a PSB+ that comes just before a TIP.PGE has a FUP.
    pub has_early_fup: bool,
    /// Trace only the code of the program's own file.
    pub filters: bool,
    /// One block in this many begins or ends a transaction; 0 for none. QEMU runs no
    /// transactions, so these are placed at random, and an abort resumes where it happened.
    pub transaction_odds: u32,
    /// One branch in this many overflows the CPU's buffer; 0 for none.
    pub overflow_odds: u32,
    /// One branch in this many fills the ring; 0 for none.
    pub loss_odds: u32,
    /// The ring overwrites itself, has this size, and is read now and then.
    pub snapshot_size: Option<usize>,
    /// How many bytes gather before the ring is read.
    pub watermark: usize,
}

/// `perf record -e intel_pt//u`.
impl Default for Settings {
    fn default() -> Self {
        Self {
            scope: Scope::Workload,
            traces_kernel: false,
            timed: true,
            cycles: false,
            psb_period: 3,
            returns: Returns::Compressed,
            defers_tips: false,
            long_tnt: false,
            wide_addresses: false,
            has_early_fup: false,
            filters: false,
            transaction_odds: 0,
            overflow_odds: 0,
            loss_odds: 0,
            snapshot_size: None,
            watermark: 1 << 20,
        }
    }
}

pub fn record(timeline: &Timeline, settings: Settings) -> Recording<'_> {
    let is_program = |mapping: &&Mapping| !mapping.path.to_string_lossy().contains(".so");
    let filter = timeline.run.mappings.iter().find(is_program).filter(|_| settings.filters);
    let mut seen = vec![Seen::No; timeline.pieces.len()];
    let mut tracers = BTreeMap::new();
    for stretch in &timeline.stretches {
        if settings.traces_kernel || !stretch.in_kernel {
            let source = settings.scope.source(&timeline.stays[stretch.stay]);
            let new = || Tracer::new(timeline, settings, source, filter);
            tracers.entry(source).or_insert_with(new).trace(stretch, &mut seen);
        }
    }
    let rings = tracers.into_values().map(|tracer| tracer.finish(&mut seen)).collect();
    let event = Event {
        pmu: "intel_pt",
        config: config(&settings),
        scope: settings.scope,
        traces_kernel: settings.traces_kernel,
        is_timed: settings.timed,
        info: (1, info(&settings, filter)),
        hardware_ids: vec![],
    };
    let peer_setup = format!("clocks {MTC_PERIOD:x} {CRYSTAL_RATIO:x} {NOMINAL_RATIO:x}\n");
    Recording { timeline, event, rings, seen, peer_setup }
}

fn config(settings: &Settings) -> u64 {
    let terms = [
        (true, PASS_THROUGH_BRANCHES | settings.psb_period << 24),
        (settings.timed, TSC | MTC | MTC_PERIOD << 14),
        (settings.cycles, CYC),
        (settings.returns == Returns::Uncompressed, NO_RETURN_COMPRESSION),
    ];
    terms.iter().filter(|(is_set, _)| *is_set).map(|(_, bits)| bits).sum()
}

fn info(settings: &Settings, filter: Option<&Mapping>) -> Vec<u64> {
    let switch_records = match settings.scope {
        Scope::SystemWide => 3,
        Scope::Workload => 2,
        Scope::PerThread => 0,
    };
    let mut filter = filter.map_or_else(Vec::new, |Mapping { offset, len, path, .. }| {
        format!("filter {offset:#x}/{len:#x}@{}", path.display()).into_bytes()
    });
    let mut words = vec![PMU_TYPE.into(), TIME_SHIFT, TIME_MULT, TIME_ZERO, 1];
    words.extend([TSC, NO_RETURN_COMPRESSION, switch_records]);
    words.extend([settings.snapshot_size.is_some(), switch_records != 0].map(u64::from));
    words.extend([MTC, 0xf << 14, 2 * CRYSTAL_RATIO, 2, CYC, NOMINAL_RATIO.into()]);
    words.push(filter.len() as u64);
    if !filter.is_empty() {
        filter.resize((filter.len() + 1).next_multiple_of(8), 0);
        words.extend(filter.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    }
    // No event tracing.
    words.push(0);
    words
}
