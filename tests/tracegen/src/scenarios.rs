//! Named recordings: a workload, a machine and a tracer's settings.

use anyhow::{Context, Result};

use crate::coresight::{self, Protocol, Sink, ThreadId, TraceIds};
use crate::pt::{self, Returns};
use crate::recording::{Recording, Scope};
use crate::run::Arch;
use crate::timeline::{Machine, Timeline};
use crate::workloads::real::{PROGRAMS, Real};
use crate::workloads::tricks::{Build, Tricks};

#[derive(Clone, Copy)]
pub enum Workload {
    Tricks(Tricks),
    /// A program, and after how many blocks it is stopped.
    Real(&'static Real, Arch, i32),
}

#[derive(Clone, Copy, Debug)]
pub enum Tracer {
    Pt(pt::Settings),
    CoreSight(coresight::Settings),
}

#[derive(Clone)]
pub struct Scenario {
    pub name: String,
    pub workload: Workload,
    pub machine: Machine,
    pub tracer: Tracer,
}

/// Interrupts far more often than a real one, so that a short run has many.
const BUSY: Machine = Machine { cpus: 3, interrupt_period: 8000, pokes_text: false, seed: 1 };
/// So often that interrupts meet every kind of branch.
const FRANTIC: Machine = Machine { interrupt_period: 200, ..BUSY };
/// A timer at 1 kHz.
const CALM: Machine = Machine { cpus: 2, interrupt_period: 2_400_000, ..BUSY };

impl Scenario {
    pub fn named(name: &str) -> Result<Self> {
        let mut all = Self::small().into_iter().chain(Self::large());
        all.find(|scenario| scenario.name == name).with_context(|| format!("no scenario {name}"))
    }

    /// A few hundred thousand instructions each, for tests.
    pub fn small() -> Vec<Self> {
        [small_pt(), small_coresight()].concat()
    }

    /// Real programs under perf's default settings, for benchmarks.
    pub fn large() -> Vec<Self> {
        let tracers = [
            ("pt", Arch::X86_64, Tracer::Pt(pt::Settings::default())),
            ("etm4", Arch::Arm64, Tracer::CoreSight(framed(Protocol::Etm4))),
            ("ete", Arch::Arm64, Tracer::CoreSight(coresight::Settings::default())),
            ("etm3", Arch::Arm32, Tracer::CoreSight(framed(Protocol::Etm3))),
            ("ptm", Arch::Arm32, Tracer::CoreSight(framed(Protocol::Ptm))),
        ];
        let for_tracer = |(protocol, arch, tracer)| {
            PROGRAMS.iter().map(move |real| Self {
                name: format!("{protocol}-{}", real.name),
                workload: Workload::Real(real, arch, real.blocks(arch)),
                machine: CALM,
                tracer,
            })
        };
        tracers.into_iter().flat_map(for_tracer).collect()
    }

    /// The same, with a real program stopped after `blocks`.
    pub fn cut_to(mut self, blocks: i32) -> Self {
        if let Workload::Real(_, _, limit) = &mut self.workload {
            *limit = blocks;
        }
        self
    }

    pub fn loses_trace(&self) -> bool {
        match self.tracer {
            Tracer::Pt(it) => it.overflow_odds + it.loss_odds > 0 || it.snapshot_size.is_some(),
            Tracer::CoreSight(it) => it.overflow_odds > 0 || it.sink_size != usize::MAX,
        }
    }

    pub fn play(&self) -> Result<Timeline> {
        let program = match self.workload {
            Workload::Tricks(tricks) => tricks.program()?,
            Workload::Real(real, arch, blocks) => real.program(arch, blocks)?,
        };
        Ok(Timeline::new(program.run()?, self.machine))
    }

    pub fn record<'a>(&self, timeline: &'a Timeline) -> Recording<'a> {
        match self.tracer {
            Tracer::Pt(settings) => pt::record(timeline, settings),
            Tracer::CoreSight(settings) => coresight::record(timeline, settings),
        }
    }
}

fn small_pt() -> Vec<Scenario> {
    use pt::Settings as S;
    let one = Tricks { arch: Arch::X86_64, build: Build::Dynamic, threads: 1, child: None };
    let three = Tricks { threads: 3, ..one };
    let hardened = Tricks { build: Build::Special, ..three };
    let forking = Tricks { threads: 2, child: Some(Build::Special), ..one };
    let i386 = Tricks { arch: Arch::I386, ..three };
    let usual = S { psb_period: 0, watermark: 4096, ..S::default() };
    let per_thread = S { scope: Scope::PerThread, ..usual };
    let system = S { scope: Scope::SystemWide, ..usual };
    let kernel = S { traces_kernel: true, ..system };
    let patching = Machine { pokes_text: true, ..BUSY };
    let sdm_returns = Returns::CompressedPastMismatch;
    let table = [
        ("simple", one, Machine { cpus: 1, ..CALM }, S::default()),
        ("threads", three, BUSY, usual),
        ("system-wide", three, BUSY, system),
        ("per-thread", three, BUSY, per_thread),
        ("timeless", one, BUSY, S { timed: false, ..per_thread }),
        ("cycles", three, BUSY, S { cycles: true, ..usual }),
        ("noretcomp", three, BUSY, S { returns: Returns::Uncompressed, ..usual }),
        ("deferred", three, BUSY, S { defers_tips: true, ..usual }),
        (
            "atom",
            three,
            BUSY,
            S { defers_tips: true, long_tnt: true, wide_addresses: true, ..usual },
        ),
        ("early-fup", three, BUSY, S { has_early_fup: true, ..per_thread }),
        ("retpolines", hardened, BUSY, usual),
        ("frantic", hardened, FRANTIC, usual),
        ("mismatched-returns", hardened, BUSY, S { returns: sdm_returns, ..usual }),
        ("transactions", three, BUSY, S { transaction_odds: 300, ..usual }),
        ("filter", three, BUSY, S { filters: true, ..usual }),
        ("overflow", three, BUSY, S { overflow_odds: 2000, ..usual }),
        ("lost", three, BUSY, S { loss_odds: 6000, ..usual }),
        ("snapshot", three, CALM, S { snapshot_size: Some(8192), ..system }),
        ("i386", i386, BUSY, usual),
        ("fork-exec", forking, BUSY, usual),
        ("exec-static", Tricks { child: Some(Build::Static), ..forking }, BUSY, usual),
        ("kernel", three, BUSY, kernel),
        ("kernel-i386", i386, BUSY, S { cycles: true, ..kernel }),
        ("kernel-overflow", three, BUSY, S { overflow_odds: 2000, ..kernel }),
        ("kernel-pokes", forking, patching, kernel),
    ];
    let scenario = |(name, tricks, machine, settings)| Scenario {
        name: format!("pt-{name}"),
        workload: Workload::Tricks(tricks),
        machine,
        tracer: Tracer::Pt(settings),
    };
    table.map(scenario).into()
}

fn framed(protocol: Protocol) -> coresight::Settings {
    coresight::Settings { protocols: [protocol; 2], sink: Sink::Shared, ..Default::default() }
}

fn small_coresight() -> Vec<Scenario> {
    use coresight::Settings as S;
    let one = Tricks { arch: Arch::Arm64, build: Build::Dynamic, threads: 1, child: None };
    let three = Tricks { threads: 3, ..one };
    let forking = Tricks { threads: 2, child: Some(Build::Special), ..one };
    let ete = S { watermark: 4096, ..S::default() };
    let etm4 = S { watermark: 4096, ..framed(Protocol::Etm4) };
    let thumb = Tricks { arch: Arch::Arm32, ..three };
    let a32 = Tricks { build: Build::Special, ..thumb };
    let (etm3, ptm) = (framed(Protocol::Etm3), framed(Protocol::Ptm));
    let system = S { scope: Scope::SystemWide, ..etm4 };
    let timeless =
        S { scope: Scope::PerThread, timestamp_period: None, thread_id: ThreadId::Absent, ..etm4 };
    let table = [
        ("ete-simple", one, Machine { cpus: 1, ..CALM }, S::default()),
        ("ete-threads", three, BUSY, ete),
        ("ete-system-wide", three, BUSY, S { scope: Scope::SystemWide, ..ete }),
        ("ete-return-stack", three, BUSY, S { return_stack: true, ..ete }),
        (
            "ete-pointer-auth",
            Tricks { build: Build::Special, ..three },
            BUSY,
            S { thread_id: ThreadId::InVmid, ..ete },
        ),
        ("ete-frantic", three, FRANTIC, S { return_stack: true, ..ete }),
        ("ete-overflow", three, BUSY, S { overflow_odds: 2000, ..ete }),
        ("ete-fork-exec", forking, BUSY, ete),
        ("ete-exec-static", Tricks { child: Some(Build::Static), ..forking }, BUSY, ete),
        ("ete-and-etm4", three, BUSY, S { protocols: [Protocol::Ete, Protocol::Etm4], ..etm4 }),
        ("etm4-shared", three, BUSY, etm4),
        ("etm4-private", three, BUSY, S { sink: Sink::Private, return_stack: true, ..etm4 }),
        ("etm4-system-wide", three, BUSY, S { trace_ids: TraceIds::Global, ..system }),
        ("etm4-header-0", three, BUSY, S { trace_ids: TraceIds::InHeader(0), ..etm4 }),
        ("etm4-header-1", three, BUSY, S { trace_ids: TraceIds::InHeader(1), ..etm4 }),
        ("etm4-per-thread", one, BUSY, timeless),
        ("etm4-broadcast", three, BUSY, S { broadcasts: true, has_kernel_time: false, ..etm4 }),
        ("etm4-cycles", three, BUSY, S { counts_cycles: true, ..etm4 }),
        ("etm4-wrapped", three, CALM, S { sink_size: 10_000, ..etm4 }),
        ("etm4-snapshot", three, BUSY, S { sink_size: 40_000, is_snapshot: true, ..system }),
        ("etm3-threads", thumb, BUSY, etm3),
        ("etm3-a32-overflow", a32, BUSY, S { overflow_odds: 2000, ..etm3 }),
        ("etm3-and-ptm", thumb, BUSY, S { protocols: [Protocol::Etm3, Protocol::Ptm], ..etm3 }),
        (
            "ptm-per-thread",
            Tricks { threads: 1, ..thumb },
            BUSY,
            S { protocols: ptm.protocols, ..timeless },
        ),
        ("ptm-threads", thumb, BUSY, S { trace_ids: TraceIds::InHeader(0), ..ptm }),
        ("ptm-a32-return-stack", a32, BUSY, S { return_stack: true, ..ptm }),
        ("ptm-frantic", thumb, FRANTIC, S { return_stack: true, ..ptm }),
        ("ptm-broadcast-overflow", thumb, BUSY, S { broadcasts: true, overflow_odds: 2000, ..ptm }),
    ];
    let scenario = |(name, tricks, machine, settings): (&str, _, _, _)| Scenario {
        name: name.to_owned(),
        workload: Workload::Tricks(tricks),
        machine,
        tracer: Tracer::CoreSight(settings),
    };
    table.map(scenario).into()
}
