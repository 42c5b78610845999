//! The maps. The loader sets the length of each one that is declared with a single entry.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, Queue, RingBuf};
use runlag_layout::{
    CGROUP_NOTICE_BYTES, CgroupCounters, CgroupState, Control, Cpu, Inspection, Interruptions,
    NOTICE_RING_BYTES, Record, StackSample, TaskSlot, WATCHED_TASKS,
};

#[map]
pub static CONTROL: Array<Control> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static CPUS: Array<Cpu> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static TASKS: Array<TaskSlot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Each CPU's ring, one after the other.
#[map]
pub static RINGS: Array<Record> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SAMPLES: Array<StackSample> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SAMPLER: PerCpuArray<runlag_layout::SamplerState> = PerCpuArray::with_max_entries(1, 0);
/// Copies of the stacks of those samples that will be asked for.
#[map]
pub static COPIES: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
/// By the low bits of a pid: that pid, and roughly when it was last reported busy.
#[map]
pub static BUSY: Array<u64> = Array::with_max_entries(256, 0);
/// By the low bits of a tid: a task whose delay the agent has reported, and wants the end of.
#[map]
pub static WATCHED: Array<u64> = Array::with_max_entries(WATCHED_TASKS, BPF_F_MMAPABLE);
#[map]
pub static INSPECTION: Array<Inspection> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Delay notices, and the pids of busy processes.
#[map]
pub static DELAY_NOTICES: RingBuf = RingBuf::with_byte_size(NOTICE_RING_BYTES, 0);

/// Each CPU's counters for every cgroup slot, one CPU after the other.
#[map]
pub static CGROUP_COUNTERS: Array<CgroupCounters> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Likewise.
#[map]
pub static CGROUP_INTERRUPTIONS: Array<Interruptions> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// From a cgroup's id to its slot.
#[map]
pub static CGROUP_SLOTS: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);
#[map]
pub static CGROUP_FREE: Queue<u32> = Queue::with_max_entries(1, 0);
#[map]
pub static CGROUP_STATES: Array<CgroupState> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static CGROUP_NOTICES: RingBuf = RingBuf::with_byte_size(1 << 19, 0);
/// A notice under construction, with room for one more level than may be sent.
#[map]
pub static CGROUP_DRAFT: PerCpuArray<[u8; CGROUP_NOTICE_BYTES + 512]> =
    PerCpuArray::with_max_entries(1, 0);

/// The entry at `index`, which no other CPU is writing where the caller writes.
#[expect(clippy::mut_from_ref, reason = "the array is only a handle to the kernel's memory")]
#[inline(always)]
pub fn entry<T>(array: &'static Array<T>, index: u32) -> Option<&'static mut T> {
    // SAFETY: array entries live as long as the program, and the layout gives each word one writer.
    array.get_ptr_mut(index).map(|entry| unsafe { &mut *entry })
}

/// A store that the compiler neither drops nor moves past another such store.
#[inline(always)]
pub fn publish<T>(place: &mut T, value: T) {
    // SAFETY: a reference is valid for writes.
    unsafe { core::ptr::write_volatile(place, value) }
}
