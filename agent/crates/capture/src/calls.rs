//! Times the calls of one process's functions, with uprobes.

use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use aya::maps::{Array, HashMap, MapData, PerCpuArray, RingBuf};
use aya::programs::uprobe::{UProbeLink, UProbeScope};
use aya::programs::{RawTracePoint, UProbe};
use aya::{Ebpf, EbpfLoader};
use runlag_layout::{CallConfig, StackOffsets, call_control};
pub use runlag_layout::{
    CallCounts, JumpOperand, NO_REGISTER, OpenCall, ProbeSite, Running, Sleep, SlowCall,
};

use crate::btf::KernelTypes;
use crate::copies::{self, StackCopy};
use crate::error::During;
use crate::mapped::from_bytes;
use crate::programs::{program, shortened, take_map};
use crate::{Error, host};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/catch.o");

const CONFIG: CallConfig = if cfg!(target_arch = "aarch64") {
    CallConfig { instruction_pointer: 32 * 8, stack_pointer: 31 * 8, link_register: 30 * 8 }
} else {
    CallConfig { instruction_pointer: 16 * 8, stack_pointer: 19 * 8, link_register: NO_REGISTER }
};

#[derive(Clone, Copy)]
pub enum ProbeKind {
    /// A breakpoint, which does what its [`ProbeSite`] says.
    Instruction,
    /// The kernel replaces each call's return address with its own.
    Return,
}

/// Dropping this removes the probe, as does the end of this process.
pub struct Probe {
    _link: UProbeLink,
}

/// A thread's user registers when it last entered the kernel.
#[derive(Clone, Copy)]
pub struct UserRegisters {
    pub stack_pointer: u64,
    /// 0 on x86-64.
    pub link_register: u64,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Words<T>(T);

// SAFETY: each of these consists of integers, without padding.
unsafe impl aya::Pod for Words<CallConfig> {}
// SAFETY: as above.
unsafe impl aya::Pod for Words<CallCounts> {}
// SAFETY: as above.
unsafe impl aya::Pod for Words<OpenCall> {}
// SAFETY: as above.
unsafe impl aya::Pod for Words<ProbeSite> {}
// SAFETY: as above.
unsafe impl aya::Pod for Words<StackOffsets> {}

pub struct CallTimer {
    programs: Ebpf,
    control: Array<MapData, u64>,
    sites: HashMap<MapData, u64, Words<ProbeSite>>,
    destinations: HashMap<MapData, u64, u64>,
    new_destinations: RingBuf<MapData>,
    calls: HashMap<MapData, u64, Words<OpenCall>>,
    counts: PerCpuArray<MapData, Words<CallCounts>>,
    slow_calls: RingBuf<MapData>,
    sleeps: RingBuf<MapData>,
    copies: RingBuf<MapData>,
}

impl CallTimer {
    pub fn load() -> Result<Self, Error> {
        host::check_privileges()?;
        // Without the kernel's types, stacks are followed only as far as they have frame pointers.
        let offsets = KernelTypes::read().and_then(|types| crate::offsets::of_stack(&types, true));
        let offsets = Words(offsets.unwrap_or_default());
        let mut programs = EbpfLoader::new()
            .btf(None)
            .override_global("CONFIG", &Words(CONFIG), true)
            .override_global("STACK_OFFSETS", &offsets, true)
            .load(OBJECT)
            .during("create the eBPF maps")?;
        for (name, hook) in [
            ("catch_waking", "sched_waking"),
            ("catch_switch", "sched_switch"),
            ("catch_exit", "sched_process_exit"),
        ] {
            let program = program::<RawTracePoint>(&mut programs, name)?;
            program.load().map_err(shortened).during(&format!("load the {name} program"))?;
            program.attach(hook).during(&format!("attach to {hook}"))?;
        }
        Ok(Self {
            control: take_map(&mut programs, "CONTROL")?,
            sites: take_map(&mut programs, "SITES")?,
            destinations: take_map(&mut programs, "DESTINATIONS")?,
            new_destinations: take_map(&mut programs, "NEW_DESTINATIONS")?,
            calls: take_map(&mut programs, "CALLS")?,
            counts: take_map(&mut programs, "COUNTS")?,
            slow_calls: take_map(&mut programs, "SLOW_CALLS")?,
            sleeps: take_map(&mut programs, "SLEEPS")?,
            copies: take_map(&mut programs, "COPIES")?,
            programs,
        })
    }

    /// The probe is in every thread of `thread`'s process, and in no other process that maps the
    /// file. It works only for as long as `thread` lives.
    pub fn attach(
        &mut self,
        kind: ProbeKind,
        thread: NonZeroU32,
        file: &Path,
        offset: u64,
    ) -> Result<Probe, Error> {
        let name = match kind {
            ProbeKind::Instruction => "catch_site",
            ProbeKind::Return => "catch_return",
        };
        let program = program::<UProbe>(&mut self.programs, name)?;
        if program.fd().is_err() {
            program.load().map_err(shortened).during(&format!("load the {name} program"))?;
        }
        let id = program.attach(offset, file, UProbeScope::OneProcess(thread));
        let link = id.and_then(|id| program.take_link(id));
        Ok(Probe { _link: link.map_err(|error| Error::Uprobe(error.into()))? })
    }

    pub fn set_site(&mut self, address: u64, site: ProbeSite) -> Result<(), Error> {
        self.sites.insert(address, Words(site), 0).during("describe a probe to the kernel")
    }

    /// Approximate.
    pub fn hits(&self, address: u64) -> u64 {
        self.sites.get(&address, 0).map_or(0, |site| site.0.hits)
    }

    /// `next` becomes the [`OpenCall::next`] of calls that jump to `destination`.
    pub fn set_destination(&mut self, destination: u64, next: u64) -> Result<(), Error> {
        self.destinations.insert(destination, next, 0).during("describe a jump to the kernel")
    }

    /// Where an indirect jump went that [`Self::set_destination`] has not been told of.
    pub fn next_new_destination(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.new_destinations.next()?.first_chunk()?))
    }

    pub fn start_timing(&mut self, limit_ns: u64) -> Result<(), Error> {
        self.set_control(call_control::LIMIT_NS, limit_ns)?;
        self.set_control(call_control::IS_TIMING, 1)
    }

    /// Calls that have begun can still end.
    pub fn stop_timing(&mut self) -> Result<(), Error> {
        self.set_control(call_control::IS_TIMING, 0)
    }

    /// The first call past the limit. Its sleeps have all been reported by then, and no more are.
    pub fn slow_call(&mut self) -> Option<SlowCall> {
        from_bytes(&self.slow_calls.next()?)
    }

    pub fn next_sleep(&mut self) -> Option<Sleep> {
        from_bytes(&self.sleeps.next()?)
    }

    /// Gives `read` the oldest copy of a stack, and says whether there was one. A sleep's copies come
    /// before it. The sleeper's has the pid 0 and the time of its start, and the waker's that of its end.
    pub fn read_copy(&mut self, read: impl FnOnce(&StackCopy)) -> bool {
        copies::read_next(&mut self.copies, &mut Default::default(), read).is_some()
    }

    /// The calls whose end has not been seen, by the stack pointer at their start.
    pub fn open_calls(&self) -> std::collections::HashMap<u64, OpenCall> {
        // The kernel starts again from the first key when the current one is removed.
        let entries = self.calls.iter().take(1 << 17).flatten();
        entries.map(|(stack_pointer, call)| (stack_pointer, call.0)).collect()
    }

    pub fn forget_open_calls(&mut self) {
        for stack_pointer in self.open_calls().keys() {
            // It may have ended meanwhile.
            let _ = self.calls.remove(stack_pointer);
        }
    }

    /// Those of the thread that made `call`. `None` if it has exited.
    pub fn user_registers(&mut self, call: &OpenCall) -> Result<Option<UserRegisters>, Error> {
        self.set_control(call_control::READ_REGISTERS, call.task)?;
        for _ in 0..100 {
            // Sleeping makes the switch that answers.
            std::thread::sleep(Duration::from_micros(100));
            if self.control(call_control::READ_REGISTERS)? == 0 {
                if self.control(call_control::TID)? != call.tid {
                    return Ok(None);
                }
                return Ok(Some(UserRegisters {
                    stack_pointer: self.control(call_control::STACK_POINTER)?,
                    link_register: self.control(call_control::LINK_REGISTER)?,
                }));
            }
        }
        Ok(None)
    }

    pub fn counts(&self) -> Result<CallCounts, Error> {
        let by_cpu = self.counts.get(&0, 0).during("read the counts of calls")?;
        Ok(by_cpu.iter().fold(CallCounts::default(), |sum, Words(cpu)| CallCounts {
            begun: sum.begun + cpu.begun,
            timed: sum.timed + cpu.timed,
            longest_ns: sum.longest_ns.max(cpu.longest_ns),
            hits: sum.hits + cpu.hits,
            cost_ns: sum.cost_ns + cpu.cost_ns,
        }))
    }

    /// Sets the counts to zero and forgets every site. No probe may be hit meanwhile.
    pub fn reset(&mut self) -> Result<(), Error> {
        let action = "reset the counts of calls";
        let cpus = self.counts.get(&0, 0).during(action)?.len();
        let zeros = vec![Words(CallCounts::default()); cpus].try_into().during(action)?;
        self.counts.set(0, zeros, 0).during(action)?;
        for address in Vec::from_iter(self.sites.keys().flatten()) {
            self.sites.remove(&address).during(action)?;
        }
        self.stop_timing()
    }

    fn control(&self, slot: u32) -> Result<u64, Error> {
        self.control.get(&slot, 0).during("read the state of the probes")
    }

    fn set_control(&mut self, slot: u32, value: u64) -> Result<(), Error> {
        self.control.set(slot, value, 0).during("change the state of the probes")
    }
}

/// The length of the first instruction of [`calibration_function`].
pub const CALIBRATION_JUMP_BYTES: u64 = if cfg!(target_arch = "aarch64") { 4 } else { 2 };

/// A jump, which the kernel emulates under a probe, and then a move, which it single-steps.
// SAFETY: the code changes only a register that callers do not expect to be kept, and returns.
#[unsafe(naked)]
pub extern "C" fn calibration_function() {
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b 2f", "2: mov x0, x1", "ret");
    #[cfg(not(target_arch = "aarch64"))]
    std::arch::naked_asm!("jmp 2f", "2: mov rax, rdi", "ret");
}
