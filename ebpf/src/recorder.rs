//! Writes a CPU's flight record.
//!
//! Only hooks that run with interrupts off may use it, so that one never interrupts another.

use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::programs::BtfTracePointContext;
use aya_log_ebpf::warn;
use runlag_layout::{Body, Cpu, Loss, Record, Subject};

use crate::kernel::config;
use crate::maps::{CPUS, RINGS, entry, publish};

/// One event on this CPU, from the reading of the clock to its record.
pub struct Recorder {
    pub cpu: &'static mut Cpu,
    pub cpu_id: u32,
    pub now: u64,
}

impl Recorder {
    #[inline(always)]
    pub fn begin() -> Option<Self> {
        // SAFETY: the helper has no preconditions.
        let cpu_id = unsafe { bpf_get_smp_processor_id() };
        let cpu = entry(&CPUS, cpu_id)?;
        // Marked before the clock is read: a reader that sees no mark has every earlier record.
        let marked = cpu.sequence | 1;
        publish(&mut cpu.sequence, marked);
        // SAFETY: the helper has no preconditions.
        Some(Self { cpu, cpu_id, now: unsafe { bpf_ktime_get_ns() } })
    }

    #[inline(always)]
    pub fn finish(self, subject: Subject, body: Body) {
        let sequence = self.cpu.sequence;
        let position = sequence >> 1;
        let mask = config!(ring_mask);
        match entry(&RINGS, self.cpu_id * (mask + 1) + (position as u32 & mask)) {
            Some(record) => {
                let words = Record::pack(position, self.now, subject, body).0;
                record.0.iter_mut().zip(words).for_each(|(place, word)| publish(place, word));
            }
            None => no_ring(self.cpu, self.cpu_id),
        }
        publish(&mut self.cpu.sequence, sequence + 1);
    }
}

/// Counts a loss, and says whether it is this CPU's first of its kind.
#[inline(always)]
pub fn count_loss(cpu: &mut Cpu, loss: Loss) -> bool {
    cpu.totals.lost[loss as usize] += 1;
    cpu.totals.lost[loss as usize] == 1
}

/// aya-log asks for a context, and does not use it.
pub const LOG: BtfTracePointContext = BtfTracePointContext::new(core::ptr::null_mut());

#[cold]
#[inline(never)]
#[unsafe(export_name = "no_ring")]
fn no_ring(cpu: &mut Cpu, cpu_id: u32) {
    if count_loss(cpu, Loss::Cpu) {
        warn!(&LOG, "CPU {} was added after the start; restart runlag to record it", cpu_id);
    }
}
