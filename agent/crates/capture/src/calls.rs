//! Times the calls of one process's functions, with uprobes.

use std::num::NonZeroU32;
use std::path::Path;

use aya::maps::{MapData, PerCpuArray, RingBuf};
use aya::programs::uprobe::UProbeScope;
use aya::programs::{RawTracePoint, UProbe};
use aya::{Ebpf, EbpfLoader};
use runlag_layout::CallConfig;
pub use runlag_layout::{Running, Sleep, SlowCall};

use crate::error::During;
use crate::loader::{program, shortened, take_map};
use crate::mapped::from_bytes;
use crate::{Error, host};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/catch.o");

/// The word of `struct pt_regs` that holds the stack pointer, and what a return pops.
const STACK: (u64, u64) = if cfg!(target_arch = "aarch64") { (31, 0) } else { (19, 8) };

/// In the order of attachment, so that no call begins whose end could be missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// On a return instruction.
    Return,
    /// On the first instruction: the kernel replaces each call's return address with its own.
    Trampoline,
    Entry,
    /// On a first instruction that the function also jumps back to.
    LoopingEntry,
}

#[derive(Clone, Copy, Default)]
pub struct CallCounts {
    pub begun: u64,
    pub timed: u64,
    pub longest_ns: u64,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Global(CallConfig);

// SAFETY: the configuration is integers of one size.
unsafe impl aya::Pod for Global {}

/// Dropping this removes the probes, as does the end of this process.
pub struct CallTimer {
    programs: Ebpf,
    counts: PerCpuArray<MapData, [u64; 3]>,
    slow_calls: RingBuf<MapData>,
    sleeps: RingBuf<MapData>,
}

impl CallTimer {
    pub fn load(limit_ns: u64) -> Result<Self, Error> {
        host::check_privileges()?;
        let config =
            CallConfig { limit_ns, stack_pointer_offset: STACK.0 * 8, return_bytes: STACK.1 };
        let mut programs = EbpfLoader::new()
            .btf(None)
            .override_global("CONFIG", &Global(config), true)
            .load(OBJECT)
            .during("create the eBPF maps")?;
        for (name, hook) in [("catch_waking", "sched_waking"), ("catch_switch", "sched_switch")] {
            let program = program::<RawTracePoint>(&mut programs, name)?;
            program.load().map_err(shortened).during(&format!("load the {name} program"))?;
            program.attach(hook).during(&format!("attach to {hook}"))?;
        }
        Ok(Self {
            counts: take_map(&mut programs, "COUNTS")?,
            slow_calls: take_map(&mut programs, "SLOW_CALLS")?,
            sleeps: take_map(&mut programs, "SLEEPS")?,
            programs,
        })
    }

    /// The probe is in every thread of the process, and in no other process that maps the file.
    pub fn attach(
        &mut self,
        probe: Probe,
        pid: NonZeroU32,
        file: &Path,
        offset: u64,
    ) -> Result<(), Error> {
        let name = match probe {
            Probe::Return => "leave",
            Probe::Trampoline => "have_left",
            Probe::Entry => "enter",
            Probe::LoopingEntry => "enter_or_loop",
        };
        let program = program::<UProbe>(&mut self.programs, name)?;
        if program.fd().is_err() {
            program.load().map_err(shortened).during(&format!("load the {name} program"))?;
        }
        let link = program.attach(offset, file, UProbeScope::OneProcess(pid));
        link.map(drop).map_err(|error| Error::Uprobe(error.into()))
    }

    /// The first call past the limit. Its sleeps have all been reported by then, and no more are.
    pub fn slow_call(&mut self) -> Option<SlowCall> {
        from_bytes(&self.slow_calls.next()?)
    }

    pub fn next_sleep(&mut self) -> Option<Sleep> {
        from_bytes(&self.sleeps.next()?)
    }

    pub fn counts(&self) -> Result<CallCounts, Error> {
        let by_cpu = self.counts.get(&0, 0).during("read the counts of calls")?;
        Ok(by_cpu.iter().fold(CallCounts::default(), |sum, &[begun, timed, longest]| CallCounts {
            begun: sum.begun + begun,
            timed: sum.timed + timed,
            longest_ns: sum.longest_ns.max(longest),
        }))
    }
}
