//! Keeps each CPU's clocks of interrupt and steal time.
//!
//! The scheduler has them in its run queue, which is costly to read from another CPU. So a CPU copies
//! them at a context switch, unless it did in the last 50 us. That copy serves while it is fresh or
//! the CPU is idle. Where the kernel does not time interrupts, two hooks time the softirqs.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext as Context;
use runlag_layout::{
    Class, Cpu, CpuClocks, Field, Interruptions, TaskSlot, TimeCounter, WHOLE_SLICE, coarse,
};

use crate::kernel::{Address, Reader, Task, between, config, load};
use crate::maps::{CPUS, entry, publish};
use crate::this_cpu;
use crate::throttle::SHORTEST_NS;

#[btf_tracepoint]
pub fn softirq_entry(_: Context) {
    // What `ksoftirqd` does is a kernel thread's time.
    if let Some(cpu) = this_cpu().filter(|cpu| cpu.class != Class::Kernel as u32) {
        // SAFETY: the helper has no preconditions.
        let now = unsafe { bpf_ktime_get_ns() };
        publish(&mut cpu.softirq, TimeCounter::new(cpu.softirq_ended, Some(now)));
        publish(&mut cpu.fresh_until, 0);
    }
}

#[btf_tracepoint]
pub fn softirq_exit(_: Context) {
    if let Some(cpu) = this_cpu().filter(|cpu| cpu.softirq.is_running()) {
        // SAFETY: the helper has no preconditions.
        cpu.softirq_ended = cpu.softirq.at(unsafe { bpf_ktime_get_ns() });
        publish(&mut cpu.softirq, TimeCounter::new(cpu.softirq_ended, None));
    }
}

#[inline(always)]
fn of_run_queue(run_queue: impl Reader) -> CpuClocks {
    let read = |field| coarse(run_queue.field(field));
    let mut clocks = CpuClocks { updated: read(Field::RunQueueClock), interrupt: 0, steal: 0 };
    if config!(has_interrupt_clock) != 0 {
        clocks.interrupt = read(Field::RunQueueInterrupt);
    }
    if config!(has_steal_clock) != 0 {
        clocks.steal = read(Field::RunQueueSteal);
    }
    clocks
}

/// Copies the clocks of this CPU, which `task` is on, and works out how much was taken since the last copy.
#[cold]
#[inline(never)]
pub fn copy_clocks(cpu: &mut Cpu, task: Task<impl Reader>, now: u64) {
    let mut clocks = CpuClocks { updated: coarse(now), interrupt: 0, steal: 0 };
    if config!(has_run_queue) != 0 {
        let run_queue = task.run_queue();
        (clocks, cpu.run_queue) = (of_run_queue(run_queue), run_queue.address());
    }
    if cpu.softirq.is_running() {
        // The kernel skipped the hook at its end or, under PREEMPT_RT, preempted it.
        publish(&mut cpu.softirq, TimeCounter::new(cpu.softirq_ended, None));
    }
    cpu.kernel_interrupt = clocks.interrupt;
    clocks.interrupt = clocks.interrupt.wrapping_add(coarse(cpu.softirq_ended));
    let Interruptions { interrupt, steal } = clocks.minus(cpu.clocks).elapsed();
    let span = between(cpu.copied_at, now) + 1;
    // Rounded at random, so that small shares add up right.
    let rounding = (now.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % span;
    let share = ((interrupt + steal) * WHOLE_SLICE + rounding) / span;
    (cpu.interrupted_share, cpu.copied_at) = (share.min(WHOLE_SLICE) as u32, now);
    publish(&mut cpu.clocks, clocks);
    publish(&mut cpu.fresh_until, now + SHORTEST_NS);
}

/// Any CPU's clocks.
#[inline(always)]
pub fn read<R: Reader>(cpu: &Cpu, now: u64, run_queue: impl FnOnce() -> R) -> CpuClocks {
    if now < load(&cpu.fresh_until) {
        return cpu.clocks;
    }
    let mut clocks = CpuClocks { interrupt: cpu.kernel_interrupt, ..cpu.clocks };
    if config!(has_run_queue) != 0 && !load(&cpu.time_counters[Class::Idle as usize]).is_running() {
        clocks = of_run_queue(run_queue());
    }
    clocks.interrupt = clocks.interrupt.wrapping_add(coarse(load(&cpu.softirq).at(now)));
    clocks
}

/// Sets the clocks of the task's next CPU back by what has been taken during its wait so far.
#[inline(always)]
pub fn migrate(task: Task, slot: &mut TaskSlot, to: u32, now: u64) -> Option<()> {
    let mut so_far = CpuClocks::default();
    let ready = load(&slot.switched).time().max(load(&slot.woken));
    if between(ready, now) >= SHORTEST_NS && slot.clocks.updated != 0 {
        so_far = read(entry(&CPUS, task.cpu())?, now, || task.run_queue()).minus(slot.clocks);
    }
    let to = entry(&CPUS, to)?;
    slot.clocks = read(to, now, || Address(to.run_queue)).minus(so_far);
    Some(())
}
